"""The compiled loops of the store and its draws. Imported on first use, since Numba is slow to load.

A slot is `row * n_envs + env`. A table has a line for each column: its address, a second address
that the kernel names, and the bytes in one slot.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from paceline.engine.codes import SPLITMIX
from paceline.engine.jit import compiled
from paceline.engine.kernels.memory import copy_item, inline, pointer, prefetch
from paceline.experience.links import EMPTY, IN_RING

Array = np.ndarray
_INCREMENT, _FIRST, _SECOND = (np.uint64(constant) for constant in SPLITMIX)
_INTS, _TABLE, _FLAGS, _FLOATS = "int64[::1]", "int64[:, ::1]", "boolean[::1]", "float32[::1]"
_LINKS, _STREAM, _DOUBLES = "int32[::1]", "uint64[::1]", "float64[::1]"


def _compile(result: str, *arguments: str, announce: str = "") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: compiled(function, f"{result}({', '.join(arguments)})", announce)


@inline
def _same_bytes(a: int, b: int, count: int) -> bool:
    differences = 0
    for i in range(count):
        differences |= pointer(a, np.uint8)[i] ^ pointer(b, np.uint8)[i]
    return differences == 0


@_compile("boolean", _INTS, _LINKS, _LINKS, _FLAGS, _TABLE, _TABLE, announce="the kernels that store experience")
def push(counters: Array, links: Array, free: Array, stepped: Array, observations: Array, others: Array) -> bool:
    """Appends a row. False, with nothing done, if the pool of final observations might run out.

    `counters`: rows written, transitions held, free places in the pool. A line of `observations`:
    ring, pool, bytes, source of the observation, source of its successor. Of `others`: ring, source, bytes.
    """
    n_envs, slots = len(stepped), len(links)
    if counters[2] < n_envs:
        return False
    first = counters[0] * n_envs % slots
    for env in range(n_envs):
        slot = first + env
        before = slot - n_envs if slot >= n_envs else slot - n_envs + slots
        after = slot + n_envs if slot + n_envs < slots else env
        # The oldest transition goes, since its observation's place is needed for the new successor.
        if links[after] >= 0:
            free[counters[2]] = links[after]
            counters[2] += 1
        counters[1] -= links[after] != EMPTY
        links[after] = EMPTY
        if not stepped[env]:
            continue
        follows = links[before] == IN_RING
        for c in range(len(observations)):
            size = observations[c, 2]
            follows = follows and _same_bytes(observations[c, 0] + slot * size, observations[c, 3] + env * size, size)
        if links[before] == IN_RING and not follows:
            counters[2] -= 1
            links[before] = free[counters[2]]
            for c in range(len(observations)):
                size = observations[c, 2]
                copy_item(observations[c, 1] + links[before] * size, observations[c, 0] + slot * size, size)
        for c in range(len(observations)):
            size = observations[c, 2]
            if not follows:
                copy_item(observations[c, 0] + slot * size, observations[c, 3] + env * size, size)
            copy_item(observations[c, 0] + after * size, observations[c, 4] + env * size, size)
        for c in range(len(others)):
            size = others[c, 2]
            copy_item(others[c, 0] + slot * size, others[c, 1] + env * size, size)
        links[slot] = IN_RING
        counters[1] += 1
    counters[0] += 1
    return True


@inline
def _same_frame(a: int, b: int, size: int) -> bool:
    start = 0
    while start < size and _same_bytes(a + start, b + start, min(512, size - start)):
        start += 512
    return start >= size


@_compile("int64", "int32[:, ::1]", "int32[:, ::1]", "uint8[:, :, ::1]", _FLAGS, "uint8[:, ::1]", _LINKS, "int64")
def number_frames(
    numbers: Array, earlier: Array, stacks: Array, wanted: Array, pool: Array, free: Array, left: int
) -> int:
    """Finds each frame of `stacks` in the pool, or puts it in one of the `left` free places. Gives how many are left.

    A frame is looked for at the same place in the earlier stack, so that equal stacks get equal
    numbers, then one place on, then just before it in its own stack, and last among the zeros.
    """
    _, depth, size = stacks.shape
    first, source = np.int64(pool.ctypes.data), np.int64(stacks.ctypes.data)
    for env in range(len(stacks)):
        for i in range(depth if wanted[env] else 0):
            frame, found = source + (env * depth + i) * size, -1
            before = numbers[env, i - 1] if i else np.int32(0)
            for number in (earlier[env, i], earlier[env, min(i + 1, depth - 1)], np.int32(before), np.int32(0)):
                if found < 0 and _same_frame(frame, first + number * size, size):
                    found = int(number)
            if found < 0:
                left -= 1
                found = free[left]
                copy_item(first + found * size, frame, size)
            numbers[env, i] = found
    return left


@inline
def _prefetch_item(address: int, size: int) -> None:
    """The start of an item, and of the next: with one env, that is its successor."""
    for offset in range(0, min(2 * size, 192), 64):
        prefetch(address + offset)


@_compile("void", _INTS, _TABLE)
def gather(slots: Array, table: Array) -> None:
    """A line of `table`: column, target, bytes."""
    for c in range(len(table)):  # so that the cache misses of a large store overlap
        for i in range(len(slots)):
            _prefetch_item(table[c, 0] + slots[i] * table[c, 2], table[c, 2])
    for c in range(len(table)):
        size = table[c, 2]
        for i in range(len(slots)):
            copy_item(table[c, 1] + i * size, table[c, 0] + slots[i] * size, size)


@_compile("void", _INTS, _TABLE, _LINKS, "int64")
def gather_successors(slots: Array, table: Array, links: Array, n_envs: int) -> None:
    """A line of `table`: ring, target, bytes, pool."""
    for c in range(len(table)):
        size = table[c, 2]
        for i in range(len(slots)):
            link, after = links[slots[i]], slots[i] + n_envs
            after = after if after < len(links) else after - len(links)
            source = table[c, 3] + link * size if link >= 0 else table[c, 0] + after * size
            copy_item(table[c, 1] + i * size, source, size)


@inline
def _next_in_episode(slot: int, links: Array, terminated: Array, truncated: Array, n_envs: int) -> int:
    """The slot of the episode's next transition, or -1. The row after the newest is always empty."""
    after = slot + n_envs if slot + n_envs < len(links) else slot + n_envs - len(links)
    ends = terminated[slot] or truncated[slot] or links[slot] != IN_RING or links[after] == EMPTY
    return -1 if ends else after


@_compile("void", _INTS, _INTS, _FLOATS, _FLOATS, _FLOATS, _LINKS, _FLAGS, _FLAGS, "int64", "int64", "float64")
def look_ahead(
    slots: Array,
    lasts: Array,
    returns: Array,
    discounts: Array,
    rewards: Array,
    links: Array,
    terminated: Array,
    truncated: Array,
    n_envs: int,
    n_steps: int,
    gamma: float,
) -> None:
    """Up to `n_steps` from each slot: the last slot, the discounted rewards, and the weight of what follows."""
    for i in range(len(slots)):
        last, total, discount = slots[i], np.float64(rewards[slots[i]]), gamma
        for _ in range(n_steps - 1):
            after = _next_in_episode(last, links, terminated, truncated, n_envs)
            if after < 0:
                break
            last, total, discount = after, total + discount * rewards[after], discount * gamma
        lasts[i], returns[i], discounts[i] = last, total, 0.0 if terminated[last] else discount


@_compile("int64", _INTS, _LINKS, _FLAGS, _FLAGS, "int64")
def find_loose_ends(slots: Array, links: Array, terminated: Array, truncated: Array, n_envs: int) -> int:
    """Lists the transitions whose episode goes on, or was cut, but not in this store. Gives their count."""
    count = 0
    for slot in range(len(links)):
        is_open = links[slot] != EMPTY and not terminated[slot]
        if is_open and _next_in_episode(slot, links, terminated, truncated, n_envs) < 0:
            slots[count] = slot
            count += 1
    return count


@_compile("void", _FLOATS, _FLOATS, _FLOATS, _FLOATS, _LINKS, _FLAGS, _FLAGS, "int64", "float64", "float64")
def generalized_advantages(
    advantages: Array,
    rewards: Array,
    values: Array,
    next_values: Array,
    links: Array,
    terminated: Array,
    truncated: Array,
    n_envs: int,
    gamma: float,
    gae_lambda: float,
) -> None:
    """A_t = δ_t + γλ A_{t+1} within an episode, with δ_t = r_t + γ V(s_{t+1}) - V(s_t) (Schulman et al. 2016).

    V(s_{t+1}) is 0 only after a termination, and is in `next_values` at a loose end. The ring must not have wrapped.
    """
    for slot in range(len(links) - 1, -1, -1):
        if links[slot] != EMPTY:
            after = _next_in_episode(slot, links, terminated, truncated, n_envs)
            following = values[after] if after >= 0 else next_values[slot]
            advantage = rewards[slot] + (0.0 if terminated[slot] else gamma * following) - values[slot]
            advantages[slot] = advantage + gamma * gae_lambda * advantages[after] if after >= 0 else advantage


@inline
def _random(stream: Array) -> float:
    """SplitMix64, as a number in [0, 1)."""
    stream[0] += _INCREMENT
    z = (stream[0] ^ (stream[0] >> np.uint64(30))) * _FIRST
    z = (z ^ (z >> np.uint64(27))) * _SECOND
    return np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@_compile("void", _DOUBLES, _STREAM)
def fill_random(numbers: Array, stream: Array) -> None:
    for i in range(len(numbers)):
        numbers[i] = _random(stream)


@_compile("void", _INTS, _STREAM, _LINKS, "int64")
def pick_uniform(slots: Array, stream: Array, links: Array, used: int) -> None:
    """Independent picks among the first `used` slots, of which some must be filled."""
    for i in range(len(slots)):
        slots[i] = np.int64(_random(stream) * used)
    for i in range(len(slots)):  # a loop of its own lets the processor overlap the cache misses
        while links[slots[i]] == EMPTY:
            slots[i] = np.int64(_random(stream) * used)


@_compile("void", _INTS, _STREAM, _LINKS, _LINKS, "int64")
def pick_distinct(slots: Array, stream: Array, links: Array, order: Array, used: int) -> None:
    """The first steps of a Fisher-Yates shuffle. `order[:used]` is any permutation, and stays one."""
    picked = at = 0
    while picked < len(slots):
        other = at + np.int64(_random(stream) * (used - at))
        order[at], order[other] = order[other], order[at]
        if links[order[at]] != EMPTY:
            slots[picked] = order[at]
            picked += 1
        at += 1


@_compile("void", _DOUBLES, _INTS, _DOUBLES)
def set_leaves(tree: Array, slots: Array, values: Array) -> None:
    """Node i of a sum tree has the children 2i and 2i + 1. Sums are made afresh, so errors never build up."""
    leaves = len(tree) // 2
    for i in range(len(slots)):
        tree[leaves + slots[i]] = values[i]
    level = 1
    while leaves >> level:
        for i in range(len(slots)):
            node = (leaves + slots[i]) >> level
            tree[node] = tree[2 * node] + tree[2 * node + 1]
        level += 1


@_compile("void", _DOUBLES, _LINKS, "int64", "int64", "float64")
def fill_leaves(tree: Array, links: Array, first: int, count: int, value: float) -> None:
    """Gives `value` to the filled slots among `count` from `first` on, around the ring, and 0 to the empty."""
    leaves = len(tree) // 2
    while count > 0:
        last = min(first + count, len(links)) - 1
        for slot in range(first, last + 1):
            tree[leaves + slot] = 0.0 if links[slot] == EMPTY else value
        low, high = (leaves + first) >> 1, (leaves + last) >> 1
        while low:
            for node in range(low, high + 1):
                tree[node] = tree[2 * node] + tree[2 * node + 1]
            low, high = low >> 1, high >> 1
        count, first = count - (last + 1 - first), 0


@_compile("void", _INTS, _FLOATS, _DOUBLES, _STREAM, _DOUBLES, "float64")
def pick_weighted(slots: Array, weights: Array, masses: Array, stream: Array, tree: Array, beta: float) -> None:
    """Picks in proportion to the leaves, with importance weights P^-β scaled to a largest of 1."""
    leaves = len(tree) // 2
    for i in range(len(slots)):
        slots[i], masses[i] = 1, _random(stream) * tree[1]
    while slots[0] < leaves:  # all picks go down together, to overlap their cache misses
        for i in range(len(slots)):
            left = tree[2 * slots[i]]
            right = (masses[i] >= left) & (tree[2 * slots[i] + 1] > 0)  # rounding must not lead to an empty leaf
            slots[i], masses[i] = 2 * slots[i] + right, masses[i] - left * right
    least = np.inf
    for i in range(len(slots)):
        least = min(least, tree[slots[i]])
    for i in range(len(slots)):
        weights[i] = np.float32(least / tree[slots[i]]) ** np.float32(beta)
        slots[i] -= leaves


@_compile("float64", _DOUBLES, _DOUBLES, _INTS, _LINKS, "float64")
def to_masses(masses: Array, priorities: Array, slots: Array, links: Array, alpha: float) -> float:
    """priority^α, or 0 for an empty slot. Gives the largest priority, or -1 for a bad priority or slot."""
    largest = 0.0
    for i in range(len(slots)):
        if not (0 <= priorities[i] < np.inf and 0 <= slots[i] < len(links)):
            return -1.0
        largest = max(largest, priorities[i])
        masses[i] = 0.0 if links[slots[i]] == EMPTY else priorities[i] ** alpha
    return largest


@_compile("void", _INTS, _TABLE, _TABLE, _INTS, _LINKS, _FLAGS, _FLAGS, "int64", "int64")
def number_episodes(
    numbers: Array,
    starts: Array,
    stops: Array,
    counts: Array,
    links: Array,
    terminated: Array,
    truncated: Array,
    first_time: int,
    written: int,
) -> None:
    """Numbers the episodes of each env in the rows from `first_time` on. Time counts rows ever written.

    Episode k of an env covers the times from `starts[k % rows, env]` up to `stops[k % rows, env]`.
    """
    rows, n_envs = starts.shape
    for time in range(first_time, written):
        for env in range(n_envs):
            slot, before = time % rows * n_envs + env, (time + rows - 1) % rows * n_envs + env
            if links[slot] == EMPTY:
                continue
            is_open = counts[env] > 0 and stops[(counts[env] - 1) % rows, env] == time
            if not is_open or _next_in_episode(before, links, terminated, truncated, n_envs) < 0:
                starts[counts[env] % rows, env] = time
                counts[env] += 1
            numbers[slot] = counts[env] - 1
            stops[numbers[slot] % rows, env] = time + 1
