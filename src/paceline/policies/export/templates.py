"""The text of an exported policy: a C header and source, or a Python module."""

import json
import textwrap

import numpy as np

from paceline.engine.standalone import as_c, as_numpy
from paceline.policies.export.flattening import FlatFunction, Part
from paceline.spaces import bounds_of, choice_counts
from paceline.version import __version__

FORMAT_VERSION = 1
SIGNATURE = "A policy, exported by Paceline"
"""In the first line, so that a later export knows that it may replace the file."""
_FIRST_LINE = f"{SIGNATURE} {__version__} in format {FORMAT_VERSION}."


def _line(part: Part) -> str:
    """JSON's escapes keep any name within its comment. Two question marks could start a trigraph."""
    name, (low, high) = json.dumps(part.name).replace("?", "\\u003f"), bounds_of(part.space)
    place = f"[{part.offset}]" if part.size == 1 else f"[{part.offset} to {part.offset + part.size - 1}]"
    kind = "whole numbers" if np.dtype(part.space.dtype).kind != "f" else "numbers"
    shape = f", in the shape {part.space.shape} row by row" if len(part.space.shape) > 1 else ""
    unused = ", which the policy ignores" * (not part.is_used)
    return f"  {place} {name}: {kind} from {np.min(low):g} to {np.max(high):g}{shape}{unused}"


def _manual(flat: FlatFunction, nothing: str, marker: str) -> str:
    counts = [str(count) for part in flat.action for count in choice_counts(part.space)]
    mask = f"for each discrete component in turn, a flag for each of its {', '.join(counts)} choices. Not 0 is legal."
    memory = "zeros at the start of an episode. Each call updates it."
    absent = f"this policy has none. Pass {nothing}."
    lines = [
        "Gives the deterministic action for one observation.",
        "",
        "observation: as the env gives it, with its parts end to end.",
        *map(_line, flat.observation),
        *textwrap.wrap(f"mask: {mask if flat.sizes['mask'] else absent}", 116, subsequent_indent="  "),
        f"memory: {memory if flat.sizes['memory'] else absent}",
        "action: as the env takes it, with its parts end to end.",
        *map(_line, flat.action),
    ]
    return "\n".join(f"{marker} {line}".rstrip() for line in lines)


def _prototype(name: str) -> str:
    return f"void {name}_act(const float *observation, const unsigned char *mask, float *memory, float *action)"


def c_header(flat: FlatFunction, name: str) -> str:
    sizes = "\n".join(f"#define {name.upper()}_{key.upper()}_SIZE {size}" for key, size in flat.sizes.items())
    return f"""\
// {_FIRST_LINE}
#ifndef {name.upper()}_PACELINE_H
#define {name.upper()}_PACELINE_H

{sizes}

#ifdef __cplusplus
extern "C" {{
#endif

{_manual(flat, "NULL", "//")}
//
// It works in about {flat.listing.scratch_bytes:,} bytes of stack. If that is too much, compile with
// -D{name.upper()}_SCRATCH=static, and call it from only one thread at a time.
{_prototype(name)};

#ifdef __cplusplus
}}
#endif

#endif
"""


def c_source(flat: FlatFunction, name: str, header: str) -> str:
    return f"""\
// {_FIRST_LINE}
#include "{header}"

#include <math.h>

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "Masks and bounds rely on infinities and NaN. Compile this file without -ffast-math."
#endif

#ifndef {name.upper()}_SCRATCH
#define {name.upper()}_SCRATCH
#endif

{as_c.constants(flat.listing)}

{_prototype(name)} {{
    (void)observation, (void)mask, (void)memory;
{as_c.body(flat.listing, f"{name.upper()}_SCRATCH")}
}}
"""


def python_module(flat: FlatFunction, name: str) -> str:
    sizes = "\n".join(f"{key.upper()}_SIZE = {size}" for key, size in flat.sizes.items())
    paths = [[key if isinstance(key, str) else int(key) for key in part.path] for part in flat.observation]
    return f'''\
# {_FIRST_LINE}
{as_numpy.PRELUDE}

{sizes}
_PATHS = {paths!a}


{_manual(flat, "None", "#")}
def act(observation, mask=None, memory=None, action=None):
    """Returns the action as flat float32, in `action` if that is given. `observation` may be flat or nested."""
    if isinstance(observation, (dict, tuple)) and _PATHS[0]:
        observation = np.concatenate([np.ravel(_part(observation, path)) for path in _PATHS])
    observation = _flat("observation", observation, OBSERVATION_SIZE, np.float32)
    mask = _flat("mask", mask, MASK_SIZE, bool).view(np.uint8)
    action = np.empty(ACTION_SIZE, np.float32) if action is None else action
    with np.errstate(all="ignore"):
        _act(observation, mask, _own("memory", memory, MEMORY_SIZE), _own("action", action, ACTION_SIZE))
    return action


{name}_act = act


def _part(value, path):
    return _part(value[path[0]], path[1:]) if path else value


def _flat(name, value, size, dtype):
    array = np.ascontiguousarray([] if value is None else value, dtype).ravel()
    if array.size != size:
        raise ValueError("This policy's %s has %d numbers, not %d." % (name, size, array.size))
    return array


def _own(name, array, size):
    flat = _flat(name, array, size, np.float32)
    if size and not np.may_share_memory(flat, array):
        raise ValueError("%s is written to, so it must be an array like np.zeros(%d, np.float32)." % (name, size))
    return flat


def _act(observation, mask, memory, action):
{as_numpy.body(flat.listing)}


{as_numpy.constants(flat.listing)}
'''
