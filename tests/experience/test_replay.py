"""The ring against a plain list, and its draws against their distributions."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from paceline import DQN, EpisodicReplay, Replay, Sampler, Transition
from paceline.errors import SettingError, SpaceError, TooLargeError
from tests.probes import Counter, small

NUMBER, ACTIONS = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)
FATES = st.sampled_from(["goes on"] * 4 + ["terminates", "is cut", "jumps", "sits out"])


def filled(count, capacity=None, cls=Replay, **options):
    replay = cls(capacity or count, NUMBER, ACTIONS, seed=0, **options)
    for i in range(count):
        replay.append([i], 0, i, [i + 1], False)
    return replay


def counts_of(replay, draws=200, size=100):
    return np.bincount(np.concatenate([replay.sample(size).reward for _ in range(draws)]).astype(int))


class Model:
    """Feeds a replay, and keeps every transition in a list. Each has its own number as its reward."""

    def __init__(self, replay):
        self.replay, self.n_envs = replay, replay.store.n_envs
        self.steps, self.time = [], 0
        self.positions = [1000.0 * (env + 1) for env in range(self.n_envs)]

    def add(self, fates):
        rows = []
        for env, fate in enumerate(fates[: self.n_envs]):
            if fate != "sits out":
                position = self.positions[env]
                self.positions[env] += 1 if fate == "goes on" else 2
                row = {"id": len(self.steps) + len(rows), "env": env, "time": self.time, "fate": fate}
                rows.append(row | {"from": position, "to": position + 1})
        column = lambda key: np.array([row[key] for row in rows])  # noqa: E731
        ends = [np.array([row["fate"] == fate for row in rows], bool) for fate in ("terminates", "is cut")]
        step = column("from")[:, None], column("id") % 2, column("id"), column("to")[:, None], *ends
        self.replay.add(Transition(*step, column("env").astype(int)))
        self.steps += rows
        self.time += 1

    def held(self):
        return [row for row in self.steps if row["time"] >= self.time - self.replay.store.length]

    def successor(self, row):
        following = (r for r in self.steps if (r["env"], r["time"]) == (row["env"], row["time"] + 1))
        return next(following, None) if row["fate"] == "goes on" else None

    def n_step(self, row, n, gamma):
        total, discount = row["id"], gamma
        for _ in range(n - 1):
            if (following := self.successor(row)) is None:
                break
            row, total, discount = following, total + discount * following["id"], discount * gamma
        return total, 0 if row["fate"] == "terminates" else discount, row["to"]


HISTORIES = st.lists(st.lists(FATES, min_size=3, max_size=3), min_size=1, max_size=40)


@given(HISTORIES, st.integers(1, 3), st.integers(1, 12), st.integers(1, 4), st.sampled_from([0.0, 0.7]), st.booleans())
@settings(max_examples=150)
def test_holds_and_draws_what_a_list_would(tmp_path_factory, history, n_envs, length, n_steps, alpha, reloads):
    replay = Replay(length * n_envs, NUMBER, ACTIONS, n_envs, n_steps=n_steps, gamma=0.5, alpha=alpha, seed=0)
    model = Model(replay)
    for time, fates in enumerate(history):
        model.add(fates)
        if reloads and time == len(history) // 2:
            replay.save(path := tmp_path_factory.getbasetemp() / "replay.zip")
            model.replay = replay = Replay.load(path)
        if time % 5 == 0 and len(replay):
            replay.sample(2)
    held = model.held()
    assert len(replay) == len(held)
    for i, row in enumerate(held):
        step = replay[i - len(held) * (i % 2)]
        assert (step.observation, step.reward, step.next_observation) == (row["from"], row["id"], row["to"])
        assert (step.action, step.env_index) == (row["id"] % 2, row["env"])
        assert (step.terminated, step.truncated) == (row["fate"] == "terminates", row["fate"] == "is cut")
    if held:
        batch, by_start = replay.sample(600), {row["from"]: row for row in held}
        assert set(batch.observation[:, 0].tolist()) == by_start.keys()
        drawn = zip(
            batch.observation[:, 0].tolist(), batch.reward, batch.discount, batch.next_observation[:, 0], strict=True
        )
        for start, *result in set(drawn):
            assert tuple(result) == model.n_step(by_start[start], n_steps, 0.5)


@given(HISTORIES, st.integers(1, 3), st.integers(2, 12), st.sampled_from([0.0, 0.7]), st.booleans())
@settings(max_examples=150)
@pytest.mark.filterwarnings("ignore:Episodes longer")
def test_episodic_replay_holds_whole_episodes_only(tmp_path_factory, history, n_envs, length, alpha, reloads):
    replay = EpisodicReplay(length * n_envs, NUMBER, ACTIONS, n_envs, alpha=alpha, seed=0)
    model = Model(replay)
    for time, fates in enumerate(history):
        model.add(fates)
        if reloads and time == len(history) // 2:
            replay.save(path := tmp_path_factory.getbasetemp() / "episodes.zip")
            model.replay = replay = EpisodicReplay.load(path)
    episodes = {}
    for row in model.steps:
        episode = episodes.pop(row["id"], []) + [row]  # noqa: RUF005
        episodes[following["id"] if (following := model.successor(row)) else -1 - row["id"]] = episode
    held, finished, expected = model.held(), set(), set()
    for episode in episodes.values():
        is_open = episode[-1]["time"] == model.time - 1 and episode[-1]["fate"] in ("goes on", "jumps")
        if is_open or episode[0] in held:
            expected |= {row["id"] for row in episode if row in held}
        if not is_open and episode[0] in held:
            finished.add(tuple(row["id"] for row in episode))
    assert len(replay) == len(expected) <= replay.capacity
    assert replay.n_episodes == len(finished)
    if expected:
        assert set(replay.sample(600).reward.tolist()) == expected
    if finished:
        assert {tuple(episode.reward.tolist()) for episode in replay.sample_episodes(15 * len(finished))} == finished


@pytest.mark.parametrize(("ending", "discount"), [((False, True), 0.25), ((True, False), 0), ((False, False), 0.25)])
def test_n_steps_stop_at_an_ending_and_at_the_write_position(ending, discount):
    replay = Replay(4, NUMBER, ACTIONS, n_steps=3, gamma=0.5, seed=0)
    for _ in range(7):  # the observation never changes, so only the flags tell episodes apart
        replay.append([0], 0, 100, [0], True)
    replay.append([0], 1, 1, [0], False)
    replay.append([0], 0, 2, [0], *ending)
    if any(ending):
        replay.append([0], 0, 100, [0], False)
    batch = replay.sample(100)
    first = batch.action == 1
    assert (set(batch.reward[first].tolist()), set(batch.discount[first].tolist())) == ({2}, {discount})


def test_a_new_learn_call_cuts_the_open_episode():
    agent = small(DQN, Counter((100,))).learn(3).learn(3)
    assert [agent.replay_buffer[i].truncated for i in range(6)] == [False, False, True, False, False, False]


def test_uniform_draws_are_uniform_after_the_ring_wraps():
    counts = counts_of(filled(130, capacity=50))
    assert not counts[:80].any()
    assert stats.chisquare(counts[80:]).pvalue > 0.01


def test_draws_without_replacement_are_distinct_and_uniform_over_ordered_pairs():
    replay = filled(9, capacity=5, replace=False)
    assert sorted(replay.sample(5).reward) == [4, 5, 6, 7, 8]
    pairs = np.zeros((5, 5))
    for _ in range(4000):
        pairs[*(replay.sample(2).reward.astype(int) - 4)] += 1
    assert not pairs.diagonal().any()
    assert stats.chisquare(pairs[~np.eye(5, dtype=bool)]).pvalue > 0.01
    with pytest.raises(SettingError, match="6 distinct transitions from 5"):
        replay.sample(6)


@pytest.mark.parametrize("capacity", [4, 7, 1000])
def test_the_newest_priority_counts(capacity):
    replay = filled(4, capacity, alpha=1)
    replay.update_priorities(np.arange(4), [1, 1, 1, 7])
    assert stats.chisquare(counts_of(replay), 20_000 * np.array([0.1, 0.1, 0.1, 0.7])).pvalue > 0.01


def test_priorities_and_importance_weights_follow_their_exponents():
    replay, priorities = filled(37, alpha=0.6, beta=0.5), np.random.default_rng(0).uniform(0.5, 5, 37)
    replay.update_priorities(np.arange(37), priorities)
    chances = priorities**0.6 / (priorities**0.6).sum()
    assert stats.chisquare(counts_of(replay), 20_000 * chances).pvalue > 0.01
    batch = replay.sample(16)
    weights = (37 * chances[batch.index]) ** -0.5
    np.testing.assert_allclose(batch.weight, weights / weights.max(), rtol=1e-5)


def test_a_new_transition_gets_the_largest_priority_and_zero_is_never_drawn():
    replay = filled(3, 10, alpha=1)
    replay.update_priorities([0, 1, 2], [0, 2, 4])
    replay.append([3], 0, 3, [4], False)
    counts = counts_of(replay)
    assert counts[0] == 0
    assert stats.chisquare(counts[1:], [4000, 8000, 8000]).pvalue > 0.01


@pytest.mark.parametrize(("index", "priority"), [(0, np.nan), (0, -1), (0, np.inf), (99, 1), (-1, 1)])
def test_a_bad_priority_is_refused(index, priority):
    with pytest.raises(SettingError, match="Priorities must be finite"):
        filled(3, alpha=1).update_priorities([index], [priority])


def test_an_agent_gives_priority_to_what_it_predicts_badly():
    agent = small(DQN, Counter((9,)), prioritized_replay=True, prioritized_replay_alpha=1, learning_rate=0, gamma=0)
    rewards = agent.learn(180).replay_buffer.sample(20_000).reward
    assert np.mean(rewards == 9) > 3 * np.mean(rewards == 2)
    assert agent.replay_buffer.beta == 1


def test_episodes_and_their_stretches_are_drawn_evenly():
    replay = EpisodicReplay(100, Counter.observation_space, ACTIONS, seed=0)
    Sampler(Counter((2, 7, 3)), lambda _: [0], replay).collect(13)
    sequences = replay.sample_sequences(9000, length=3)
    episodes, times = sequences.steps.observation.transpose(2, 0, 1)
    assert (episodes == episodes[:, :1]).all()
    assert (sequences.mask == [True, True, False])[episodes[:, 0] == 0].all()
    assert (np.diff(times)[sequences.mask[:, 1:]] == 1).all()
    _, counts = np.unique(10 * episodes[:, 0] + times[:, 0], return_counts=True)
    assert stats.chisquare(counts, [3000, *[600] * 5, 3000]).pvalue > 0.01


def test_distinct_episodes():
    replay = EpisodicReplay(100, Counter.observation_space, ACTIONS, replace=False, seed=0)
    Sampler(Counter((1, 2, 3)), lambda _: [0], replay).collect(6)
    orders = [tuple(len(episode) for episode in replay.sample_episodes(3)) for _ in range(600)]
    assert {frozenset(order) for order in orders} == {frozenset([1, 2, 3])}
    assert stats.chisquare([orders.count(order) for order in set(orders)], [100] * 6).pvalue > 0.01


def test_an_episode_too_long_for_the_replay_is_dropped_with_a_warning():
    replay = EpisodicReplay(5, Counter.observation_space, ACTIONS)
    with pytest.warns(UserWarning, match="longer than"):
        Sampler(Counter((8, 2)), lambda _: [0], replay).collect(10)
    assert (len(replay), replay.n_episodes) == (2, 1)


def test_each_observation_is_stored_once_in_its_own_dtype():
    frames = spaces.Box(0, 255, (20, 20), np.uint8)
    replay = Replay(1000, frames, ACTIONS)
    for i in range(3000):
        start = i % 100 + 1
        replay.append(
            np.full((20, 20), start, np.uint8), 0, 0, np.full((20, 20), start + 1, np.uint8), False, start == 100
        )
    assert replay.sample(1).observation.dtype == np.uint8
    assert replay.store.nbytes < 1.07 * 1000 * 400


def test_an_impossible_size_is_refused_with_the_figures():
    with pytest.raises(
        TooLargeError, match=r"100,000,000 transitions needs 2,824,2\d\d,\d{3},\d{3} bytes .* available"
    ):
        Replay(10**8, spaces.Box(0, 255, (4, 84, 84), np.uint8), ACTIONS)


@pytest.mark.parametrize("options", [{}, {"replace": False}, {"alpha": 0.6}])
def test_a_loaded_replay_goes_on_drawing_the_same(tmp_path, options):
    replay = filled(70, 50, n_steps=2, **options)
    batch = replay.sample(20)
    if "alpha" in options:
        replay.update_priorities(batch.index, batch.reward)
    replay.save(tmp_path / "replay.pkl")
    loaded = Replay.load(tmp_path / "replay.pkl")
    for each in (replay, loaded):
        each.append([0], 1, 7, [1], True)
    first, second = replay.sample(30), loaded.sample(30)
    assert all(np.array_equal(getattr(first, name), getattr(second, name)) for name in ("reward", "weight", "index"))


@pytest.mark.parametrize("n_envs", [1, 3])
def test_demonstrations_fill_an_agents_replay_and_teach_it(n_envs):
    agent = small(DQN, "CartPole-v1", n_envs=n_envs, n_steps=3)
    shown = []
    Sampler(gym.make("CartPole-v1"), lambda x: (x[:, 2] > 0).astype(int), shown, seed=0).collect(episodes=6)
    names = "observation", "action", "reward", "next_observation", "terminated", "truncated"
    agent.replay_buffer.extend(*(np.concatenate([getattr(step, name) for step in shown]) for name in names))
    replay = agent.replay_buffer
    assert len(replay) == len(shown)
    assert sorted(replay[i].observation[0] for i in range(len(replay))) == sorted(
        step.observation[0, 0] for step in shown
    )
    agent.learning_starts = 0
    assert agent.learn(3 * n_envs).n_updates == 3
    assert len(replay) == len(shown) + 3 * n_envs


@pytest.mark.parametrize(("capacity", "n_envs"), [(60, 1), (200, 3), (40, 2)])
def test_a_file_fits_a_replay_of_another_shape(tmp_path, capacity, n_envs):
    source = Replay(40, Counter.observation_space, ACTIONS, n_envs=2)
    Sampler([Counter((3,)), Counter((5,))], lambda _: [0, 0], source).collect(33)
    source.save(tmp_path / "replay")
    target = Replay(capacity, Counter.observation_space, ACTIONS, n_envs, n_steps=9, gamma=1, seed=0)
    target.restore(tmp_path / "replay")
    batch = target.sample(500)
    assert len(target) == 40
    assert (batch.observation[:, 0] == batch.next_observation[:, 0]).all()
    start, end = batch.observation[:, 1], batch.next_observation[:, 1]
    assert (batch.reward == (end * (end + 1) - start * (start + 1)) / 2).all()


def test_mistakes_are_named():
    replay = Replay(5, spaces.Box(0, 1, (3,)), ACTIONS)
    with pytest.raises(SettingError, match="empty"):
        replay.sample(1)
    with pytest.raises(SpaceError, match=r"observation has shape \(\), not \(3,\)"):
        replay.append(0.5, 0, 0, np.zeros(3), False)
    with pytest.raises(SpaceError, match="reward needs finite"):
        replay.extend(np.zeros((1, 3)), [0], [np.nan], np.zeros((1, 3)), [False])
    with pytest.raises(SettingError, match="no priorities"):
        replay.update_priorities([0], [1])
    with pytest.raises(IndexError):
        replay[0]
