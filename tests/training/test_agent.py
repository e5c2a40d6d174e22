import copy
import functools
import os
import random
import signal
import subprocess
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import paceline
from paceline import A2C, DQN, PPO, SAC, TD3, BaseFeaturesExtractor, Callback, Schedule, evaluate
from paceline.engine import EagerWarning
from paceline.errors import PacelineError, SettingError, SpaceError, TooLargeError
from tests.probes import (
    ALGORITHMS,
    OFF_POLICY,
    UNIT,
    Counter,
    Sampled,
    Steady,
    name_of,
    small,
    usual_actions,
    usual_env,
    weights,
)


class At(Callback):
    """Calls `action(agent)` at one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, agent, step):
        if agent.num_timesteps == self.step:
            self.action(agent)


class EachUpdate(Callback):
    def __init__(self, read):
        self.read, self.seen = read, []

    def on_update_end(self, agent):
        self.seen.append(self.read(agent))


@pytest.mark.parametrize("cls", ALGORITHMS, ids=name_of)
@pytest.mark.thinned(6)
def test_a_seed_fixes_a_run_whatever_else_happens_in_the_process(cls):
    def meddle(agent):
        small(cls, usual_env(cls), seed=5).learn(30)
        agent.predict(agent.observation_space.sample())
        evaluate(agent, usual_env(cls), 1, deterministic=False, max_episode_steps=5)
        torch.rand(3), np.random.rand(), random.random()

    alone = small(cls, usual_env(cls), normalize=True).learn(128)
    disturbed = small(cls, usual_env(cls), normalize=True).learn(128, At(40, meddle))
    assert torch.equal(weights(alone), weights(disturbed))
    assert not torch.equal(weights(alone), weights(small(cls, usual_env(cls), normalize=True, seed=1).learn(128)))


@pytest.mark.parametrize("cls", [PPO, SAC], ids=name_of)
def test_learning_in_parts_is_learning_at_once(cls):
    parts = small(cls, usual_env(cls)).learn(64).learn(128, reset_num_timesteps=False)
    assert torch.equal(weights(parts), weights(small(cls, usual_env(cls)).learn(192)))


def test_a_seed_gives_the_same_run_on_any_number_of_threads():
    runs = []
    for threads in (2, 1):
        torch.set_num_threads(threads)
        runs.append(weights(PPO("MlpPolicy", "CartPole-v1", n_steps=64, seed=0).learn(64)))
        assert torch.get_num_threads() == threads
    assert torch.equal(*runs)


def test_agents_in_two_threads_do_not_disturb_each_other():
    agents = [small(SAC, "Pendulum-v1") for _ in range(3)]
    threads = [threading.Thread(target=agent.learn, args=(300,)) for agent in agents[:2]]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    expected = weights(agents[2].learn(300))
    assert all(torch.equal(weights(agent), expected) for agent in agents[:2])


def test_a_seed_goes_to_the_global_generators_once_and_training_leaves_them_alone():
    small(PPO, "CartPole-v1", seed=3).learn(64)
    drawn = random.random(), np.random.rand(), torch.rand(()).item()
    random.seed(3), np.random.seed(3), torch.manual_seed(3)
    assert drawn == (random.random(), np.random.rand(), torch.rand(()).item())


CHANGES = [
    (PPO, "learning_rate", 0.01),
    (PPO, "clip_range", 1e-4),
    (PPO, "clip_range_vf", 1e-4),
    (PPO, "ent_coef", 0.5),
    (PPO, "gamma", 0.5),
    (PPO, "n_epochs", 1),
    (PPO, "batch_size", 24),
    (PPO, "normalize_advantage", False),
    (PPO, "max_grad_norm", None),
    (PPO, "target_kl", 1e-9),
    (PPO, "critic_learning_rate", 0.01),
    (SAC, "ent_coef", 0.3),
    (SAC, "tau", 0.5),
    (SAC, "n_steps", 3),
    (SAC, "batch_size", 8),
    (SAC, "learning_rate", Schedule.linear(0.01)),
    (DQN, "double_q", True),
    (TD3, "action_noise", paceline.NormalActionNoise(0, 0.5)),
]


@functools.cache
def trained_with(cls, engine, callback=None):
    warm_up = {} if cls is PPO else {"learning_starts": 60}
    agent = small(cls, usual_env(cls), engine=engine, learning_rate=3e-3, **warm_up)
    return weights(agent.learn(128 if cls is PPO else 90, callback))


@pytest.mark.parametrize(("cls", "name", "value"), CHANGES, ids=lambda x: name_of(x) or str(x))
@pytest.mark.thinned(4)
def test_a_setting_changed_from_a_callback_takes_effect(cls, name, value):
    change = At(70, lambda agent: setattr(agent, name, value))
    unchanged = trained_with(cls, "auto")
    captured, eager = trained_with(cls, "auto", change), trained_with(cls, "eager", change)
    assert (captured - eager).norm() < 0.02 * (unchanged - eager).norm()


def test_a_number_may_change_at_every_step_without_a_new_capture():
    class Anneal(Callback):
        def on_step(self, agent, step):
            agent.ent_coef, agent.gamma = 1 / agent.num_timesteps, 1 - 1 / agent.num_timesteps

    agent = small(SAC, "Pendulum-v1", ent_coef=1.0).learn(200, Anneal())
    assert "SAC.gradient_step: 1 captures, 0 eager calls" in agent.explain()
    assert agent.now.ent_coef == pytest.approx(1 / 200)


def test_the_rollout_length_can_change():
    updates = EachUpdate(lambda agent: agent.num_timesteps)
    small(PPO, "CartPole-v1").learn(150, [At(70, lambda agent: setattr(agent, "n_steps", 16)), updates])
    assert updates.seen == [64, 128, 144, 160]


def test_param_groups_are_live_and_freezing_takes_effect():
    agent = small(PPO, "CartPole-v1").learn(64)
    before = weights(agent)
    agent.policy.optimizer.param_groups[0]["lr"] = 0.0
    assert torch.equal(weights(agent.learn(64)), before)

    agent.learning_rate, frozen = 0.01, []
    freeze = At(70, lambda agent: frozen.append(agent.policy.action_net.requires_grad_(False).weight.clone()))
    agent.learn(192, freeze)
    assert torch.equal(agent.policy.action_net.weight, frozen[0])
    assert not torch.equal(weights(agent), before)


@pytest.mark.parametrize("schedule", [lambda remaining: 1e-3 * remaining, "lin_1e-3", Schedule.linear(1e-3)])
def test_schedules_follow_progress_and_never_overshoot(schedule):
    rates = EachUpdate(lambda agent: agent.policy.optimizer.param_groups[0]["lr"])
    small(PPO, "CartPole-v1", learning_rate=schedule).learn(200, rates)
    assert rates.seen == pytest.approx([6.8e-4, 3.6e-4, 4e-5, 0])


def test_a_schedule_that_leaves_its_range_is_an_error():
    with pytest.raises(SettingError, match=r"gamma must be .* At 50.0% of training its schedule gave 1.25"):
        small(PPO, "CartPole-v1", gamma=lambda remaining: 1.5 - remaining / 2 if remaining < 1 else 1).learn(128)


@pytest.mark.parametrize("cls", [PPO, SAC], ids=name_of)
def test_a_budget_of_episodes(cls):
    progress = EachUpdate(lambda agent: agent.progress_remaining)
    agent = small(cls, Counter((10,), usual_actions(cls))).learn(total_episodes=15, callback=progress)
    assert (agent._parts.clock.episodes, agent.num_timesteps) == (15, 150)
    assert progress.seen[1 if cls is PPO else 127] == pytest.approx(1 - 12 / 15)


def test_hooks_fire_in_order_and_stop_ends_training():
    events = []
    names = [name for name in vars(Callback) if name.startswith("on_")]
    recorder = type("Recorder", (Callback,), {name: lambda *_, name=name: events.append(name[3:]) for name in names})
    agent = small(A2C, Counter((2,)), n_steps=2).learn(100, [recorder(), At(3, lambda agent: agent.stop())])
    rollout = ["rollout_start", "episode_start", "step", "step", "episode_end", "rollout_end", "update_end"]
    assert events == ["training_start", *rollout, "rollout_start", "episode_start", "step", "training_end"]
    assert (agent.num_timesteps, agent.n_updates) == (3, 1)


@pytest.mark.parametrize("cls", OFF_POLICY, ids=name_of)
@pytest.mark.parametrize(("train_freq", "updates"), [(5, 12), ((2, "episode"), 10)])
@pytest.mark.thinned(6)
def test_training_every_so_many_steps_or_episodes_with_many_envs(cls, train_freq, updates):
    envs = [Counter((6,), usual_actions(cls)) for _ in range(2)]
    agent = small(cls, envs, train_freq=train_freq, gradient_steps=1, learning_starts=0).learn(120)
    assert (agent.num_timesteps, agent.n_updates) == (120, updates)


def test_the_budget_ends_an_episode_that_never_does():
    agent = small(SAC, Steady(UNIT, length=-1), train_freq=(1, "episode"), gradient_steps=-1).learn(50)
    assert (agent.num_timesteps, agent.n_updates) == (50, 50)


@pytest.mark.parametrize("n_envs", [1, 4])
def test_the_target_interval_counts_steps_over_all_envs(n_envs, monkeypatch):
    agent, moments = small(DQN, "CartPole-v1", n_envs=n_envs, target_update_interval=501, gradient_steps=0), []
    monkeypatch.setattr(agent, "_update_target", lambda: moments.append(agent.num_timesteps))
    agent.learn(5100)
    assert len(moments) == 10
    assert all(0 <= moment - 501 * (i + 1) < n_envs for i, moment in enumerate(moments))


class Extractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, quirk=None):
        super().__init__(observation_space, 8)
        self.linear, self.quirk, self.calls = nn.Linear(observation_space.shape[0], 8), quirk, 0
        self.norm, self.dropout = nn.BatchNorm1d(8), nn.Dropout(0.3)

    def forward(self, observation):
        x = self.linear(observation)
        match self.quirk:
            case "item":
                return x / (1 + x.abs().max().item())
            case "counter":
                self.calls += 1
                return x * (1 + self.calls / 50)
            case "numpy noise":
                return x + torch.as_tensor(np.random.normal(size=8), dtype=torch.float32)
            case "unknown operation":
                return x.cumsum(dim=1).atan()
            case "modes":
                return self.dropout(self.norm(x))
        return x


def with_extractor(cls, quirk, **settings):
    kwargs = {"features_extractor_class": Extractor, "features_extractor_kwargs": {"quirk": quirk}}
    return small(cls, usual_env(cls), policy_kwargs=kwargs, **settings)


@pytest.mark.parametrize("cls", [PPO, SAC], ids=name_of)
@pytest.mark.parametrize(
    ("quirk", "reason"),
    [("item", r"value in Python at test_agent.py:\d+"), ("counter", "calls"), ("numpy noise", "RandomState")],
)
@pytest.mark.thinned(4)
def test_an_extractor_that_no_tape_can_stand_for_trains_as_eager(cls, quirk, reason):
    steps = 128 if cls is PPO else 40
    expected = weights(with_extractor(cls, quirk, engine="eager").learn(steps))
    with pytest.warns(EagerWarning, match=reason):
        found = weights(with_extractor(cls, quirk).learn(steps))
    # The first call that changes Python state might only be filling a cache, so it runs on kernels.
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6 if quirk == "counter" else 0)


@pytest.mark.parametrize("cls", [PPO, SAC], ids=name_of)
@pytest.mark.parametrize(("quirk", "operation"), [("unknown operation", "atan"), ("modes", "batch_norm")])
def test_an_unusual_extractor_trains_as_eager_with_or_without_kernels(cls, quirk, operation):
    captured, eager = (with_extractor(cls, quirk, engine=engine) for engine in ("auto", "eager"))
    start, steps = weights(eager), 128 if cls is PPO else 40
    expected = weights(eager.learn(steps)) - start
    assert (weights(captured.learn(steps)) - start - expected).norm() < 0.01 * expected.norm()
    assert operation in captured.explain()
    assert ("through PyTorch" in captured.explain()) == (quirk == "unknown operation")


@pytest.mark.parametrize("cls", ALGORITHMS, ids=name_of)
@pytest.mark.thinned(6)
def test_dropout_and_batch_norm_are_off_when_acting_and_statistics_reach_the_target(cls):
    agent = with_extractor(cls, "modes").learn(128 if cls not in OFF_POLICY else 60)
    observations = np.stack([agent.observation_space.sample() for _ in range(50)]).clip(-1, 1)
    first = agent.predict(observations, deterministic=True)[0]
    agent.policy.train()
    assert np.array_equal(agent.predict(observations, deterministic=True)[0], first)
    assert agent.policy.training
    if cls in OFF_POLICY:
        name = "critic" if hasattr(agent, "critic") else "q_net"
        if name == "q_net":
            agent._update_target()
        online, target = (getattr(agent, name + suffix).features_extractor.norm for suffix in ("", "_target"))
        assert online.running_mean.any()
        assert torch.equal(online.running_mean, target.running_mean)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.AdamW], ids=name_of)
@pytest.mark.parametrize("cls", [PPO, SAC], ids=name_of)
@pytest.mark.thinned(4)
def test_any_optimizer_class(cls, optimizer):
    captured, eager = (
        small(cls, usual_env(cls), engine=e, policy_kwargs={"optimizer_class": optimizer}) for e in ("auto", "eager")
    )
    start = weights(eager)
    expected = weights(eager.learn(64)) - start
    assert (weights(captured.learn(64)) - start - expected).norm() < 0.01 * expected.norm()
    assert "eagerly" not in captured.explain()


def test_a_nan_loss_stops_training_with_the_last_good_weights():
    agent = small(SAC, "Pendulum-v1").learn(30)
    before = weights(agent)
    agent.replay_buffer.store.columns["reward"][:] = 3e38
    with pytest.raises(PacelineError, match="NaN or infinite"):
        agent.learn(10, reset_num_timesteps=False)
    assert torch.equal(weights(agent), before)


class FreezesInItsUpdate(PPO):
    def update(self):
        self.policy.value_net.requires_grad_(self.n_updates < 3)
        super().update()


class FreezesInItsStep(gym.Wrapper):
    layer, steps = None, 0

    def step(self, action):
        self.steps += 1
        if self.layer and self.steps == 25:
            self.layer.requires_grad_(False)
        return super().step(action)


@pytest.mark.parametrize("cls", [FreezesInItsUpdate, PPO], ids=["a subclass", "an env"])
def test_a_layer_that_is_frozen_by_other_code_than_a_callback_stands_still(cls):
    env = FreezesInItsStep(gym.make("CartPole-v1"))
    agent = cls("MlpPolicy", env, n_steps=8, batch_size=8, n_epochs=1, policy_kwargs={"net_arch": []}, seed=0)
    env.layer = agent.policy.value_net if cls is PPO else None
    agent.learn(48)
    unfrozen = PPO(
        "MlpPolicy", "CartPole-v1", n_steps=8, batch_size=8, n_epochs=1, policy_kwargs={"net_arch": []}, seed=0
    )
    assert torch.equal(agent.policy.value_net.weight, unfrozen.learn(24).policy.value_net.weight)


@pytest.mark.usefixtures("ctrl_c_works")
def test_ctrl_c_waits_for_the_end_of_an_update():
    class Interrupted(PPO):
        def update(self):
            os.kill(os.getpid(), signal.SIGINT)
            super().update()

    agent, handler = Interrupted("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=3), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        agent.learn(1000)
    assert (agent.num_timesteps, agent.n_updates) == (64, 3)
    assert signal.getsignal(signal.SIGINT) is handler


OBSERVATIONS = {
    "discrete": lambda: spaces.Discrete(5, start=-2),
    "float64 matrix": lambda: spaces.Box(-1, 1, (2, 3), np.float64),
    "dict": lambda: spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Discrete(3), c=spaces.MultiBinary(4)),
    "nested": lambda: spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Dict(x=spaces.Box(0, 9, (2,), np.int16))]),
    "with image": lambda: spaces.Dict(image=spaces.Box(0, 255, (36, 36, 1), np.uint8), x=spaces.Box(-1, 1, ())),
}


@pytest.mark.parametrize("kind", OBSERVATIONS)
@pytest.mark.parametrize("cls", [PPO, DQN, SAC], ids=name_of)
@pytest.mark.thinned(6)
def test_observation_spaces_train_save_load_and_predict(cls, kind, tmp_path):
    env = lambda: Sampled(OBSERVATIONS[kind](), usual_actions(cls))  # noqa: E731
    agent = small(cls, env, "MultiInputPolicy", n_envs=2, normalize=True).learn(30)
    agent.save(tmp_path / "model")
    loaded, observation = cls.load(tmp_path / "model"), agent.observation_space.sample()
    action = loaded.predict(observation, deterministic=True)[0]
    assert agent.n_updates
    assert loaded.observation_space == agent.observation_space
    assert agent.action_space.contains(action[()])
    assert np.array_equal(action, agent.predict(observation, deterministic=True)[0])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: PPO("MlpPolicy", "CartPole-v1", learning_rat=1), TypeError, "Did you mean 'learning_rate'"),
        (lambda: PPO("MlpPolicy", "CartPole-v1", gamma=1.5), SettingError, "gamma must be a number from 0 to 1"),
        (lambda: PPO("MlpPolicy", "CartPole-v1", n_steps=2.5), SettingError, "n_steps must be a whole number"),
        (lambda: PPO("MlpPolicy", "CartPole-v1", ent_coef=np.nan), SettingError, "ent_coef"),
        (lambda: PPO("MlpPolicy", "CartPole-v1", device="gpu"), SettingError, "'cpu', 'cuda' or"),
        (lambda: PPO("MlpPolicy", "CartPole-v1", use_sde=True), SettingError, "continuous"),
        (lambda: PPO("MlpPolcy", "CartPole-v1"), SettingError, "Did you mean 'MlpPolicy'"),
        (lambda: PPO("MlpPolicy", "Cartpole-v1"), PacelineError, "Did you mean 'CartPole-v1'"),
        (lambda: PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"netarch": [8]}), TypeError, "mean 'net_arch'"),
        (lambda: PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": 64}), SettingError, "list of positive"),
        (lambda: PPO("MlpPolicy", "CartPole-v1", normalize={"clip_ob": 1}), TypeError, "mean 'clip_obs'"),
        (lambda: PPO("MlpPolicy", gym.make("CartPole-v1"), n_envs=2), SettingError, "id or a factory"),
        (lambda: PPO("CnnPolicy", "CartPole-v1"), SpaceError, "Use MlpPolicy"),
        (lambda: DQN("MlpPolicy", "Pendulum-v1"), SpaceError, "needs a Discrete. These can: A2C, CrossQ, DDPG"),
        (lambda: SAC("MlpPolicy", Steady(spaces.Box(0, np.inf))), SpaceError, "bounded .* can: A2C, .*PPO, TRPO"),
        (lambda: PPO("MlpPolicy", Sampled(spaces.Dict(a=spaces.Text(3)), UNIT)), SpaceError, r"observation\.a space"),
        (lambda: SAC("MlpPolicy", "Pendulum-v1", buffer_size=1e12), TooLargeError, r"needs [\d,]+ bytes .* available"),
        (lambda: setattr(PPO("MlpPolicy", "CartPole-v1"), "seed", 1), SettingError, "can't change"),
        (lambda: setattr(PPO("MlpPolicy", "CartPole-v1"), "gamma", -1), SettingError, "gamma must be"),
        (lambda: PPO("MlpPolicy", "CartPole-v1").learn(-5), SettingError, "total_timesteps"),
        (lambda: PPO("MlpPolicy", "CartPole-v1").learn(5, print), SettingError, "Callback"),
    ],
)
def test_mistakes_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_settings_as_people_type_them_and_the_callers_objects_are_left_alone():
    policy_kwargs = {"net_arch": [8], "optimizer_kwargs": {"eps": 1e-6}}
    original = copy.deepcopy(policy_kwargs)
    agent = SAC("MlpPolicy", "Pendulum-v1", "3e-4", buffer_size=1e4, policy_kwargs=policy_kwargs, engine="Eager")
    assert (agent.learning_rate, agent.buffer_size, agent.engine, policy_kwargs) == (3e-4, 10_000, "eager", original)


def test_repr():
    agent = PPO("MlpPolicy", "CartPole-v1", "lin_1e-3", policy_kwargs={"net_arch": [], "activation_fn": nn.ELU})
    assert repr(agent) == (
        "<PPO(MlpPolicy, CartPole-v1, n_envs=1, learning_rate=Schedule.linear(0.001, 0), "
        "policy_kwargs=dict(net_arch=[], activation_fn=ELU)): 15 weights, 0 steps>"
    )


def test_verbose_prints_every_update_with_info_means(capsys):
    small(PPO, Counter((4,)), verbose=1, info_interval=1).learn(128)
    out = capsys.readouterr().out
    assert out.count("ep_rew_mean 10") == out.count("value_loss") == out.count("time 2.5") == 2


def test_tensorboard_runs_are_numbered_as_in_sb3(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    agent = small(PPO, Counter((4,)), tensorboard_log=tmp_path).learn(64).learn(64).learn(64, reset_num_timesteps=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["PPO_1", "PPO_2"]
    events = EventAccumulator(str(tmp_path / "PPO_2")).Reload().Scalars("rollout/ep_rew_mean")
    assert [(event.step, event.value) for event in events] == [(64, 10), (128, 10)]
    assert not agent.logger.outputs


def test_training_imports_neither_sb3_nor_dynamo():
    script = """
import sys, paceline
assert "torch" not in sys.modules
paceline.PPO("MlpPolicy", "CartPole-v1", n_steps=64).learn(64)
paceline.SAC("MlpPolicy", "Pendulum-v1").learn(105)
print([name for name in ("torch._dynamo", "stable_baselines3") if name in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
