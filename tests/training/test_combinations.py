"""Algorithms, spaces, memory and masks in combination: each trains, is saved, loads, and goes on bit for bit."""

import io
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from paceline import A2C, DQN, PPO, QRDQN, SAC, TD3, TQC, TRPO, Policy, evaluate
from paceline.spaces import Layout, choice_counts
from tests.probes import small, weights

pytestmark = pytest.mark.filterwarnings("error:The open episodes", "error:The replay is")

OBSERVATIONS = {
    "box": spaces.Box(-1, 1, (2, 2), np.float64),
    "discrete": spaces.Discrete(4, start=-2),
    "nested": spaces.Dict(
        a=spaces.Tuple([spaces.MultiBinary([2, 2]), spaces.Dict(b=spaces.MultiDiscrete([[2], [3]]))]),
        c=spaces.Box(0, 9, (), np.int32),
    ),
    "stacked": spaces.Box(0, 255, (16, 16), np.uint8),
    "symbols": spaces.Dict(grid=spaces.Box(0, 9, (8, 8), np.int16), x=spaces.Box(0, 1, (2,), np.float16)),
}
ACTIONS = {
    "discrete": spaces.Discrete(3, start=-1),
    "box": spaces.Box(2, 4, (2, 1)),
    "integers": spaces.Box(-3, 7, (2,), np.int32),
    "multi": spaces.MultiDiscrete([[2, 3], [3, 3]], start=[[0, 1], [-1, 5]]),
    "bits": spaces.MultiBinary([2, 2]),
    "mixed": spaces.Dict(a=spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (2,))]), b=spaces.MultiBinary(2)),
}
SERVED = {PPO: ACTIONS, A2C: ACTIONS, TRPO: ["mixed", "multi"], DQN: ["discrete"], QRDQN: ["discrete"]}
SERVED |= {SAC: ["box", "discrete"], TD3: ["box"], TQC: ["box"]}


class Anything(gym.Env):
    """Random observations, rewards and masks. It insists on legal members of its action space."""

    def __init__(self, observations, actions, is_masked):
        self.observation_space, self.action_space, self.is_masked = observations, actions, is_masked
        self.layout = Layout(actions, "action")
        self.counts = [n for leaf in self.layout.leaves.values() for n in choice_counts(leaf)]

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        self.forbidden = [self.np_random.integers(n) for n in self.counts]
        masks = [np.arange(n) != i for n, i in zip(self.counts, self.forbidden, strict=True)]
        return self.observation_space.sample(), {"action_mask": masks} if self.is_masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action), action
        parts = zip(self.layout.flatten(action), self.layout.leaves.values(), strict=True)
        chosen = [i for x, leaf in parts if choice_counts(leaf) for i in np.ravel(x - getattr(leaf, "start", 0))]
        assert not (self.is_masked and np.equal(chosen, self.forbidden).any())
        self.time += 1
        observation, info = self.observe()
        return observation, self.np_random.normal(), self.np_random.random() < 0.1, self.time == 5, info


def cases():
    """Every algorithm with each of its action spaces, without a memory and with one. All else takes turns."""
    pairs = [(cls, actions) for cls in SERVED for actions in SERVED[cls]]
    rows = [(*pair, memory) for i, pair in enumerate(pairs) for memory in ("", ("Lstm", "Gru")[i // 2 % 2])]
    for i, ((cls, actions, memory), observations) in enumerate(zip(rows, itertools.cycle(OBSERVATIONS), strict=False)):
        is_masked = i % 3 != 1 and "use_masking" in cls.Settings.kinds() and actions not in ("box", "integers")
        name = "-".join([cls.__name__, observations, actions, memory or "plain", *["masked"] * is_masked])
        yield pytest.param(cls, observations, actions, memory, is_masked, id=name)


@pytest.mark.parametrize(("cls", "observations", "actions", "memory", "is_masked"), list(cases()))
@pytest.mark.thinned(6)
def test_it_trains_on_tapes_saves_loads_and_resumes(cls, observations, actions, memory, is_masked):
    def make():
        env = Anything(OBSERVATIONS[observations], ACTIONS[actions], is_masked)
        return gym.wrappers.FrameStackObservation(env, 2) if observations == "stacked" else env

    options = {"n_steps": 3, "batch_size": 4, "n_epochs": 1, "n_critic_updates": 1, "cg_max_steps": 1}
    options |= {"learning_starts": 4, "train_freq": 3, "prioritized_replay": True}
    options |= {"sequence_length": 2, "burn_in": 1} if memory else {}
    options |= {"use_sde": actions in ("box", "mixed"), "use_masking": is_masked, "normalize": True}
    networks = {"net_arch": [4]} | ({"lstm_hidden_size": 4} if memory else {})
    networks |= {"features_extractor_kwargs": {"cnn_output_dim": 4}} if observations == "symbols" else {}
    policy = f"{'MultiInput' if observations == 'symbols' else 'Mlp'}{memory}Policy"
    options = {name: value for name, value in options.items() if name in cls.Settings.kinds()}
    agent = small(cls, make, policy, n_envs=2, policy_kwargs=networks, **options)

    untrained = weights(agent)
    agent.learn(6).save(file := io.BytesIO())
    loaded = cls.load(file, [make, make])
    if hasattr(cls, "save_replay_buffer"):
        agent.save_replay_buffer(replay := io.BytesIO())
        loaded.load_replay_buffer(replay)
    observation, info = make().reset(seed=0)
    arguments = {"deterministic": True, "action_masks": info.get("action_mask")}
    alone = Policy.load(file)
    assert data_equivalence(
        alone.predict(observation, **arguments), agent.predict(observation, **arguments), exact=True
    )

    for each in (agent, loaded):
        each.learn(6, reset_num_timesteps=False)
    assert torch.equal(weights(agent), weights(loaded))
    assert weights(agent).isfinite().all()
    assert not torch.equal(weights(agent), untrained)
    assert len(evaluate(loaded, make, 1, deterministic=False, seed=0).episodes) == 1
