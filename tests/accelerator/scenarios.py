"""What training on a GPU must do. test_devices.py runs these on CUDA, and as a script on the simulated device."""

import io
import tempfile
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch

from paceline import A2C, DQN, PPO, QRDQN, SAC, TD3, TQC, TRPO, HerReplayBuffer, Policy, engine, evaluate, grow, resume
from paceline.envs.bit_flipping import BitFlipping
from paceline.errors import DivergedError
from paceline.policies import FractalPolicy, OrnsteinUhlenbeckActionNoise
from tests.probes import small, weights
from tests.training.test_combinations import ACTIONS, OBSERVATIONS, Anything

TINY = {"net_arch": [8]}
ON = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "n_critic_updates": 1, "cg_max_steps": 1}
OFF = {"learning_starts": 6, "batch_size": 8, "train_freq": 5, "buffer_size": 12}


def anything(observations, actions, is_masked=False):
    return lambda: Anything(OBSERVATIONS[observations], ACTIONS[actions], is_masked)


def stacked():
    return gym.wrappers.FrameStackObservation(anything("stacked", "discrete")(), 2)


CASES = {
    "PPO, nested, mixed, masks": (PPO, anything("nested", "mixed", True), {"use_masking": True, "normalize": True}),
    "PPO, memory, gSDE": (PPO, anything("box", "box"), {"use_sde": True, "policy_kwargs": {"memory": "lstm"}}),
    "A2C, a schedule": (A2C, anything("discrete", "multi"), {"learning_rate": lambda remaining: 1e-3 * remaining}),
    "TRPO": (TRPO, anything("box", "bits"), {}),
    "DQN, stacked frames, n steps": (DQN, stacked, {"n_steps": 3}),
    "DQN, memory, masks": (DQN, anything("box", "discrete", True), {"use_masking": True, "burn_in": 2}),
    "DQN, hindsight": (DQN, lambda: BitFlipping(3), {"replay_buffer_class": HerReplayBuffer}),
    "QR-DQN, priorities": (QRDQN, anything("symbols", "discrete"), {"prioritized_replay": True}),
    "SAC, dropout": (SAC, anything("box", "box"), {"policy_kwargs": {"dropout_rate": 0.1}}),
    "TD3, action noise": (TD3, anything("box", "box"), {"action_noise": OrnsteinUhlenbeckActionNoise(0, 1)}),
    "TQC": (TQC, anything("box", "box"), {}),
}


def make(name, **more):
    cls, env, settings = CASES[name]
    quick = {key: x for key, x in (ON if cls in (PPO, A2C, TRPO) else OFF).items() if key in cls.Settings.kinds()}
    networks = TINY | settings.get("policy_kwargs", {})
    if "memory" in name:
        networks |= {"memory": networks.get("memory", "gru"), "lstm_hidden_size": 4}
        quick |= {"sequence_length": 2}
    return small(cls, env, **quick | settings | {"policy_kwargs": networks} | more)


def learns_what_the_cpu_does(name, device, *ways):
    expected = make(name, device="cpu", engine="eager").learn(16)
    statistics = pytest.approx(expected.train_statistics(), rel=1e-2, abs=1e-4, nan_ok=True)
    for way in ways:
        agent = make(name, device=device, **WAYS[way])
        untrained = weights(agent).cpu()
        agent.learn(16)
        assert agent.device == agent.policy.device == torch.empty(0, device=device).device
        assert not torch.equal(weights(agent).cpu(), untrained)
        torch.testing.assert_close(weights(agent).cpu(), weights(expected), rtol=0, atol=2e-5)
        assert agent.train_statistics() == statistics
        assert ("eagerly" in agent.explain()) == (way == "eager")


def files_and_predictions_cross_devices(device):
    agent, file = make("PPO, memory, gSDE", device=device).learn(8), io.BytesIO()
    agent.save(file)
    observation = agent.observation_space.sample()
    action, state = agent.predict(observation, deterministic=True)
    for other in (PPO.load(file, device="cpu"), PPO.load(file, device=device), Policy.load(file, device=device)):
        other_action, other_state = other.predict(observation, deterministic=True)
        np.testing.assert_allclose(
            [*other_action.ravel(), *other_state[0].ravel()], [*action.ravel(), *state[0].ravel()], atol=1e-5
        )
    assert np.isfinite(evaluate(agent, CASES["PPO, memory, gSDE"][1], 1).mean_return)


def resumes_exactly(device):
    def agent():
        return small(SAC, "Pendulum-v1", device=device, store_on_device=True, normalize=True, **OFF, policy_kwargs=TINY)

    with tempfile.TemporaryDirectory() as folder:
        agent().learn(10, out=folder)
        assert torch.equal(weights(resume(folder, total_timesteps=15)), weights(agent().learn(15)))


def a_fractal_network_grows(device):
    networks = {"channels": 2, "levels": 1, "net_arch": []}
    agent = small(A2C, anything("symbols", "discrete"), FractalPolicy, policy_kwargs=networks, device=device)
    grow(agent).learn(5)
    assert {each.device for each in agent.policy.parameters()} == {agent.device}
    assert agent.n_updates == 1


def a_loss_that_is_not_finite_stops_training(device):
    agent = make("SAC, dropout", device=device).learn(10)
    agent.replay_buffer.store.columns["reward"][:] = 3e38
    with pytest.raises(DivergedError, match="NaN or infinite"):
        agent.learn(10, reset_num_timesteps=False)
    assert agent.num_timesteps == 15


def random_numbers_are_the_cpus(device):
    def draw(device):
        return engine.capture(lambda: torch.rand(99, device=device), generator=engine.Generator(3), device=device)

    here, there = draw("cpu"), draw(device)
    assert all(torch.equal(here(), there().cpu()) for _ in range(3))


WHOLE = [
    files_and_predictions_cross_devices,
    resumes_exactly,
    a_fractal_network_grows,
    a_loss_that_is_not_finite_stops_training,
    random_numbers_are_the_cpus,
]
WAYS = {"eager": {}, "graphs": {"engine": "cuda_graphs", "store_on_device": True}}


def updates_never_wait(simulated, device):
    for name in ("PPO, nested, mixed, masks", "A2C, a schedule", "DQN, stacked frames, n steps", "TQC"):
        agent = make(name, device=device, store_on_device=True).learn(10)
        simulated.waits.clear()
        agent.update() if hasattr(agent, "rollout") else agent.train()
        assert simulated.waits == [], name


def a_store_on_the_device_spares_the_upload(simulated, device):
    sent = []
    for store_on_device in (False, True):
        agent = make("DQN, stacked frames, n steps", device=device, store_on_device=store_on_device).learn(10)
        simulated.uploaded_bytes = 0
        agent.train()
        sent.append(simulated.uploaded_bytes)
    assert sent[0] > 2 * 8 * 512 > 10 * sent[1]


if __name__ == "__main__":
    from tests.accelerator import simulated

    torch.set_num_threads(1)
    warnings.simplefilter("error", engine.EagerWarning)
    device = simulated.install()
    for name in CASES:
        print(name, flush=True)
        learns_what_the_cpu_does(name, device, *WAYS)
    for scenario in WHOLE:
        scenario(device)
    updates_never_wait(simulated, device)
    a_store_on_the_device_spares_the_upload(simulated, device)
