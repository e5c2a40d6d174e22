"""From the same weights and data, our updates give SB3's losses and new weights, captured or eager."""

import copy
import inspect

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import distributions
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from paceline import A2C, DDPG, DQN, PPO, QRDQN, SAC, TD3, TQC, TRPO, CrossQ
from tests.probes import name_of

ENGINES = ["auto", "eager"]
BATCH = 48


def twin_class(cls):
    return getattr(sb3, cls.__name__, None) or getattr(sb3_contrib, cls.__name__)


def our_weights(model):
    """SB3's state dict under our names."""
    return {name.replace("quantile_net", "q_net"): value for name, value in model.policy.state_dict().items()}


def make_pair(cls, env, engine, **settings):
    settings = copy.deepcopy(settings)
    settings.setdefault("policy_kwargs", {})["net_arch"] = [24, 20]
    ours = cls("MlpPolicy", env, seed=0, engine=engine, **settings)
    theirs = twin_class(cls)("MlpPolicy", env, seed=1, **settings)
    theirs.set_logger(Logger(None, []))
    with torch.no_grad():  # so that targets differ from what they follow, and biases from zero
        for weights in theirs.policy.parameters():
            weights += 0.05 * torch.randn_like(weights)
    missing, unexpected = ours.policy.load_state_dict(our_weights(theirs), strict=False)
    assert not unexpected
    assert all("normalizer" in name or name == "exploration_rate" for name in missing)
    return ours, theirs, {name: value.clone() for name, value in our_weights(theirs).items()}


def assert_same_movement(ours, theirs, before, tolerance=2e-3):
    after = ours.policy.state_dict()
    moves = {name: value - before[name] for name, value in our_weights(theirs).items()}
    assert max(move.abs().max() for move in moves.values()) > 1e-5
    for name, move in moves.items():
        assert (after[name] - before[name] - move).float().norm() <= tolerance * move.float().norm() + 2e-7, name


def assert_same_metrics(ours, theirs, names):
    statistics = ours.train_statistics()
    for name in names:
        expected = float(theirs.logger.name_to_value[f"train/{name}"])
        assert statistics[name] == pytest.approx(expected, rel=2e-3, abs=2e-6), name


@pytest.mark.parametrize("cls", [A2C, PPO, TRPO, DQN, QRDQN, DDPG, TD3, SAC, TQC, CrossQ], ids=name_of)
def test_takes_every_argument_of_sb3_with_its_default(cls):
    ours, theirs = inspect.signature(cls).parameters, inspect.signature(twin_class(cls)).parameters
    expected = {name: each.default for name, each in theirs.items() if not name.startswith("_")}
    assert {name: ours[name].default for name in expected} == expected | {"env": None}  # spaces may stand in for it
    assert list(ours)[:3] == list(theirs)[:3]


@pytest.mark.parametrize("cls", [A2C, PPO, TRPO, DQN, QRDQN, DDPG, TD3, SAC, TQC, CrossQ], ids=name_of)
def test_default_networks_and_optimisers_are_those_of_sb3(cls):
    env = "CartPole-v1" if cls in (DQN, QRDQN) else "Pendulum-v1"
    ours, theirs = cls("MlpPolicy", env), twin_class(cls)("MlpPolicy", env)
    shapes = {name: value.shape for name, value in ours.policy.named_parameters()}
    trained = {name.replace("quantile_net", "q_net") for name, _ in theirs.policy.named_parameters()}
    assert shapes == {name: value.shape for name, value in our_weights(theirs).items() if name in trained}
    assert ours.policy.activation_fn is theirs.policy.activation_fn
    mine, other = (getattr(model.policy, "actor", model.policy).optimizer for model in (ours, theirs))
    assert type(mine).__name__ == type(other).__name__
    assert all(other.defaults[name] == value for name, value in mine.defaults.items() if name != "differentiable")


ON_POLICY_CASES = [
    (PPO, "CartPole-v1", {"ent_coef": 0.01}),
    (PPO, "Pendulum-v1", {"clip_range": 0.02, "clip_range_vf": 0.01, "learning_rate": 3e-3}),
    (PPO, "Pendulum-v1", {"use_sde": True, "ent_coef": 0.01, "normalize_advantage": False}),
    (PPO, "CartPole-v1", {"target_kl": 1e-3, "learning_rate": 1e-2}),
    (A2C, "CartPole-v1", {"ent_coef": 0.01}),
    (A2C, "Pendulum-v1", {"use_rms_prop": False, "normalize_advantage": True, "gae_lambda": 0.9}),
    (A2C, "Pendulum-v1", {"use_sde": True, "policy_kwargs": {"use_expln": True, "full_std": False}}),
    (TRPO, "CartPole-v1", {}),
    (TRPO, "Pendulum-v1", {"target_kl": 0.5}),
    (TRPO, "Pendulum-v1", {"use_sde": True}),
]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("cls", "env", "settings"), ON_POLICY_CASES, ids=name_of)
def test_on_policy_update(cls, env, settings, engine, monkeypatch):
    """We sample a rollout with several episode ends. SB3 gets its steps, and works out all else itself."""
    steps = 256
    settings = settings | {"n_steps": steps} | ({} if cls is A2C else {"batch_size": steps})
    ours, theirs, before = make_pair(cls, env, engine, **settings)
    ours._parts.feed.start_rollout()
    ours._parts.feed.collect(None, None)
    rollout, buffer = ours.rollout.store.read(np.arange(steps)), theirs.rollout_buffer
    ends = rollout.terminated | rollout.truncated
    assert ends.any()
    with torch.no_grad():
        samples = torch.tensor(rollout.extras["sample"])
        values, log_probs, _ = theirs.policy.evaluate_actions(torch.tensor(rollout.observation), samples)
        next_values = theirs.policy.predict_values(torch.tensor(rollout.next_observation))
    np.testing.assert_allclose(rollout.extras["log_prob"], log_probs, atol=2e-5)
    rewards = rollout.reward + (rollout.truncated & ~rollout.terminated) * theirs.gamma * next_values.numpy()[:, 0]
    for t in range(steps):
        step = rollout.observation[t], samples[t].numpy(), rewards[t], np.array([t == 0 or ends[t - 1]])
        buffer.add(*step, values[t], log_probs[t])
    buffer.compute_returns_and_advantage(next_values[-1], ends[-1:])
    advantages = buffer.advantages[:, 0].copy()

    with monkeypatch.context() as patch:
        patch.setattr(torch, "randn_like", torch.zeros_like)  # its conjugate gradient starts from noise, ours from 0
        theirs.train()
    ours._parts.feed.finish_rollout()

    np.testing.assert_allclose(ours.rollout.annotations["advantage"][:steps], advantages, rtol=1e-4, atol=1e-4)
    assert_same_movement(ours, theirs, before, tolerance=0.03 if cls is TRPO else 2e-3)
    metrics = {
        PPO: ["explained_variance"]
        if "target_kl" in settings
        else ["value_loss", "entropy_loss", "policy_gradient_loss", "clip_fraction"],
        A2C: ["value_loss", "entropy_loss", "policy_loss"],
        TRPO: ["value_loss", "is_line_search_success"],
    }
    assert_same_metrics(ours, theirs, metrics[cls])


# The bias of a unit that is always on has no gradient before a normalisation, and Adam would blow up the rounding.
CALM_ADAM = {"optimizer_kwargs": {"eps": 1e-3, "betas": (0.5, 0.999)}}
OFF_POLICY_CASES = [
    (SAC, "Pendulum-v1", {}),
    (SAC, "Pendulum-v1", {"ent_coef": 0.2, "tau": 0.1, "n_steps": 3}),
    (SAC, "Pendulum-v1", {"ent_coef": "auto_0.1", "target_entropy": 0.5, "policy_kwargs": {"n_critics": 3}}),
    (SAC, "Pendulum-v1", {"use_sde": True}),
    (TQC, "Pendulum-v1", {}),
    (TQC, "Pendulum-v1", {"use_sde": True, "top_quantiles_to_drop_per_net": 5}),
    (CrossQ, "Pendulum-v1", {"policy_kwargs": CALM_ADAM}),
    (CrossQ, "Pendulum-v1", {"policy_delay": 1, "n_steps": 2, "policy_kwargs": CALM_ADAM | {"renorm_warmup_steps": 1}}),
    (TD3, "Pendulum-v1", {"target_noise_clip": 0.2}),
    (DDPG, "Pendulum-v1", {}),
    (DQN, "CartPole-v1", {"max_grad_norm": 0.1}),
    (DQN, "CartPole-v1", {"n_steps": 3}),
    (QRDQN, "CartPole-v1", {"policy_kwargs": {"n_quantiles": 20}}),
]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("cls", "env", "settings"), OFF_POLICY_CASES, ids=name_of)
def test_off_policy_updates(cls, env, settings, engine, monkeypatch):
    """Four updates on one batch, with the same normal noise on both sides."""
    ours, theirs, before = make_pair(cls, env, engine, batch_size=BATCH, buffer_size=1000, **settings)
    ours.sampler.collect(300)
    batch = ours.replay_buffer._draw_batch(BATCH).tensors
    action = ours.policy.actions.from_env(batch.action).reshape(BATCH, 1)
    ended = (batch.discount == 0).float()[:, None]
    discounts = torch.where(ended > 0, 0.9, batch.discount[:, None]) if "n_steps" in settings else None
    samples = ReplayBufferSamples(
        batch.observation, action, batch.next_observation, ended, batch.reward[:, None], discounts
    )

    noise = torch.randn(BATCH, 1)
    monkeypatch.setattr(theirs.replay_buffer, "sample", lambda *_, **__: samples)
    with monkeypatch.context() as patch:
        patch.setattr(torch.distributions.normal, "_standard_normal", lambda *_, **__: noise)
        patch.setattr(torch.Tensor, "normal_", lambda _, mean=0.0, std=1.0: noise * std)
        # SB3 draws one gSDE matrix for a batch. We draw from the Gaussian that it gives each state.
        sde = distributions.StateDependentNoiseDistribution
        patch.setattr(sde, "get_noise", lambda self, _: self.distribution.stddev * noise)
        patch.setattr(sde, "sample_weights", lambda *_, **__: None)
        theirs.train(gradient_steps=4, batch_size=BATCH)
    monkeypatch.setattr(torch, "randn_like", lambda _: noise)
    for _ in range(4):
        ours.update(batch)
        ours.n_updates += 1

    assert_same_movement(ours, theirs, before)
    assert_same_metrics(ours, theirs, ["loss"] if cls in (DQN, QRDQN) else ["critic_loss", "actor_loss"])
    if getattr(theirs, "log_ent_coef", None) is not None:
        assert ours.log_ent_coef.item() == pytest.approx(theirs.log_ent_coef.item(), abs=1e-6)
    if engine == "auto":
        assert "eagerly" not in ours.explain()
