"""Subclasses of the algorithms, written as SB3's users write them."""

import copy
import types
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from tests.common.idioms import (
    Unmasked,
    best_actions,
    env_for,
    noting,
    only_ours,
    part,
    pasted,
    reloaded,
    small,
    theirs,
    weights,
)

BaseCallback = part("common.callbacks.BaseCallback")
LOOP = ("train", "collect_rollouts", "_setup_learn", "_update_learning_rate", "_update_current_progress_remaining")
STEPS = ("_on_step", "_sample_action", "_store_transition", "_update_info_buffer", "predict", "dump_logs")


def vec_env(name, count=2):
    return part("common.env_util.make_vec_env")(lambda: env_for(name), n_envs=count)


@only_ours
@pytest.mark.parametrize(
    ("name", "method"),
    [("PPO", each) for each in (*LOOP, "_update_info_buffer", "dump_logs", "_setup_model", "_init_callback")]
    + [("DQN", each) for each in (*LOOP, *STEPS, "_create_aliases", "set_random_seed", "_convert_train_freq")]
    + [("SAC", "train"), ("MaskablePPO", "collect_rollouts"), ("RecurrentPPO", "train")],
)
def test_a_method_is_called_as_often_as_in_sb3(name, method):
    counts = []
    for base in (part(name), theirs(name)):
        options = {"engine": "eager"} if base is part(name) else {}
        small(name, noting(base, method, calls := []), **options).learn(24)
        counts.append(len(calls))
    assert counts[0] == counts[1] > 0


@only_ours
@pytest.mark.parametrize(
    ("name", "method"), [("PPO", "train"), ("PPO", "collect_rollouts"), ("TD3", "train"), ("DQN", "collect_rollouts")]
)
def test_an_override_that_only_wraps_changes_no_bit(name, method):
    options = {"learning_rate": lambda remaining: 0.01 * remaining, "engine": "eager"}
    plain, wrapped = (small(name, cls, **options).learn(32) for cls in (None, noting(part(name), method, [])))
    assert torch.equal(weights(plain), weights(wrapped))
    assert f"{method} runs in Python" in wrapped.explain()


def fill(model, steps):
    """The same experience in either library."""
    rng, space = np.random.default_rng(0), model.action_space
    for t in range(steps):
        before, after = rng.uniform(-1, 1, (2, 1, 2)).astype(np.float32)
        action = rng.integers(2, size=(1, 1)) if hasattr(space, "n") else rng.uniform(-1, 1, (1, 1)).astype(np.float32)
        model.replay_buffer.add(before, after, action, rng.normal(size=1), np.array([t % 3 == 2]), [{}])


@only_ours
@pytest.mark.parametrize("is_pasted", [True, False])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("DQN", {}),
        ("QRDQN", {}),
        ("TD3", {"target_policy_noise": 1e-9}),
        ("SAC", {}),
        ("SAC", {"ent_coef": 0.3}),
        ("TQC", {}),
    ],
)
def test_an_update_from_a_buffer_of_ones_own_is_sb3s(name, settings, is_pasted, monkeypatch):
    """With one stream of batches and no noise, the pasted `train` and ours both give SB3's weights."""
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda self, *_: self.loc)
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    if name in ("SAC", "TQC") and not is_pasted:
        settings = settings | {"ent_coef": 0.3}  # ours moves it after the critics, and SB3's before
    models = []
    for find, cls, more in (
        (theirs, theirs(name), {}),
        (part, pasted(name, "train") if is_pasted else None, {"engine": "eager"}),
    ):
        buffer = type("Own", (find("common.buffers.ReplayBuffer"),), {})
        models.append(model := small(name, cls, replay_buffer_class=buffer, gamma=0.9, **settings, **more))
        state = {
            key.replace("quantile_net", "q_net") if find is part else key: x
            for key, x in models[0].policy.state_dict().items()
        }
        model.policy.load_state_dict(state, strict=False)
        model._setup_learn(100)
        fill(model, 20)
    for model in models:
        np.random.seed(1)
        model.train(gradient_steps=4, batch_size=8)
    torch.testing.assert_close(weights(models[1]), weights(models[0]), atol=2e-5, rtol=0)
    assert models[1]._n_updates == 4


@only_ours
@pytest.mark.parametrize(
    "space",
    [gym.spaces.Discrete(2), gym.spaces.Box(-2, 2, (2,)), gym.spaces.MultiDiscrete([2, 3]), gym.spaces.MultiBinary(2)],
)
@pytest.mark.parametrize("name", ["PPO", "A2C"])
def test_a_pasted_on_policy_train_is_sb3s(name, space):
    """SB3 gets the rollout that ours collected, and estimates its own advantages."""
    oracle, states = (
        small(name, theirs(name), env=Unmasked(space), n_steps=9, batch_size=3)
        if name == "PPO"
        else small(name, theirs(name), env=Unmasked(space), n_steps=9),
        [],
    )

    class Compared(pasted(name, "train")):
        def train(self):
            view, buffer = self.rollout_buffer, oracle.rollout_buffer
            oracle.policy.load_state_dict(self.policy.state_dict())
            for t in range(9):
                observation, action = torch.tensor(view.observations[t]), torch.tensor(view.actions[t])
                with torch.no_grad():
                    value, log_prob, _ = oracle.policy.evaluate_actions(
                        observation, action.squeeze(1) if space.shape == () else action
                    )
                    final = torch.tensor(self.rollout.store.successors("observation", np.array([t])))
                    bonus = 0.99 * oracle.policy.predict_values(final).item() * (t % 3 == 2)
                buffer.add(
                    view.observations[t], view.actions[t], view.rewards[t] + bonus, [t % 3 == 0], value, log_prob
                )
            buffer.compute_returns_and_advantage(torch.zeros(1), np.ones(1))
            for model in (oracle, super()):
                np.random.seed(1)
                model.train()
            states.append(weights(self))

    oracle._setup_learn(9)
    sizes = {"n_steps": 9} | ({"batch_size": 3} if name == "PPO" else {})
    small(name, Compared, env=Unmasked(space), engine="eager", **sizes).learn(9)
    torch.testing.assert_close(states[0], weights(oracle), atol=2e-5, rtol=0)


QUICK = {
    "PPO": ({"n_steps": 64, "batch_size": 64, "n_epochs": 4, "learning_rate": 0.02, "gamma": 0.5}, 640),
    "MaskablePPO": ({"n_steps": 64, "batch_size": 64, "n_epochs": 4, "learning_rate": 0.02, "gamma": 0.5}, 640),
    "DQN": ({"learning_rate": 0.02, "gamma": 0.5, "target_update_interval": 20, "exploration_fraction": 0.5}, 300),
    "TD3": (
        {
            "learning_rate": 0.01,
            "gamma": 0.1,
            "batch_size": 32,
            "learning_starts": 100,
            "train_freq": 10,
            "gradient_steps": 20,
        },
        200,
    ),
}


@pytest.mark.parametrize(
    ("name", "methods"),
    [
        ("PPO", ["collect_rollouts"]),
        ("MaskablePPO", ["collect_rollouts", "train", "learn"]),
        ("DQN", ["collect_rollouts", "_sample_action", "_store_transition", "_on_step", "predict", "dump_logs"]),
        ("TD3", ["_sample_action"]),
    ],
)
def test_pasted_steps_of_the_loop_learn(name, methods):
    settings, steps = QUICK[name]
    model = small(name, pasted(name, *methods), env=vec_env(name), policy_kwargs={"net_arch": [16]}, **settings).learn(
        steps * (1 + (name == "TD3"))
    )
    assert best_actions(model) == pytest.approx([-1, 1] if name == "TD3" else [0, 1], abs=0.5)
    assert model.num_timesteps >= steps
    assert {each["l"] for each in model.ep_info_buffer} == {3}


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("PPO", "on_policy_algorithm.OnPolicyAlgorithm"),
        ("DQN", "off_policy_algorithm.OffPolicyAlgorithm"),
        ("SAC", "off_policy_algorithm.OffPolicyAlgorithm"),
    ],
)
def test_a_whole_algorithm_that_is_pasted_trains_and_loads(name, base):
    methods = [each for each, x in vars(theirs(name)).items() if isinstance(x, types.FunctionType)]
    cls = pasted(name, *methods, base=part(f"common.{base}"))
    cls.policy_aliases = {"MlpPolicy": part(f"{name.lower()}.MlpPolicy")}
    settings, steps = QUICK.get(name, ({}, 16))
    before = weights(model := small(name, cls, **settings))
    assert not torch.equal(weights(model.learn(steps)), before)
    assert name == "SAC" or best_actions(model).tolist() == [0, 1]
    loaded = reloaded(model, env=env_for(name))
    assert torch.equal(weights(loaded), weights(model))
    for key, state in model.get_parameters().items():
        torch.testing.assert_close(loaded.get_parameters()[key].get("state"), state.get("state"))
    assert name != "SAC" or loaded.log_ent_coef == model.log_ent_coef != 0
    assert loaded.learn(16, reset_num_timesteps=False).num_timesteps > model.num_timesteps


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_pasted_learn_drives_the_callbacks(name, tmp_path):
    events = []

    class Watching(BaseCallback):
        def _on_training_start(self):
            events.append("start")

        def _on_step(self):
            events.append(len(self.locals["infos"]))
            return self.num_timesteps < 12

        def _on_training_end(self):
            events.append("end")

    base = theirs(name).__mro__[1]
    cls = pasted(f"{base.__module__.partition('.')[2]}.{base.__name__}", "learn", base=part(name))
    assert small(name, cls).learn(100, Watching()).num_timesteps == 12
    assert events == ["start", *[1] * 12, "end"]


class Curious(part("PPO")):
    """Adds a reward for surprise, from a network of its own."""

    def __init__(self, policy, env, bonus=0.0, _init_setup_model=True, **kwargs):
        super().__init__(policy, env, _init_setup_model=False, **kwargs)
        self.bonus, self.scratch = bonus, "unset"
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self):
        super()._setup_model()
        self.surprise = nn.Linear(self.observation_space.shape[0], 1 + int(self.bonus))
        self.surprise_optimizer = torch.optim.Adam(self.surprise.parameters(), lr=0.1)

    def collect_rollouts(self, env, callback, rollout_buffer, n_rollout_steps):
        goes_on = super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)
        before = rollout_buffer.returns.copy()
        rollout_buffer.rewards += self.bonus
        with torch.no_grad():
            values = self.policy.predict_values(torch.as_tensor(self._last_obs))
        rollout_buffer.compute_returns_and_advantage(values, self._last_episode_starts)
        self.gain, self.scratch = float((rollout_buffer.returns - before).min()), "set"
        self.surprise_optimizer.zero_grad()
        self.surprise(torch.tensor(rollout_buffer.observations)).square().mean().backward()
        self.surprise_optimizer.step()
        return goes_on

    def _excluded_save_params(self):
        return [*super()._excluded_save_params(), "scratch"]

    def _get_torch_save_params(self):
        states, tensors = super()._get_torch_save_params()
        return [*states, "surprise", "surprise_optimizer"], tensors


@pytest.mark.filterwarnings("error")
def test_a_network_from_setup_model_is_trained_saved_and_loaded():
    model = small("PPO", Curious, bonus=2.0).learn(16)
    assert model.gain == pytest.approx(2.0, abs=1e-4)
    loaded = reloaded(model)
    assert (loaded.bonus, loaded.scratch) == (2.0, "unset")
    assert torch.equal(loaded.surprise.weight, model.surprise.weight)
    assert loaded.surprise_optimizer.state[loaded.surprise.weight]["step"] == 2


def test_settings_can_change_until_setup_model():
    model = small("SAC", _init_setup_model=False)
    model.policy_kwargs["net_arch"], model.buffer_size = [5], 32
    model._setup_model()
    assert (model.actor.mu.in_features, model.replay_buffer.buffer_size) == (5, 32)
    before = weights(model)
    model.policy_kwargs["n_critics"] = 2
    model.learn(12)._setup_model()
    assert torch.equal(weights(model), before)
    assert model.replay_buffer.size() == model.num_timesteps == 12


@pytest.mark.parametrize("name", ["A2C", "SAC"])
def test_a_pasted_setup_model_builds_what_the_algorithm_asks_for(name):
    base = theirs(name).__mro__[1]
    cls = pasted(f"{base.__module__.partition('.')[2]}.{base.__name__}", "_setup_model", base=part(name))
    if name == "SAC":
        cls = pasted(name, "_setup_model", base=cls)
    model = small(name, cls, env=Unmasked(gym.spaces.Box(-1, 1, (1,))), use_sde=True).learn(16)
    assert type(getattr(model, "actor", model.policy).optimizer).__name__ == ("RMSprop" if name == "A2C" else "Adam")
    assert getattr(model, "actor", model.policy).log_std.shape == (8, 1)
    assert torch.equal(weights(reloaded(model, env=model.get_env())), weights(model))


@pytest.mark.parametrize("name", ["PPO", "TD3", "DQN"])
def test_settings_are_taken_by_position(name):
    names = [*theirs(name).__init__.__code__.co_varnames[3:8]]
    values = [{"learning_rate": 0.5, "tau": 0.25, "gamma": 0.75}.get(each, 2 + i) for i, each in enumerate(names)]
    model = part(name)("MlpPolicy", env_for(name), *values)
    assert [getattr(model, each) for each in names] == values


def test_rates_of_ones_own_are_left_alone():
    class TwoRates(part("SAC")):
        def _update_learning_rate(self, optimizers):
            self.critic.optimizer.param_groups[0]["lr"] = 0.0

    model = small("SAC", TwoRates, learning_rate=lambda remaining: 0.1 * remaining)
    critic, actor = (copy.deepcopy(each.state_dict()) for each in (model.critic, model.actor))
    model.learn(16)
    torch.testing.assert_close(model.critic.state_dict(), critic)
    assert not torch.equal(model.actor.mu.weight, actor["mu.weight"])
    assert model.actor.optimizer.param_groups[0]["lr"] == 0.1


def test_progress_of_ones_own_moves_the_schedules():
    class Halfway(part("PPO")):
        def _update_current_progress_remaining(self, num_timesteps, total_timesteps):
            self._current_progress_remaining = 0.5

    model = small("PPO", Halfway, learning_rate=lambda remaining: remaining / 100).learn(16)
    assert model.policy.optimizer.param_groups[0]["lr"] == 0.005


def test_an_assigned_exploration_schedule_sets_epsilon():
    model = small("DQN")
    model.exploration_schedule = lambda remaining: 0.25
    assert model.learn(16).exploration_rate == 0.25


def test_a_pasted_predict_explores_once():
    model = small("DQN", pasted("DQN", "predict"))
    model.exploration_rate, observation = 0.5, np.zeros(2, np.float32)
    best = model.predict(observation, deterministic=True)[0]
    assert np.mean([model.predict(observation)[0] != best for _ in range(1000)]) == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize("when", ["_on_training_start", "_on_step"])
def test_a_callback_may_assign_a_method(when):
    calls = []

    def patch(self):
        if "train" not in vars(self.model):
            train = self.model.train
            self.model.train = lambda: (calls.append(self.model.num_timesteps), train())
        return True

    small("PPO").learn(24, type("Patching", (BaseCallback,), {"_on_step": lambda self: True, when: patch})())
    assert calls == [8, 16, 24]


def test_a_patch_of_the_class_reaches_an_agent_that_exists(monkeypatch):
    model, calls = small("DQN"), []
    monkeypatch.setattr(part("DQN"), "_on_step", lambda self: calls.append(self.num_timesteps))
    target = copy.deepcopy(model.q_net_target.state_dict())
    model.target_update_interval = 1
    model.learn(16)
    assert calls == [*range(1, 17)]
    torch.testing.assert_close(model.q_net_target.state_dict(), target)


def test_an_alias_can_be_added_in_place(monkeypatch):
    mine = type("Mine", (part("ppo.MlpPolicy"),), {})
    monkeypatch.setitem(part("PPO").policy_aliases, "MyPolicy", mine)
    assert type(small("PPO", policy="MyPolicy").policy) is mine


def test_train_finds_its_values_in_the_logger():
    seen = []

    class Reading(part("PPO")):
        def train(self):
            super().train()
            seen.append(self.logger.name_to_value["train/value_loss"])

    small("PPO", Reading).learn(16)
    assert len(set(seen)) == 2
    assert min(seen) > 0


def test_a_script_may_drive_the_loop_by_hand():
    model = small("PPO")
    before, (_, callback) = weights(model), model._setup_learn(16, None)
    callback.on_training_start({}, {})
    assert model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
    model.train()
    assert model.num_timesteps == 8
    assert not torch.equal(weights(model), before)
    assert model.learn(8).num_timesteps == 8


def test_stored_steps_are_raw_under_vec_normalize():
    env = part("common.vec_env.VecNormalize")(vec_env("TD3"))
    noise = part("common.noise.NormalActionNoise")(np.zeros(1), np.ones(1))
    buffer = (
        small("TD3", noting(part("TD3"), "_store_transition", []), env=env, action_noise=noise).learn(24).replay_buffer
    )
    np.testing.assert_allclose(buffer.observations[:12, 0, 1], [0, 1 / 3, 2 / 3] * 4, atol=1e-5)
    np.testing.assert_allclose(buffer.next_observations[:12, 1, 1], [1 / 3, 2 / 3, 1] * 4, atol=1e-3)
    np.testing.assert_allclose(buffer.actions[:12, 0] * 2, env.get_attr("taken")[0], atol=1e-6)
    assert buffer.timeouts[:12, 0].tolist() == [0, 0, 1] * 4


@only_ours
@pytest.mark.parametrize("method", ["train", "_update_info_buffer"])
def test_evaluations_and_checkpoints_go_with_a_subclass(method, tmp_path):
    model = small("PPO", noting(part("PPO"), method, []), engine="eager")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.learn(32, eval_env=env_for("PPO"), eval_freq=16, n_eval_episodes=1, out=tmp_path)
    assert len(model.evaluations) == 2
    assert len((tmp_path / "monitor.csv").read_text().splitlines()) == 2 + 10


@only_ours
@pytest.mark.parametrize(
    ("name", "settings", "cause"), [("PPO", {"normalize": True}, "normalize"), ("RecurrentPPO", {}, "memory")]
)
def test_what_sb3s_collection_would_skip_is_refused(name, settings, cause):
    with pytest.raises(ValueError, match=f"_update_info_buffer.*{cause}"):
        small(name, noting(part(name), "_update_info_buffer", []), **settings).learn(8)
