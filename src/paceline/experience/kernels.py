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


def _compile(result: str, *arguments: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: compiled(function, f"{result}({', '.join(arguments)})")


@inline
def _same_bytes(a: int, b: int, count: int) -> bool:
    differences = 0
    for i in range(count):
        differences |= pointer(a, np.uint8)[i] ^ pointer(b, np.uint8)[i]
    return differences == 0


@_compile("int64", _INTS, _LINKS, _LINKS, _FLAGS, _TABLE, _TABLE)
def push(counters: Array, links: Array, free: Array, stepped: Array, observations: Array, others: Array) -> int:
    """Appends a row. Gives 1, with nothing done, if the pool of final observations might run out, or has moved.

    A line of `observations`: ring, pool, bytes, source of the observation, source of its successor. Of `others`:
    ring, source, bytes.
    """
    n_envs, slots = len(stepped), len(links)
    if counters[2] < n_envs or counters[3] != len(free):
        return 1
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
    return 0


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


@_compile("int64", _INTS, _TABLE, _LINKS, "int64", _INTS, _INTS)
def gather_successors(slots: Array, table: Array, links: Array, n_envs: int, counters: Array, pool_size: Array) -> int:
    """A line of `table`: ring, target, bytes, pool. Gives 1 instead if the pool has moved since it had that size."""
    if counters[3] != pool_size[0]:
        return 1
    for c in range(len(table)):
        size = table[c, 2]
        for i in range(len(slots)):
            link, after = links[slots[i]], slots[i] + n_envs
            after = after if after < len(links) else after - len(links)
            source = table[c, 3] + link * size if link >= 0 else table[c, 0] + after * size
            copy_item(table[c, 1] + i * size, source, size)
    return 0


@_compile("int64", _INTS, _INTS, _INTS)
def next_chunk(chunk: Array, slots: Array, cursor: Array) -> int:
    """Fills `chunk` from `slots`, and where those end from their start. Gives 1 instead, and rewinds, after the last.

    `cursor`: the count of slots, and how many have been given.
    """
    count, given = cursor[0], cursor[1]
    if given >= count:
        cursor[1] = 0
        return 1
    for i in range(len(chunk)):
        chunk[i] = slots[given + i if given + i < count else (given + i) % count]
    cursor[1] += len(chunk)
    return 0


@_compile("void", _FLOATS, _INTS, _FLOATS)
def scatter(column: Array, slots: Array, values: Array) -> None:
    for i in range(len(slots)):
        column[slots[i]] = values[i]


@_compile("void", _INTS, _LINKS, _LINKS)
def clear(counters: Array, links: Array, free: Array) -> None:
    for slot in range(len(links)):
        links[slot] = EMPTY
    for i in range(len(free)):
        free[i] = len(free) - 1 - i
    counters[0], counters[1], counters[2] = 0, 0, len(free)


@_compile("int64", _INTS, _INTS, _LINKS, _INTS, "int64")
def list_filled(slots: Array, cursor: Array, links: Array, counters: Array, n_envs: int) -> int:
    """Oldest first. Sets a `next_chunk`'s cursor for them, and gives 1 if there are none."""
    count, oldest = 0, counters[0] * n_envs % len(links)
    for age in range(len(links)):
        slot = oldest + age if oldest + age < len(links) else oldest + age - len(links)
        if links[slot] != EMPTY:
            slots[count] = slot
            count += 1
    cursor[0], cursor[1] = count, 0
    return count == 0


@inline
def _next_in_episode(slot: int, links: Array, terminated: Array, truncated: Array, n_envs: int) -> int:
    """The slot of the episode's next transition, or -1. The row after the newest is always empty."""
    after = slot + n_envs if slot + n_envs < len(links) else slot + n_envs - len(links)
    ends = terminated[slot] or truncated[slot] or links[slot] != IN_RING or links[after] == EMPTY
    return -1 if ends else after


@_compile("void", _INTS, _INTS, _FLOATS, _FLOATS, _FLOATS, _LINKS, _FLAGS, _FLAGS, "int64", _DOUBLES)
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
    horizon: Array,
) -> None:
    """Up to `n_steps` from each slot: the last slot, the discounted rewards, and the weight of what follows."""
    n_steps, gamma = np.int64(horizon[0]), horizon[1]
    for i in range(len(slots)):
        last, total, discount = slots[i], np.float64(rewards[slots[i]]), gamma
        for _ in range(n_steps - 1):
            after = _next_in_episode(last, links, terminated, truncated, n_envs)
            if after < 0:
                break
            last, total, discount = after, total + discount * rewards[after], discount * gamma
        lasts[i], returns[i], discounts[i] = last, total, 0.0 if terminated[last] else discount


@_compile("void", _INTS, _INTS, _LINKS, _FLAGS, _FLAGS, "int64")
def list_loose_ends(
    slots: Array, cursor: Array, links: Array, terminated: Array, truncated: Array, n_envs: int
) -> None:
    """As `list_filled`, the transitions whose episode goes on, or was cut, but not in this store."""
    count = 0
    for slot in range(len(links)):
        is_open = links[slot] != EMPTY and not terminated[slot]
        if is_open and _next_in_episode(slot, links, terminated, truncated, n_envs) < 0:
            slots[count] = slot
            count += 1
    cursor[0], cursor[1] = count, 0


@_compile("void", _FLOATS, _FLOATS, _FLOATS, _FLOATS, _LINKS, _FLAGS, _FLAGS, "int64", _DOUBLES)
def generalized_advantages(
    advantages: Array,
    rewards: Array,
    values: Array,
    next_values: Array,
    links: Array,
    terminated: Array,
    truncated: Array,
    n_envs: int,
    discounts: Array,
) -> None:
    """A_t = δ_t + γλ A_{t+1} within an episode, with δ_t = r_t + γ V(s_{t+1}) - V(s_t) (Schulman et al. 2016).

    V(s_{t+1}) is 0 only after a termination, and is in `next_values` at a loose end. The ring must not have wrapped.
    """
    gamma, gae_lambda = discounts[0], discounts[1]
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


@_compile("int64", _INTS, _STREAM, _LINKS, _INTS, "int64")
def pick_uniform(slots: Array, stream: Array, links: Array, counters: Array, n_envs: int) -> int:
    """Independent picks among the filled slots. Gives 1 if there are none."""
    if not counters[1]:
        return 1
    used = min(counters[0] * n_envs, len(links))
    for i in range(len(slots)):
        slots[i] = np.int64(_random(stream) * used)
    for i in range(len(slots)):  # a loop of its own lets the processor overlap the cache misses
        while links[slots[i]] == EMPTY:
            slots[i] = np.int64(_random(stream) * used)
    return 0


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


@inline
def _set_leaves(tree: Array, slots: Array, values: Array) -> None:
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


@_compile("void", _DOUBLES, _INTS, _DOUBLES)
def set_leaves(tree: Array, slots: Array, values: Array) -> None:
    _set_leaves(tree, slots, values)


@_compile("void", _DOUBLES, _DOUBLES, _LINKS, _INTS, "int64")
def add_new_leaves(tree: Array, state: Array, links: Array, counters: Array, n_envs: int) -> None:
    """Catches up with the rows written since the last call, and the emptied row after them.

    `state`: the rows written by then, the largest priority so far, that of a new transition or else 0, and α.
    """
    written, all_rows, leaves = counters[0], len(links) // n_envs, len(tree) // 2
    if written == state[0]:
        return
    rows = min(written - np.int64(state[0]) + 1, all_rows) if written > state[0] else all_rows
    first, count = (written + 1 - rows) % all_rows * n_envs, rows * n_envs
    value, state[0] = (state[2] if state[2] else state[1]) ** state[3], written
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


@_compile("int64", _INTS, _FLOATS, _DOUBLES, _STREAM, _DOUBLES, _DOUBLES)
def pick_weighted(slots: Array, weights: Array, masses: Array, stream: Array, tree: Array, beta: Array) -> int:
    """Picks in proportion to the leaves, with importance weights P^-β scaled to a largest of 1. Gives 1 if it can't."""
    if not 0 < tree[1] < np.inf:
        return 1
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
        weights[i] = np.float32(least / tree[slots[i]]) ** np.float32(beta[0])
        slots[i] -= leaves
    return 0


@_compile("int64", _DOUBLES, _DOUBLES, _INTS, _DOUBLES, _DOUBLES, _LINKS)
def set_priorities(tree: Array, state: Array, slots: Array, priorities: Array, masses: Array, links: Array) -> int:
    """A leaf gets priority^α, or 0 for an empty slot. Gives 1, with nothing done, for a bad priority or slot."""
    largest = state[1]
    for i in range(len(slots)):
        if not (0 <= priorities[i] < np.inf and 0 <= slots[i] < len(links)):
            return 1
        largest = max(largest, priorities[i])
        masses[i] = 0.0 if links[slots[i]] == EMPTY else priorities[i] ** state[3]
    _set_leaves(tree, slots, masses)
    state[1] = largest
    return 0


@_compile("int64", _INTS, _TABLE, _TABLE, _TABLE, _LINKS, _FLAGS, _FLAGS, _INTS, "int64")
def number_episodes(
    numbers: Array,
    starts: Array,
    stops: Array,
    held: Array,
    links: Array,
    terminated: Array,
    truncated: Array,
    counters: Array,
    newest: int,
) -> int:
    """Numbers the episodes in the `newest` rows. Gives 1 if an env's oldest one has lost its first step.

    Episode k of an env covers the times from `starts[k % rows, env]` up to `stops[k % rows, env]`. Time counts rows
    ever written. The store has those from `held[0, env]` up to `held[1, env]`.
    """
    (rows, n_envs), written = starts.shape, counters[0]
    for time in range(written - newest, written):
        for env in range(n_envs):
            slot, before = time % rows * n_envs + env, (time + rows - 1) % rows * n_envs + env
            if links[slot] == EMPTY:
                continue
            is_open = held[1, env] > 0 and stops[(held[1, env] - 1) % rows, env] == time
            if not is_open or _next_in_episode(before, links, terminated, truncated, n_envs) < 0:
                starts[held[1, env] % rows, env] = time
                held[1, env] += 1
            numbers[slot] = held[1, env] - 1
            stops[numbers[slot] % rows, env] = time + 1
    is_beheaded = False
    for env in range(n_envs):
        is_beheaded |= held[0, env] < held[1, env] and starts[held[0, env] % rows, env] <= written - rows
    return is_beheaded


@_compile("int64", _TABLE, _INTS, _INTS, _TABLE, _TABLE, _INTS, _STREAM, "float64", "int64")
def pick_goals(
    picks: Array,
    slots: Array,
    numbers: Array,
    starts: Array,
    stops: Array,
    counters: Array,
    stream: Array,
    share: float,
    strategy: int,
) -> int:
    """For a `share` of the `slots`, from the first on, picks a step of the same episode. Gives their count.

    `picks` gets that step's slot, and how many steps the episode has from the given slot on. The `strategy` is 0 for
    a step from there on, 1 for the last, and 2 for any. The other arrays are those of `number_episodes`.
    """
    (rows, n_envs), count = starts.shape, np.int64(share * len(slots) + _random(stream))
    for i in range(count):
        env, entry = slots[i] % n_envs, numbers[slots[i]] % rows
        start, stop = max(starts[entry, env], counters[0] - rows + 1), stops[entry, env]
        time = start + (slots[i] // n_envs - start) % rows
        earliest = time if strategy == 0 else stop - 1 if strategy == 1 else start
        picks[0, i] = (earliest + np.int64(_random(stream) * (stop - earliest))) % rows * n_envs + env
        picks[1, i] = stop - time
    return int(count)
