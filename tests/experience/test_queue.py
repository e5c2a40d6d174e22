import weakref
from collections import Counter, deque

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from paceline import RandomAccessQueue

OPERATIONS = st.lists(
    st.tuples(st.sampled_from(["append"] * 3 + ["popleft", "get", "set", "sample"]), st.integers(-9, 9)), max_size=120
)


def outcome(container, operation, number):
    try:
        match operation:
            case "append":
                return container.append(number)
            case "popleft":
                return container.popleft()
            case "get":
                return container[number]
            case "set":
                container[number] = 100
    except IndexError:
        return IndexError


@given(st.none() | st.integers(0, 8), OPERATIONS)
def test_behaves_as_a_deque(maxlen, operations):
    queue, model = RandomAccessQueue(range(3), maxlen), deque(range(3), maxlen)
    for operation, number in operations:
        assert outcome(queue, operation, number) == outcome(model, operation, number)
        assert (list(queue), len(queue)) == (list(model), len(model))
        if operation == "sample" and 0 <= number <= len(model):
            drawn = Counter(queue.sample(number))
            assert drawn.total() == number
            assert drawn <= Counter(model)


@pytest.mark.parametrize("k", [2, 4])
def test_samples_are_distinct_and_uniform(k):
    queue = RandomAccessQueue(range(9), maxlen=5, seed=0)
    counts = Counter(tuple(queue.sample(k)) for _ in range(6000))
    assert all(len(set(sample)) == k and min(sample) >= 4 for sample in counts)
    assert len(counts) == (20 if k == 2 else 120)
    assert stats.chisquare(list(counts.values())).pvalue > 0.01


def test_lets_go_of_popped_items_and_refuses_too_large_a_sample():
    queue = RandomAccessQueue(Counter() for _ in range(9))
    first = weakref.ref(queue[0])
    queue.popleft()
    assert first() is None
    with pytest.raises(ValueError, match="9 distinct items from 8"):
        queue.sample(9)
