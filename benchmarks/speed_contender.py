"""One library on one case, in a process of its own. It answers speed.py's requests, a line of JSON each."""

import copy
import importlib
import json
import os
import resource
import sys
import time
from typing import Any

import numpy as np
from speed_cases import ATARI, CASES, Case, make_env, own_extractor, wake_core


class Contender:
    """Paceline, SB3 or SBX, which share an interface."""

    def __init__(self, library: str, case: Case, device: str = "cpu", engine: str = "auto") -> None:
        self._case, self._is_ours = case, library == "paceline"
        name = {
            "sb3": "sb3_contrib" if case.algorithm in ("TRPO", "TQC", "QRDQN", "RecurrentPPO") else "stable_baselines3"
        }
        cls = getattr(importlib.import_module(name.get(library, library)), case.algorithm)
        self._base = "paceline" if self._is_ours else "stable_baselines3"
        settings, policy = copy.deepcopy(case.settings), case.policy
        if "replay_buffer_class" in settings:
            settings["replay_buffer_class"] = importlib.import_module(self._base).HerReplayBuffer
        if policy == "own":
            base = importlib.import_module(f"{self._base}.common.torch_layers").BaseFeaturesExtractor
            policy, settings["policy_kwargs"] = "MultiInputPolicy", {"features_extractor_class": own_extractor(base)}
        settings |= {"engine": engine} if self._is_ours else {}
        self.model = cls(policy, self._envs(), seed=0, device=device, **settings)

    def _envs(self) -> Any:
        case = self._case
        if self._is_ours and case.env in (ATARI, "NativeCartPole"):
            return our_envs(case)
        env_util, vec_env = (importlib.import_module(f"{self._base}.common.{x}") for x in ("env_util", "vec_env"))
        if case.env != ATARI:
            return env_util.make_vec_env(lambda: make_env(case.env), case.n_envs)
        importlib.import_module("ale_py")
        return vec_env.VecFrameStack(env_util.make_atari_env(ATARI, case.n_envs), 4)

    def learn(self, steps: int, threads: int) -> None:
        sys.modules["torch"].set_num_threads(threads)
        self.model.learn(steps, reset_num_timesteps=False)

    def act(self, observation: Any, state: Any) -> tuple[Any, Any]:
        return self.model.predict(observation, state, deterministic=True)

    def work(self) -> dict[str, Any]:
        model, replay = self.model, getattr(self.model, "replay_buffer", None)
        if self._is_ours:
            return {"steps": model.num_timesteps, "updates": model.n_updates, "replay": replay and replay.store.nbytes}
        arrays = [each for each in vars(replay).values() if isinstance(each, np.ndarray)] if replay else []
        return {"steps": model.num_timesteps, "updates": model._n_updates, "replay": sum(x.nbytes for x in arrays)}


class RLtools:
    """Its defaults are the Pendulum case. It acts in [-1, 1], and is told SB3's learning rate and entropy weight."""

    def __init__(self, case: Case) -> None:
        import rltools
        from gymnasium.wrappers import RescaleAction

        def factory() -> Any:
            return RescaleAction(make_env(case.env), np.float32(-1), np.float32(1))

        module = rltools.SAC(factory, enable_evaluation=False, STEP_LIMIT=1_000_000, OPTIMIZER_ALPHA=3e-4, ALPHA=1.0)
        self._state, self._scale = module.State(0), make_env(case.env).action_space.high

    def learn(self, steps: int, threads: int) -> None:
        for _ in range(steps):
            self._state.step()

    def act(self, observation: Any, state: Any) -> tuple[Any, Any]:
        return np.asarray(self._state.action(observation), np.float32) * self._scale, None

    def work(self) -> dict[str, Any]:
        return {}


def our_envs(case: Case) -> Any:
    import gymnasium as gym

    if case.env == ATARI:
        from paceline.envs.wrapped import make_atari

        return make_atari(ATARI, case.n_envs)
    if case.env == "NativeCartPole":
        return gym.make_vec("CartPole-v1", case.n_envs)
    return [make_env(case.env) for _ in range(case.n_envs)]


def mean_return(contender: Any, case: Case, episodes: int = 5) -> float | None:
    """None for Pong, whose games are long, and all lost after so few steps."""
    if case.env == ATARI:
        return None
    env, total = make_env(case.env), 0.0
    for episode in range(episodes):
        observation, state, is_over = env.reset(seed=1000 + episode)[0], None, False
        while not is_over:
            action, state = contender.act(observation, state)
            observation, reward, *ends, _ = env.step(action[()])
            total, is_over = total + float(reward), any(ends)
    return total / episodes


def limits(case: Case) -> dict[str, float]:
    """Seconds a step for the env alone and, at the engine's best rate on one core, for the matrix products alone."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from paceline import engine

    torch.set_num_threads(1)
    envs = our_envs(case)
    if case.env == ATARI:
        envs.reset(0)
        step, size = (lambda action: envs.step(action)), case.n_envs
        actions = np.random.default_rng(0).integers(6, size=(200, size))
    else:
        env, size = (envs[0], 1) if isinstance(envs, list) else (envs, case.n_envs)
        env.reset(seed=0)
        actions = [env.action_space.sample() for _ in range(1000)]

        def step(action: Any) -> None:
            _, _, terminated, truncated, _ = env.step(action)
            if size == 1 and (terminated or truncated):
                env.reset()

    env_seconds = min(seconds(lambda: [step(action) for action in actions]) for _ in range(3)) / len(actions) / size

    model = Contender("paceline", case, engine="eager").model
    model.learn(200 if hasattr(model, "replay_buffer") else 0)
    before = model.num_timesteps
    with FlopCounterMode(display=False) as counter:
        model.learn(8, reset_num_timesteps=False)
    a, b = torch.randn(2, 256, 256)
    product = engine.capture(lambda: b.copy_((a @ a).detach()).numel())
    rate = 2 * 256**3 / min(seconds(product) for _ in range(200))
    return {
        "env": env_seconds,
        "arithmetic": counter.get_total_flops() / (model.num_timesteps - before) / rate,
        "flops": rate,
    }


def seconds(function: Any) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def serve(name: str, library: str, *options: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints is no reply
    case = CASES[name]
    if library == "limits":
        print(json.dumps(limits(case)), file=replies)
        return
    contender = RLtools(case) if library == "rltools" else Contender(library, case, *options)
    print("null", file=replies)
    for line in sys.stdin:
        if request := json.loads(line):
            wake_core()
            print(seconds(lambda: contender.learn(*request)), file=replies)
        else:
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            print(
                json.dumps(contender.work() | {"memory": memory, "return": mean_return(contender, case)}), file=replies
            )


if __name__ == "__main__":
    serve(*sys.argv[1:])
