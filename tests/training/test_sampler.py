import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from paceline import DQN, PPO, SAC, Replay, Sampler, StepProcessor, evaluate
from paceline.errors import EnvError, SpaceError
from paceline.policies import RandomPolicy
from tests.probes import ALGORITHMS, MODES, UNIT, Counter, Steady, name_of, small, usual_actions, vector, weights

LENGTHS = [(1,), (2, 5), (4, 1, 3)]
BATCHES = {"serial": lambda factories: factories} | {mode: lambda f, mode=mode: vector(f, mode) for mode in MODES}


def zeros(observation):
    return np.zeros(len(observation), np.int64)


def counters(**options):
    return [lambda lengths=lengths: Counter(lengths, **options) for lengths in LENGTHS]


def assert_episodes_are_whole(rows):
    """`rows` holds one (env, observation, reward, next observation, terminated, truncated) for each transition."""
    for env, lengths in enumerate(LENGTHS):
        episode, step = 0, 0
        own = [row[1:] for row in rows if row[0] == env]
        assert len(own) >= 10
        for observation, reward, successor, terminated, truncated in own:
            over = step + 1 == lengths[episode % len(lengths)]
            assert (observation.tolist(), reward, successor.tolist()) == (
                [episode, step],
                step + 1,
                [episode, step + 1],
            )
            assert (terminated, truncated) == (over and episode % 2 == 0, over and episode % 2 == 1)
            episode, step = (episode + 1, 0) if over else (episode, step + 1)


def rows_of(t):
    return list(zip(t.env_index, t.observation, t.reward, t.next_observation, t.terminated, t.truncated, strict=True))


@pytest.mark.parametrize("reuses_arrays", [False, True])
@pytest.mark.parametrize("batch", BATCHES)
def test_no_transition_spans_two_episodes(batch, reuses_arrays):
    kept = []
    sampler = Sampler(BATCHES[batch](counters(reuses_arrays=reuses_arrays)), zeros, kept)
    sampler.collect(30)
    rows = [row for transition in kept for row in rows_of(transition)]
    assert_episodes_are_whole(rows)
    assert sampler._clock.steps == len(rows)
    assert [info["time"] for transition in kept for info in transition.infos] == [row[2] for row in rows]
    for env, lengths in enumerate(LENGTHS):
        own = [episode for episode in sampler.episodes if episode.env_index == env]
        expected = [lengths[i % len(lengths)] for i in range(len(own))]
        assert [(e.length, e.total_reward) for e in own] == [(n, n * (n + 1) / 2) for n in expected]


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("cls", [PPO, DQN], ids=name_of)
def test_an_agents_store_holds_whole_episodes(cls, batch):
    agent = small(cls, BATCHES[batch](counters())).learn(90)
    store = agent.rollout.store if cls is PPO else agent.replay_buffer.store
    assert_episodes_are_whole(rows_of(store.read(store.filled_slots())))
    assert len(store) == agent.num_timesteps


@pytest.mark.parametrize("mode", MODES)
def test_episodes_stay_whole_in_worker_processes(mode):
    kept, envs = [], AsyncVectorEnv(counters(), autoreset_mode=mode, context="fork")
    Sampler(envs, zeros, kept).collect(30)
    envs.close()
    assert_episodes_are_whole([row for transition in kept for row in rows_of(transition)])


def test_final_observations_that_a_worker_overwrote_give_a_warning():
    envs = AsyncVectorEnv(counters(reuses_arrays=True), autoreset_mode=AutoresetMode.SAME_STEP, context="fork")
    with pytest.warns(UserWarning, match="reuses its arrays"):
        Sampler(envs, zeros).collect(10)
    envs.close()


def test_a_bare_sync_vector_env_trains_alike_in_every_mode():
    runs = [weights(small(PPO, SyncVectorEnv(counters(), autoreset_mode=mode)).learn(64)) for mode in MODES]
    assert all(torch.equal(run, runs[0]) for run in runs)


def test_a_later_vector_env_does_not_change_the_mode_of_an_earlier_one():
    first, _ = vector(counters(), AutoresetMode.SAME_STEP), vector(counters(), AutoresetMode.NEXT_STEP)
    sampler = Sampler(first, zeros)
    sampler.collect(10)
    assert sampler._clock.steps == 30


def test_a_native_vector_env_gives_only_true_transitions():
    kept = []
    sampler = Sampler(gym.make_vec("CartPole-v1", 4), zeros, kept, seed=0)
    sampler.collect(100)
    assert all(episode.total_reward == episode.length for episode in sampler.episodes)
    for step in kept:  # the cart moves by its velocity times 0.02 s
        np.testing.assert_allclose(step.next_observation[:, 0], step.observation[:, :2] @ [1, 0.02], atol=1e-6)


class ChangesItsAction(gym.Wrapper):
    def step(self, action):
        if isinstance(action, np.ndarray):
            action[...] = 99
        return super().step(action)


@pytest.mark.parametrize("cls", ALGORITHMS, ids=name_of)
@pytest.mark.thinned(6)
def test_an_env_may_reuse_its_arrays(cls):
    careful, careless = (Counter((3, 5), usual_actions(cls), reuses_arrays=reuses) for reuses in (False, True))
    assert torch.equal(
        weights(small(cls, careful).learn(64)), weights(small(cls, ChangesItsAction(careless)).learn(64))
    )


class Poisoned(gym.Env):
    observation_space = spaces.Dict({"position": UNIT, "speed": spaces.Box(-1, 1, (3,), np.float64)})
    action_space = UNIT

    def __init__(self, at=None, where="speed", value=np.nan):
        self.at, self.where, self.value = at, where, value

    def observe(self):
        bad = self.time == self.at and self.where == "speed"
        return {"position": np.zeros(1, np.float32), "speed": np.array([0, 0, self.value if bad else 0.0])}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), self.value if self.time == self.at and self.where == "reward" else 0, False, False, {}


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("cls", [PPO, SAC], ids=name_of)
def test_nan_is_an_error_at_once_that_names_env_step_and_key(cls, batch):
    agent = small(cls, BATCHES[batch]([Poisoned, lambda: Poisoned(at=17)]), normalize=True)
    with pytest.raises(EnvError, match=r"\(env 1\) gave nan in observation\.speed\[2\] at step 17 .* after 32 steps"):
        agent.learn(1000)
    assert weights(agent).isfinite().all()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Poisoned(at=0), r"nan in observation\.speed\[2\] on reset"),
        (Poisoned(at=3, value=-np.inf), r"-inf in observation\.speed"),
        (Poisoned(at=3, where="reward"), "nan in reward at step 3"),
        (Poisoned(at=3, where="reward", value=1e300), "inf in reward at step 3"),
    ],
)
def test_other_numbers_that_are_not_finite(env, message):
    with pytest.raises(EnvError, match=message):
        small(PPO, env).learn(100)


class RewardToDate(StepProcessor):
    def __init__(self):
        self.totals = {}

    def reset(self, env_index):
        self.totals[env_index] = 0

    def process(self, step):
        for row, env in enumerate(step.env_index):
            self.totals[env] += step.reward[row]
            step.reward[row] = self.totals[env]
        return step


@pytest.mark.parametrize("batch", BATCHES)
def test_a_user_drives_it_with_their_own_policy_processor_and_buffer(batch):
    replay = Replay(300, Counter.observation_space, spaces.Discrete(2), n_envs=3)
    sampler = Sampler(BATCHES[batch](counters()), zeros, replay, RewardToDate())
    raw = [sampler.step() for _ in range(20)]
    assert all((step.reward == step.next_observation[:, 1]).all() for step in raw)
    stored = replay.store.read(replay.store.filled_slots())
    time = stored.next_observation[:, 1]
    assert len(stored) == sum(map(len, raw))
    assert (stored.reward == time * (time + 1) / 2).all()


def test_an_agent_learns_from_processed_steps_and_reports_the_envs_own_reward():
    agent = small(PPO, Counter((4,)))
    agent.sampler.processor = RewardToDate()
    agent.learn(64)
    assert agent.rollout.store.columns["reward"][:5].tolist() == [1, 3, 6, 10, 1]
    assert agent._parts.clock.means() == {"ep_len_mean": 4, "ep_rew_mean": 10}


def test_collects_episodes():
    sampler = Sampler(Counter((3, 4)), zeros)
    assert sampler.collect(episodes=3) == 10
    assert sampler.collect(steps=2, episodes=1) == 2


def test_records_the_numbers_in_info_at_an_interval():
    sampler = Sampler([Counter((100,)), Counter((100,))], zeros, info_interval=5)
    sampler.collect(8)
    assert list(sampler.info_records) == [(step, env, {"time": step / 2}) for step in (6, 10, 16) for env in (0, 1)]


def test_the_rate_counts_sampling_time_alone(monkeypatch):
    now = [0]

    def spend(seconds):
        now[0] += int(seconds * 1e9)

    monkeypatch.setattr(time, "perf_counter_ns", lambda: now[0])
    sampler = Sampler([Counter(), Counter()], lambda observation: spend(0.5) or zeros(observation))
    sampler.collect(4, on_step=lambda _: spend(100))
    spend(100)
    sampler.step()
    assert sampler.steps_per_second == 4
    sampler.reset_rate()
    assert sampler.steps_per_second == 0


def test_neighbouring_seeds_share_no_env_stream():
    def first_observations(seed):
        return {tuple(row) for row in small(PPO, "CartPole-v1", n_envs=4, seed=seed).sampler.step().observation}

    assert len(first_observations(0) | first_observations(1)) == 8
    assert first_observations(0) == first_observations(0)


def test_a_policy_must_fit_the_envs():
    with pytest.raises(SpaceError, match=r"shape \(\), not a row for each env"):
        Sampler(Counter(), lambda observation: 0).step()
    with pytest.raises(SpaceError, match="observation space"):
        Sampler(Counter(), RandomPolicy(UNIT, spaces.Discrete(2)))


@pytest.mark.parametrize("batch", BATCHES)
def test_evaluation_does_not_favour_short_episodes(batch):
    envs = BATCHES[batch]([lambda n=n: Steady(spaces.Discrete(2), length=n) for n in (1, 100)])
    result = evaluate(zeros, envs, episodes=10)
    assert (result.mean_return, result.std_return, len(result.episodes), result.capped) == (50.5, 49.5, 10, 0)


@pytest.mark.parametrize("batch", BATCHES)
def test_a_step_cap_ends_an_endless_evaluation_and_says_so(batch):
    envs = BATCHES[batch]([lambda n=n: Steady(spaces.Discrete(2), length=n) for n in (7, -1)])
    result = evaluate(zeros, envs, episodes=6, max_episode_steps=10)
    assert sorted(result.returns) == [7, 7, 7, 10, 10, 10]
    assert "3 were ended by the step cap" in str(result)
