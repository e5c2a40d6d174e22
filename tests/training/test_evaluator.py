import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from paceline import A2C, DQN, PPO, SAC, Callback, Evaluator, NoisyPolicy, NormalActionNoise, Variant, evaluate
from paceline.common.env_util import make_vec_env
from paceline.common.vec_env import VecNormalize
from paceline.errors import EnvError, SettingError
from paceline.reporting.tables import read_rows
from tests.probes import UNIT, Bandit, Counter, Steady, name_of, small, usual_actions, usual_env, weights

TWO = spaces.Discrete(2)


def series(agent, key, variant="default"):
    return [row[key] for row in agent.evaluations if row["variant"] == variant]


class GlobalNoise(gym.ObservationWrapper):
    def observation(self, observation):
        return observation + np.random.normal(size=observation.shape).astype(np.float32) * torch.rand(()).item()


@pytest.mark.parametrize("cls", [PPO, DQN, SAC], ids=name_of)
def test_evaluation_never_changes_the_course_of_training(cls):
    env = lambda: GlobalNoise(gym.make(usual_env(cls), max_episode_steps=20))  # noqa: E731
    plain = small(cls, env, normalize=True).learn(128)
    watched = small(cls, env, normalize=True).learn(128, Evaluator(env, 50, 2, deterministic=False))
    assert series(watched, "step") == [50, 100]
    assert torch.equal(weights(watched), weights(plain))


def test_an_evaluation_reports_the_envs_own_reward():
    env = lambda: Steady(TWO, rewards=(5.0,), length=10)  # noqa: E731
    agent = small(PPO, env, normalize={"norm_obs": False, "clip_reward": 0.1}).learn(64, eval_env=env, eval_freq=64)
    assert (series(agent, "mean_return"), series(agent, "mean_length"), series(agent, "episodes")) == ([50], [10], [10])


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("cls", [PPO, DQN], ids=name_of)
@pytest.mark.thinned(4)
def test_intervals_count_steps_over_all_envs_also_after_loading(cls, n_envs, tmp_path):
    env, options = lambda: Steady(TWO), {"eval_env": lambda: Steady(TWO), "eval_freq": 1000, "n_eval_episodes": 1}
    settings = {"n_steps": 768 // n_envs} if cls is PPO else {"learning_starts": 10**5}
    small(cls, env, n_envs=n_envs, **settings).learn(4500, **options).save(tmp_path / "model")
    agent = cls.load(tmp_path / "model", [env] * n_envs)
    agent.learn(10_000 - agent.num_timesteps, reset_num_timesteps=False, **options)
    assert [step // 1000 for step in series(agent, "step")] == list(range(1, 11))
    assert all(step % 1000 < n_envs for step in series(agent, "step"))
    assert series(agent, "seconds") == sorted(series(agent, "seconds"))


def test_the_best_model_and_an_early_checkpoint_act_as_they_did_then(tmp_path):
    observations, then = np.random.default_rng(0).normal(size=(9, 1)), {}

    class Notes(Callback):
        def on_evaluation(self, agent, results):
            then[agent.num_timesteps] = agent.predict(observations, deterministic=True)[0]

    evaluator = lambda: Evaluator(Steady(UNIT, rewards=(0.2, 0.1, 0.9)), 40, 1)  # noqa: E731
    env = Steady(UNIT, rewards=(0, 1, 0.3), length=30)
    small(SAC, env, normalize=True).learn(120, [evaluator(), Notes()], out=tmp_path, checkpoint_freq=40)
    in_memory = (
        small(SAC, Steady(UNIT, rewards=(0, 1, 0.3), length=30), normalize=True).learn(120, evaluator()).best_model
    )
    for file, step in [
        (tmp_path / "best_model", 80),
        (in_memory, 80),
        (tmp_path / "checkpoints/step-000000000040", 40),
    ]:
        assert np.array_equal(SAC.load(file).predict(observations, deterministic=True)[0], then[step])
    assert not np.array_equal(then[80], then[120])


@pytest.mark.parametrize(
    ("options", "stops_at", "reason"),
    [
        ({"stop_at_return": 0.5}, 30, "reached 0.5"),
        ({"patience": 2}, 60, "no gain"),
        ({"patience": 2, "min_gain": 0.2}, 50, "no gain"),
    ],
)
def test_it_stops_at_a_threshold_or_a_plateau(options, stops_at, reason):
    scores = Steady(TWO, rewards=(0.1, 0.0, 0.5, 0.6, 0.3, 0.6, 0.9), length=1)
    scores.reset = lambda seed=None, reset=scores.reset: reset() if seed is not None else (np.zeros(1, np.float32), {})
    agent = small(A2C, Steady(TWO)).learn(1000, Evaluator(scores, 10, 1, **options))
    assert (agent.num_timesteps, reason in agent.stop_reason) == (stops_at, True)


def test_variants_of_the_policy_and_of_the_env_have_their_own_series(tmp_path):
    bandit = lambda bonus=0: Bandit(UNIT, lambda action: action[0] + bonus)  # noqa: E731
    variants = {
        "bonus": Variant(env=bandit(100)),
        "stochastic": Variant(deterministic=False),
        "=pushed": Variant(policy=lambda policy: NoisyPolicy(policy, NormalActionNoise(9, 0)), deterministic=False),
    }
    agent = small(PPO, bandit, learning_rate=0).learn(128, Evaluator(bandit, 64, 5, variants=variants), out=tmp_path)
    assert series(agent, "mean_return", "bonus") == pytest.approx([100 + x for x in series(agent, "mean_return")])
    assert series(agent, "mean_return", "=pushed") == [1, 1]
    assert min(series(agent, "std_return", "stochastic")) > 0 == max(series(agent, "std_return"))
    assert [row["variant"] for row in read_rows(tmp_path / "evaluations.csv")] == ["default", *variants] * 2
    assert {"eval/mean_reward", "eval/bonus/mean_reward"} <= read_rows(tmp_path / "progress.csv")[0].keys()


def test_the_training_env_is_refused():
    with pytest.raises(SettingError, match="envs of its own"):
        small(PPO, env := Counter()).learn(10, eval_env=gym.Wrapper(env))
    with pytest.raises(SettingError, match="need eval_env"):
        small(PPO, env).learn(10, eval_freq=5)


def test_state_success_and_rendering():
    class Counts:
        def predict(self, observation, state, episode_start, deterministic):
            state = np.where(episode_start, 0, 0 if state is None else state + 1)
            assert (state == observation[:, 1]).all()
            return np.zeros(len(observation), int), state

    class Shown(Counter):
        frames = 0

        def step(self, action):
            *result, info = super().step(action)
            return *result, info | {"is_success": self.episode == 0}

        def render(self):
            self.frames += 1

    result = evaluate(Counts(), [first := Shown((3,), usual_actions(PPO)), Shown((2,))], 4, render=True)
    assert (result.success_rate, result.mean_length, first.frames) == (0.5, 2.5, 6)


def test_an_evaluator_that_is_used_again_leaves_the_first_runs_best_model_alone(tmp_path):
    evaluator = Evaluator(Counter, 5, 1)
    for seed in (0, 1):
        small(A2C, Counter(), seed=seed, engine="eager").learn(5, evaluator, out=tmp_path / str(seed))
    assert [A2C.load(tmp_path / name / "best_model").seed for name in "01"] == [0, 1]


def test_mistakes_are_refused_before_training_and_leave_no_env_open():
    closed = []

    class Other(Steady):
        def close(self):
            closed.append(self)

    agent = small(A2C, Counter(), engine="eager")
    with pytest.raises(SettingError, match="one Evaluator"):
        agent.learn(5, Evaluator(Counter), eval_env=Counter)
    with pytest.raises(ValueError, match="evaluation env's observation"):
        agent.learn(5, eval_env=[lambda: Other(TWO)])
    with pytest.raises(SettingError, match="stop_at_return must be"):
        Evaluator(Counter, stop_at_return="high")
    assert (agent.num_timesteps, len(closed)) == (0, 1)


def test_under_vec_normalize_evaluation_gets_the_statistics_of_training():
    training, watching = VecNormalize(make_vec_env(Counter)), VecNormalize(make_vec_env(Counter), training=False)
    agent = small(A2C, training, engine="eager").learn(10, eval_env=watching, eval_freq=10, n_eval_episodes=1)
    assert watching.obs_rms.mean.tolist() == training.obs_rms.mean.tolist() != [0, 0]
    with pytest.raises(EnvError, match="Wrap it too"):
        agent.learn(10, eval_env=Counter)
    for actor in (agent, agent.policy):
        with pytest.warns(UserWarning, match="trained under VecNormalize"):
            evaluate(actor, Counter, 1)


def test_evaluating_on_the_training_env_corrupts_no_transition():
    agent = small(DQN, env := Counter((5,)), engine="eager").learn(2)
    evaluate(agent, env, 1)
    agent.learn(2, reset_num_timesteps=False)
    assert all((step.next_observation - step.observation).tolist() == [0, 1] for step in agent.replay_buffer)
