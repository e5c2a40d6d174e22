"""Compiled code that calls Python envs, and takes what they give. Whatever is unusual it leaves to Python."""

import numpy as np

from paceline.engine.jit import compiled
from paceline.engine.kernels import objects
from paceline.engine.kernels.memory import call_c, copy_bytes, inline, kernel, pointer
from paceline.envs.intake import Known, Leaf

Array = np.ndarray
_INTS, _TABLE = "int64[::1]", "int64[:, ::1]"


@inline
def _is_among(value: int, known: Array, first: int, last: int) -> bool:
    found = False
    for place in range(first, last + 1):
        found |= value == known[place]
    return found


@inline
def _take_leaf(part: int, leaf: Array, target: int, known: Array) -> bool:
    kind, size = objects.type_of(part), leaf[Leaf.SIZE.value]
    if kind == known[Known.ARRAY.value]:
        data, shape, rank, dtype = objects.array_fields(part)
        if rank != leaf[Leaf.RANK.value]:
            return False
        for axis in range(rank):
            if pointer(shape, np.int64)[axis] != pointer(leaf[Leaf.SHAPE.value], np.int64)[axis]:
                return False
        if dtype == leaf[Leaf.DTYPE.value]:
            copy_bytes(target, data, leaf[Leaf.BYTES.value])
        elif dtype == known[Known.OF_FLOAT64.value] and leaf[Leaf.DTYPE.value] == known[Known.OF_FLOAT32.value]:
            for i in range(size):
                pointer(target, np.float32)[i] = pointer(data, np.float64)[i]
        else:
            return False
    elif _is_among(kind, known, Known.INT.value, Known.INT64.value) and leaf[Leaf.BOUNDS.value]:
        if leaf[Leaf.RANK.value] or leaf[Leaf.DTYPE.value] < 0:
            return False
        pointer(target, np.int64)[0] = objects.as_int(part)
        if objects.has_error():
            objects.forget_exception()
            return False
    else:
        return False
    bounds = pointer(leaf[Leaf.BOUNDS.value], np.int64)
    for i in range(size if leaf[Leaf.BOUNDS.value] else 0):
        if not bounds[i] <= pointer(target, np.int64)[i] < bounds[size + i]:
            return False
    return True


@kernel
def _take_value(value: int, table: Array, row: int, known: Array) -> bool:
    """Copies a value of a space to `row` of an `Intake`'s targets. False if Python must do that instead."""
    for line in range(len(table)):
        leaf, part = table[line], value
        objects.hold(part)
        for depth in range(objects.length(leaf[Leaf.PATH.value])):
            whole, part = part, objects.get_item(part, objects.in_tuple(leaf[Leaf.PATH.value], depth))
            objects.drop(whole)
            if not part:
                objects.forget_exception()
                return False
        offset = row * leaf[Leaf.BYTES.value]
        is_taken = _take_leaf(part, leaf, leaf[Leaf.TARGET.value] + offset, known)
        objects.drop(part)
        if not is_taken:
            return False
        if leaf[Leaf.SECOND_TARGET.value]:
            copy_bytes(
                leaf[Leaf.SECOND_TARGET.value] + offset, leaf[Leaf.TARGET.value] + offset, leaf[Leaf.BYTES.value]
            )
    return True


@inline
def _take_result(result: int, env: int, rewards: Array, infos: int, table: Array, known: Array) -> bool:
    """Takes what `step` gave, if that has the usual types and the episode goes on."""
    if objects.type_of(result) != known[Known.TUPLE.value] or objects.length(result) != 5:
        return False
    for place in range(2, 4):
        if not _is_among(objects.in_tuple(result, place), known, Known.FALSE.value, Known.NUMPY_FALSE.value):
            return False
    reward = objects.in_tuple(result, 1)
    if not _is_among(objects.type_of(reward), known, Known.INT.value, Known.FLOAT32.value):
        return False
    rewards[env] = objects.as_float(reward)
    if objects.has_error():
        objects.forget_exception()
        return False
    objects.set_item_at(infos, env, objects.in_tuple(result, 4))
    return _take_value(objects.in_tuple(result, 0), table, env, known)


def _step_envs(parts: int, limit: int, rewards: Array, flags: Array, table: Array, known: Array) -> int:
    """As `SerialEnvs.step`, which makes the tuple `parts`. `flags` has the addresses of its three arrays of flags."""
    batch, envs_name, step_name = objects.in_tuple(parts, 0), objects.in_tuple(parts, 1), objects.in_tuple(parts, 2)
    actions, trails, records = objects.in_tuple(parts, 3), objects.in_tuple(parts, 4), objects.in_tuple(parts, 5)
    infos, first_infos, take = objects.in_tuple(parts, 6), objects.in_tuple(parts, 7), objects.in_tuple(parts, 8)
    for env in range(len(rewards)):
        for place in range(3):
            pointer(flags[place], np.uint8)[env] = place == 0
    for env in range(len(rewards)):
        trail, record = objects.in_list(trails, env), objects.in_list(records, env)
        for part in range(objects.length(record) if objects.length(trail) < limit else 0):
            objects.drop(objects.checked(objects.extend(trail, objects.in_list(record, part))))
        envs = objects.checked(objects.get_attribute(batch, envs_name))
        target = objects.item_at(envs, env)
        objects.drop(envs)
        objects.raise_if(not target)
        action = objects.call_object(objects.in_list(actions, env))
        result = objects.call_method(target, step_name, action) if action else 0
        objects.drop(action)
        objects.drop(target)
        objects.raise_if(not result)
        objects.set_item_at(first_infos, env, known[Known.NONE.value])
        if _take_result(result, env, rewards, infos, table, known):
            objects.drop(result)
            continue
        index = objects.new_int(env)
        answer = objects.call_with(take, index, result)
        objects.drop(index)
        objects.drop(result)
        objects.drop(objects.checked(answer))
    return 0


def _step_compiled(entry: Array, copies: Array, stepped: Array, terminated: Array, truncated: Array, ended: int) -> int:
    """As `CompiledEnvs.step`. `entry` is a `Machine`'s, and a line of `copies` has a target, a source and bytes."""
    for line in range(len(copies)):
        copy_bytes(copies[line, 0], copies[line, 1], copies[line, 2])
    for env in range(len(stepped)):
        stepped[env] = True
    if call_c(entry[0], entry[1], 0):
        return 1
    for env in range(len(stepped)):
        if terminated[env] or truncated[env]:
            index = objects.checked(objects.new_int(env))
            has_failed = objects.append(ended, index) < 0
            objects.drop(index)
            objects.raise_if(has_failed)
    return 0


def _take_finite(value: int, table: Array, known: Array) -> int:
    """Gives 0 if it has copied `value` to an `Intake`, whose floats must be of 32 or 64 bits, and those are finite."""
    if not _take_value(value, table, 0, known):
        return 1
    are_finite = True
    for line in range(len(table)):
        target, size, dtype = (
            table[line, Leaf.TARGET.value],
            table[line, Leaf.SIZE.value],
            table[line, Leaf.DTYPE.value],
        )
        for i in range(size if dtype == known[Known.OF_FLOAT32.value] else 0):
            are_finite &= abs(pointer(target, np.float32)[i]) < np.inf
        for i in range(size if dtype == known[Known.OF_FLOAT64.value] else 0):
            are_finite &= abs(pointer(target, np.float64)[i]) < np.inf
    return not are_finite


@inline
def _take_mask(mask: int, target: Array, known: Array) -> bool:
    kind = objects.type_of(mask)
    if kind == known[Known.LIST.value] and objects.length(mask) == len(target):
        for i in range(len(target)):
            if not _is_among(objects.in_list(mask, i), known, Known.TRUE.value, Known.FALSE.value):
                return False
            target[i] = objects.in_list(mask, i) == known[Known.TRUE.value]
        return True
    if kind != known[Known.ARRAY.value]:
        return False
    data, shape, rank, dtype = objects.array_fields(mask)
    size = 1
    for axis in range(rank):
        size *= pointer(shape, np.int64)[axis]
    if size != len(target) or not _is_among(dtype, known, Known.OF_BOOL.value, Known.OF_UINT8.value):
        return False
    for i in range(size):
        if pointer(data, np.uint8)[i] > 1:
            return False
        target[i] = pointer(data, np.uint8)[i]
    return True


def _take_masks(masks: int, target: Array, ends: Array, known: Array) -> int:
    """Gives 0 if it has copied the list `masks`, and each has a legal choice before each of the components' `ends`."""
    if objects.type_of(masks) != known[Known.LIST.value] or objects.length(masks) != len(target):
        return 1
    for env in range(len(target)):
        if not _take_mask(objects.in_list(masks, env), target[env], known):
            return 1
        start = 0
        for end in ends:
            has_choice = False
            for i in range(start, end):
                has_choice |= target[env, i]
            if not has_choice:
                return 1
            start = end
    return 0


step_envs = compiled(_step_envs, f"int64(int64, int64, float64[::1], {_INTS}, {_TABLE}, {_INTS})", nogil=False)
step_compiled = compiled(
    _step_compiled, f"int64({_INTS}, {_TABLE}, {', '.join(['boolean[::1]'] * 3)}, int64)", nogil=False
)
take_masks = compiled(_take_masks, f"int64(int64, boolean[:, ::1], {_INTS}, {_INTS})", nogil=False)
take_finite = compiled(_take_finite, f"int64(int64, {_TABLE}, {_INTS})", nogil=False)
