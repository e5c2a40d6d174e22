import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline import DQN, Replay, Sampler
from paceline.errors import TooLargeError
from paceline.experience.placement import ResidentObservations
from paceline.experience.store import Store
from tests.probes import MODES, Sampled, small, vector

FRAME = spaces.Box(0, 255, (16, 16), np.uint8)


def stacked(length, padding="reset", layout="first"):
    frame = spaces.Box(0, 255, (16, 16, 3), np.uint8) if layout == "colour" else FRAME
    env = gym.wrappers.FrameStackObservation(Sampled(frame, spaces.Discrete(2), length), 4, padding_type=padding)
    if layout == "first":
        return env
    if layout == "no stack":
        return Sampled(env.observation_space, env.action_space, length)
    space = spaces.Box(0, 255, (16, 16, 12 if layout == "colour" else 4), np.uint8)
    return gym.wrappers.TransformObservation(env, lambda x: np.moveaxis(x, 0, 2).reshape(space.shape), space)


def fill(envs, steps, capacity, **options):
    sampler = Sampler(envs, lambda x: np.zeros(len(x), np.int64), transitions := [], seed=0)
    sampler.collect(steps)
    geometry = capacity, sampler.envs.observation_space, sampler.envs.action_space, sampler.envs.num_envs
    replays = [Replay(*geometry, frame_stack=depth, seed=0, **options) for depth in (4, 1)]
    for transition in transitions:
        for replay in replays:
            replay.add(transition)
    return replays


def assert_same_batches(compact, plain):
    ours, theirs = compact.sample(64), plain.sample(64)
    for name in ("observation", "next_observation", "reward", "discount", "index"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name))
    np.testing.assert_array_equal(compact[-1].next_observation, plain[-1].next_observation)
    np.testing.assert_array_equal(compact[0].observation, plain[0].observation)


@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.sampled_from(["reset", "zero"]),
    st.sampled_from(["first", "last", "colour", "no stack"]),
    st.sampled_from(MODES),
    st.integers(3, 120),
)
def test_compact_storage_gives_the_batches_of_plain_storage(lengths, padding, layout, mode, steps):
    envs = vector([lambda n=n: stacked(n, padding, layout) for n in lengths], mode)
    compact, plain = fill(envs, steps, 30, n_steps=3)
    assert compact.store.stacks
    assert_same_batches(compact, plain)
    compact.save(file := io.BytesIO())
    assert_same_batches(Replay.load(file), plain)


@settings(max_examples=25)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.sampled_from(["first", "colour", "no stack"]),
    st.sampled_from([1, 4]),
    st.sampled_from(MODES),
    st.lists(st.integers(0, 25), min_size=1, max_size=6),
)
def test_resident_observations_follow_the_store(lengths, layout, depth, mode, spells):
    """A spell of 0 steps clears the store."""
    sampler = Sampler(vector([lambda n=n: stacked(n, "reset", layout) for n in lengths], mode), lambda x: [0] * len(x))
    envs = sampler.envs
    store = sampler.buffer = Store(9, envs.observation_space, envs.action_space, envs.num_envs, frame_stack=depth)
    resident = ResidentObservations(store, torch.device("cpu"))
    for steps in spells:
        if not steps:
            store.clear()
        sampler.collect(steps or 2)
        resident.catch_up()
        slots = store.filled_slots()
        for gather, expected in ((resident.gather, store.values), (resident.gather_successors, store.successors)):
            gather(
                "observation", slots, found := torch.ones(len(slots), *envs.observation_space.shape, dtype=torch.uint8)
            )
            np.testing.assert_array_equal(found, expected("observation", slots))


@pytest.mark.parametrize("layout", ["first", "last", "colour"])
def test_a_wrapped_ring_holds_little_more_than_a_frame_a_step(layout):
    compact, plain = fill(stacked(100, "zero", layout), 700, 300)
    assert compact.store.nbytes < 0.33 * plain.store.nbytes


def test_a_file_opens_in_either_form():
    compact, plain = fill(stacked(7), 20, 30)
    for source, depth in ((compact, 1), (plain, 4)):
        source.save(file := io.BytesIO())
        loaded = Replay.load(file, frame_stack=depth)
        assert bool(loaded.store.stacks) == (depth == 4)
        assert all(np.array_equal(loaded[i].next_observation, plain[i].next_observation) for i in range(20))


def test_an_agent_finds_the_stack_and_needs_141_mb_for_20000_of_atari():
    def make():
        return gym.wrappers.FrameStackObservation(
            Sampled(spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(2)), 4
        )

    agent = small(DQN, make, buffer_size=20_000, policy_kwargs={"net_arch": []})
    assert 141e6 < agent.replay_buffer.store.nbytes < 148e6
    agent.save(file := io.BytesIO())
    assert DQN.load(file).replay_buffer.store.nbytes == agent.replay_buffer.store.nbytes
    with pytest.raises(TooLargeError, match=r"1,000,000,000 transitions needs 7,0[\d,]+ bytes .* are available"):
        small(DQN, make, buffer_size=10**9, policy_kwargs={"net_arch": []})
