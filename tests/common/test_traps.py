"""Each trap in SB3's interface, and what it doesn't offer at all."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import paceline
from paceline import PPO, SAC, BaseFeaturesExtractor, MaskablePPO, archive
from paceline.common.callbacks import BaseCallback, CallbackList, EvalCallback, EveryNTimesteps
from paceline.common.env_util import make_vec_env
from paceline.common.envs import InvalidActionEnvDiscrete
from paceline.common.evaluation import evaluate_policy
from paceline.common.logger import configure
from paceline.common.vec_env import DummyVecEnv, VecNormalize
from paceline.errors import EnvError, MissingFileError, SettingError, UnknownSettingError
from paceline.reporting.tables import read_numbers
from tests.probes import Counter, Sampled, Steady, small, weights


def quick(cls=PPO, env="CartPole-v1", **settings):
    settings = ({"n_steps": 8, "n_epochs": 1} if issubclass(cls, PPO) else {}) | settings
    return small(cls, env, engine="eager", **settings)


def test_set_attr_changes_the_env_that_has_the_attribute():
    env = make_vec_env("CartPole-v1", 2)
    env.set_attr("gravity", 0.0, indices=1)
    env.set_attr("_max_episode_steps", 1)
    assert [each.unwrapped.gravity for each in env.envs] == env.get_attr("gravity") == [9.8, 0]
    env.reset()
    assert env.step([0, 0])[2].all()


def test_assigned_settings_hold_from_the_next_update():
    agent = quick(env=Steady(spaces.Discrete(2), length=100), gae_lambda=1)
    before = weights(agent)
    agent.learning_rate, agent.gamma, agent.clip_range = 0.0, 0.0, 0.125
    agent.learn(8)
    assert torch.equal(weights(agent), before)
    assert np.allclose(agent.rollout_buffer.returns, 1)
    assert agent.logger.name_to_value["train/clip_range"] == agent.clip_range(1.0) == 0.125
    agent.lr_schedule = lambda _: 0.5
    assert agent.learn(8).policy.optimizer.param_groups[0]["lr"] == 0.5


def test_the_plain_evaluation_applies_a_masked_agents_masks():
    envs = [InvalidActionEnvDiscrete(9, 4, n_invalid_actions=8) for _ in range(2)]
    evaluation = EvalCallback(envs[1], eval_freq=8, n_eval_episodes=3, verbose=0)
    agent = quick(MaskablePPO, envs[0]).learn(8, evaluation)
    assert evaluation.evaluations_results == [[4, 4, 4]]
    assert evaluate_policy(agent, VecNormalize(DummyVecEnv([lambda: envs[1]]), norm_obs=False), 2) == (4, 0)


def test_sac_without_its_replay_warms_up_again_and_says_so(tmp_path):
    quick(SAC, "Pendulum-v1", learning_starts=10).learn(11).save(tmp_path / "sac")
    agent = SAC.load(tmp_path / "sac", make_vec_env("Pendulum-v1"))
    with pytest.warns(UserWarning, match="replay is nearly empty"):
        agent.learn(9, reset_num_timesteps=False)
    assert agent.n_updates == 1


def test_a_typo_in_load_is_an_error_and_load_on_an_instance_warns(tmp_path):
    (agent := quick()).save(tmp_path / "ppo")
    with pytest.raises(UnknownSettingError, match="learning_rate"):
        PPO.load(tmp_path / "ppo", learning_rat=1e-3)
    with pytest.warns(UserWarning, match="leaves this one as it is"):
        agent.load(tmp_path / "ppo", custom_objects={"lr_schedule": lambda _: 0.0, "clip_range": 0.0})


@pytest.mark.parametrize("wrap", [lambda callback: callback, lambda callback: CallbackList([callback])])
def test_a_step_that_returns_none_does_not_end_training(wrap):
    class Forgetful(BaseCallback):
        def _on_step(self):
            pass

    with pytest.warns(UserWarning, match="Forgetful returned None") as caught:
        assert quick().learn(8, wrap(Forgetful())).num_timesteps == 8
    assert len(caught) == 1


def test_parameters_are_a_snapshot_and_a_misfit_changes_nothing():
    agent = quick()
    before, snapshot = weights(agent), agent.get_parameters()
    after = weights(agent.learn(8))
    misfit = copy.deepcopy(snapshot)
    misfit["policy"]["value_net.bias"] = torch.zeros(9)
    for wrong in (misfit, {"policy": snapshot["policy"]}, snapshot | {"polcy": {}}):
        with pytest.raises(SettingError):
            agent.set_parameters(wrong)
    assert torch.equal(weights(agent), after)
    agent.set_parameters(snapshot)
    assert torch.equal(weights(agent), before)
    assert not torch.equal(before, after)


def test_configure_continues_a_log_and_the_last_update_is_in_it(tmp_path):
    for _ in range(2):
        (agent := quick()).set_logger(configure(tmp_path, ["csv"]))
        agent.learn(16)
    assert read_numbers(tmp_path / "progress.csv")["train/n_updates"] == [1, 2, 1, 2]


def test_the_callers_arguments_are_left_alone():
    given = {"policy_kwargs": {"net_arch": [4]}, "replay_buffer_kwargs": {"handle_timeout_termination": True}}
    before = copy.deepcopy(given)
    SAC("MlpPolicy", "Pendulum-v1", buffer_size=10, use_sde=True, **given)
    paceline.A2C("MlpPolicy", "CartPole-v1", policy_kwargs=given["policy_kwargs"])
    assert given == before


def test_discrete_parts_have_one_shape_in_acting_and_in_training():
    shapes = set()

    class Spy(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 3)

        def forward(self, observation):
            shapes.add(observation["cell"].shape[1:])
            return observation["cell"]

    env = Sampled(spaces.Dict(cell=spaces.Discrete(3)), spaces.Discrete(2))
    quick(env=env, policy="MultiInputPolicy", policy_kwargs={"features_extractor_class": Spy}).learn(8)
    assert shapes == {(3,)}


def test_another_number_of_envs_and_a_logger_before_learn():
    agent = quick()
    agent.logger.record("early", 1)
    agent.set_env(make_vec_env("CartPole-v1", 3))
    assert (agent.learn(1).num_timesteps, agent.get_env().num_envs) == (24, 3)


def test_neighbouring_seeds_share_no_env_stream():
    firsts = [make_vec_env("CartPole-v1", 4, seed).reset() for seed in (0, 1, 0)]
    for seed in (0, 1):
        agent = quick(env=VecNormalize(make_vec_env("CartPole-v1", 4), norm_obs=False), seed=seed, n_steps=2)
        firsts.append(agent.learn(1).rollout_buffer.observations[0])
    assert np.array_equal(firsts[0], firsts[2])
    assert len(np.unique(np.concatenate(firsts), axis=0)) == 16
    assert np.array_equal(make_vec_env("CartPole-v1", seed=5).reset()[0], gym.make("CartPole-v1").reset(seed=5)[0])


def test_an_interrupted_save_keeps_the_old_file_and_a_missing_one_has_its_true_name(tmp_path, monkeypatch):
    agent = quick(env=VecNormalize(make_vec_env("CartPole-v1")))
    saves = {tmp_path / "ppo.zip": agent.save, tmp_path / "statistics.pkl": agent.get_vec_normalize_env().save}
    for path, save in saves.items():
        save(path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(archive, "_shards", interrupt)
    for path, save in saves.items():
        with pytest.raises(KeyboardInterrupt):
            save(path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    with pytest.raises(MissingFileError, match=r"gone\.zip\.$"):
        PPO.load(tmp_path / "gone.zip")


def test_events_do_not_drift_with_the_number_of_envs():
    steps = []

    class Note(BaseCallback):
        def _on_step(self):
            steps.append(self.num_timesteps)
            return True

    quick(env=make_vec_env(Counter, 3), n_steps=14).learn(42, EveryNTimesteps(10, Note()))
    assert steps == [12, 21, 30, 42]


@pytest.mark.parametrize(
    ("mistake", "cure"),
    [
        (lambda: paceline.ARS("MlpPolicy", "Pendulum-v1"), "use PPO"),
        (lambda: paceline.common.save_util.load_from_pkl("old"), "load_replay_buffer"),
        (lambda: quick(SAC, "Pendulum-v1", replay_buffer_kwargs={"copy_info_dict": True}), "in the goal"),
        (
            lambda: setattr(quick(paceline.DQN), "exploration_schedule", None),
            "exploration_fraction",
        ),
        (lambda: quick().save("unused", include=["replay_buffer"]), "save_replay_buffer"),
        (lambda: quick().set_env("CartPole-v1", force_reset=False), "Leave out"),
        (lambda: quick(env=VecNormalize(make_vec_env(Counter)), normalize=True), "twice"),
        (lambda: quick(env=VecNormalize(make_vec_env(Counter))).learn(8, EvalCallback(Counter())), "Wrap it too"),
        (lambda: VecNormalize(Counter()), "make_vec_env"),
        (lambda: DummyVecEnv([Counter()]), "lambda: env"),
        (lambda: make_vec_env(Counter, wrapper_kwargs={"x": 1}), "wrapper_class"),
        (lambda: configure(None, ["tensorbord"]), "tensorboard"),
    ],
)
def test_what_is_not_supported_names_the_replacement(mistake, cure):
    with pytest.raises((SettingError, EnvError, AttributeError), match=cure):
        mistake()
