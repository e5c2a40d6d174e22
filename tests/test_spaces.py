import io

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given
from hypothesis import strategies as st

from paceline import archive
from paceline.errors import SpaceError
from paceline.spaces import Layout, describe, rebuild

SHAPES = st.lists(st.integers(1, 3), max_size=3).map(tuple)
LEAVES = st.one_of(
    st.builds(
        spaces.Box, st.sampled_from([-np.inf, 0.1]), st.just(np.inf), SHAPES, st.sampled_from([np.float32, np.float64])
    ),
    st.builds(spaces.Box, st.just(0), st.just(100), SHAPES, st.sampled_from([np.uint8, np.int16, np.int64])),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 4) | st.just([2, 2])),
)
KEYS = st.sampled_from(["z", "a", "$array", "@", "é/"])
SPACES = st.recursive(
    LEAVES,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(KEYS, parts, min_size=1).map(lambda d: spaces.Dict(list(d.items())))
    ),
    max_leaves=6,
)


@given(SPACES)
def test_a_space_and_its_values_survive_the_round_trips(space):
    layout = Layout(space, "observation")
    archive.write(file := io.BytesIO(), "policy", {"space": describe(space)})
    with archive.reading(file, "policy") as content:
        rebuilt = rebuild(content["space"])
    assert rebuilt == space
    assert list(Layout(rebuilt, "observation").leaves) == list(layout.leaves)
    value = space.sample()
    assert data_equivalence(layout.nest(layout.flatten(value)), value)


def test_clashing_names_and_deep_nesting_are_refused():
    leaf = spaces.Discrete(2)
    with pytest.raises(SpaceError, match=r"both be called x\.a\.b"):
        Layout(spaces.Dict({"a.b": leaf, "a": spaces.Dict(b=leaf)}), "x")
    for _ in range(17):
        leaf = spaces.Tuple([leaf])
    with pytest.raises(SpaceError, match="nested more than 16"):
        Layout(leaf, "x")
