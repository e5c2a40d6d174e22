import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

from paceline import DQN, SAC, HerReplayBuffer, Sampler
from paceline.errors import EnvError, SpaceError
from paceline.experience.energy import trajectory_energy
from tests.probes import MODES, OFF_POLICY, name_of, small, usual_actions, vector

GOAL = spaces.Box(-np.inf, np.inf, (1,))


class Walk(gym.Env):
    """Episode k walks from 100 k, `speed` a step, and is asked for -1. The reward isn't symmetric in the goals."""

    observation_space = spaces.Dict(achieved_goal=GOAL, desired_goal=GOAL)

    def __init__(self, action_space=None, length=5, first=0, speeds=(1,)):
        self.action_space, self.length, self.speeds = action_space or spaces.Discrete(2), length, speeds
        self.episode = first - 1

    def observe(self):
        place = 100 * self.episode + self.time * self.speeds[self.episode % len(self.speeds)]
        return {"achieved_goal": np.array([place], np.float32), "desired_goal": np.array([-1], np.float32)}

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        observation = self.observe()
        return observation, self.compute_reward(*observation.values(), {}), False, self.time == self.length, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal - desired_goal)[..., 0]


class OneGoalAtATime(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.sum(achieved_goal - desired_goal))

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.array_equal(achieved_goal, desired_goal)


def gathered(env, steps, capacity=1000, **options):
    sampler = Sampler(env, lambda x: np.zeros(len(x["desired_goal"]), int))
    envs = sampler.envs
    sampler.buffer = replay = HerReplayBuffer(
        capacity, Walk.observation_space, envs.action_space, envs.num_envs, seed=0, **options
    )
    replay._connect(envs)
    sampler.collect(steps)
    return replay


def places(batch):
    assert (batch.observation["desired_goal"] == batch.next_observation["desired_goal"]).all()
    parts = (
        batch.observation["achieved_goal"],
        batch.next_observation["achieved_goal"],
        batch.observation["desired_goal"],
    )
    return (part[:, 0] for part in parts)


@pytest.mark.parametrize(
    ("strategy", "goals"), [("future", [2, 3, 4, 5]), ("final", [5]), ("episode", [1, 2, 3, 4, 5])]
)
def test_each_strategy_draws_its_goals_evenly(strategy, goals):
    start, _, goal = places(gathered(Walk(), 50, capacity=23, goal_selection_strategy=strategy).sample(20_000))
    relabelled = goal != -1
    assert relabelled.mean() == pytest.approx(0.8, abs=1e-4)
    assert (goal // 100 == start // 100)[relabelled].all()
    found, counts = np.unique(goal[relabelled & (start % 100 == 1)] % 100, return_counts=True)
    assert found.tolist() == goals
    assert len(goals) == 1 or stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize("env", [Walk, OneGoalAtATime], ids=name_of)
@pytest.mark.parametrize("mode", MODES)
def test_n_steps_are_paid_and_ended_under_the_new_goal(env, mode):
    envs = vector([env, lambda: env(length=3, first=50)], mode)
    batch = gathered(envs, 42, n_steps=3, gamma=0.5, alpha=0.5).sample(500)
    for start, end, goal, reward, discount in zip(*places(batch), batch.reward, batch.discount, strict=True):
        steps = np.arange(start + 1, end + 1)
        assert start // 100 == end // 100
        assert 1 <= len(steps) <= 3
        assert reward == ((steps - goal) * 0.5 ** np.arange(len(steps))).sum()
        arrived = env is OneGoalAtATime and goal in steps
        assert discount == (0 if arrived else 0.5 ** len(steps))
        assert not arrived or end == goal


@pytest.mark.parametrize("cls", OFF_POLICY, ids=name_of)
@pytest.mark.thinned(4)
def test_episodes_stay_apart_across_saving_in_mid_episode(cls, tmp_path):
    agent = small(cls, Walk(usual_actions(cls)), "MultiInputPolicy", replay_buffer_class=HerReplayBuffer).learn(32)
    agent.save(tmp_path / "model")
    agent.save_replay_buffer(tmp_path / "replay")
    resumed = cls.load(tmp_path / "model", env=Walk(usual_actions(cls), first=20))
    resumed.load_replay_buffer(tmp_path / "replay")
    resumed.learn(12, reset_num_timesteps=False)

    batch = resumed.replay_buffer.sample(3000)
    start, end, goal = places(batch)
    assert resumed.n_updates > agent.n_updates > 0
    assert len(set(start.tolist())) == 44
    assert ((goal == -1) | (goal // 100 == start // 100)).all()
    assert set(goal[start == 601].tolist()) == {-1, 602}
    assert (batch.reward == end - goal).all()


def test_trajectory_energy_by_hand():
    # Lifted by 0.01 in one step of 0.04 s, then held: ½ 0.25² + 9.81 * 0.01. Coming to rest adds nothing.
    lift = np.array([[0, 0, 0], [0, 0, 0.01], [0, 0, 0.01]])
    assert trajectory_energy(lift, 0.5) == pytest.approx(0.03125 + 0.0981)
    assert trajectory_energy(lift, 0.1) == 0.1
    turn = np.array([[0, 0, 0, 1, 0, 0, 0], [0, 0, 0, np.cos(0.01), 0, 0, np.sin(0.01)]])
    assert trajectory_energy(turn, 0.5) == pytest.approx(0.5 * (0.02 / 0.04) ** 2)


def test_episodes_are_drawn_in_proportion_to_their_energy_also_after_loading(tmp_path):
    env = Walk(speeds=(0.01, 0.02, 0))
    replay = gathered(env, 17, energy_based=True)
    replay.save(tmp_path / "replay")
    for each in (replay, HerReplayBuffer.load(tmp_path / "replay", compute_reward=env.compute_reward)):
        batch = each.sample(5000)
        counts = np.bincount((next(places(batch)) // 100).astype(int), minlength=4)
        assert counts[2:].sum() <= 2
        assert stats.binomtest(counts[1], 5000, 0.8).pvalue > 0.01
        assert (batch.weight == 1).all()


def test_mistakes_are_named():
    class NeedsInfo(Walk):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return info["force"] if self.time > 5 or achieved_goal.ndim > 1 or self.asked else 0.0

        asked = False

    class NoReward(gym.Env):
        observation_space, action_space = Walk.observation_space, spaces.Discrete(2)

    replay = gathered(env := NeedsInfo(), 5)
    env.asked = True
    with pytest.raises(EnvError, match=r"wants info\['force'\]"):
        replay.sample(10)
    with pytest.raises(EnvError, match="compute_reward"):
        small(DQN, NoReward(), replay_buffer_class=HerReplayBuffer)
    with pytest.raises(SpaceError, match="achieved_goal"):
        small(SAC, "Pendulum-v1", replay_buffer_class=HerReplayBuffer)
    with pytest.raises(TypeError, match="mean 'n_sampled_goal'"):
        small(DQN, Walk(), replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs={"n_sampled_goals": 2})
