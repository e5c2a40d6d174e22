"""MuJoCo: the arrays of a model and its data, and the functions of its C library that step them."""

import ctypes
import functools
import operator
import struct
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from mujoco import MjData, MjModel, MjOption

from paceline.translator.calls import rule
from paceline.translator.code import Code
from paceline.translator.exporting import ForeignMemory
from paceline.translator.program import implements, link_c
from paceline.translator.rules.arrays import data_of
from paceline.translator.rules.objects import make
from paceline.translator.rules.primitives import call_c, remember
from paceline.translator.survey import ADMITS, FIELDS, MEMORY

_FUNCTIONS = ("mj_step", "mj_step1", "mj_step2", "mj_forward", "mj_kinematics", "mj_resetData", "mj_rnePostConstraint")
_CALLBACKS = [getattr(mujoco, name) for name in dir(mujoco) if name.startswith("get_mjcb_") and "time" not in name]
_MODEL = MjModel.from_xml_string("<mujoco><worldbody><body><joint/><geom size='1'/></body></worldbody></mujoco>")
_DATA = MjData(_MODEL)


def _buffer(data: Any) -> np.ndarray:
    """All arrays of a fixed size lie in one block, which starts with `qpos`."""
    return np.asarray(ForeignMemory(data, data.qpos.ctypes.data, "u1", [data.nbuffer]))


@functools.cache
def _time_offset() -> int:
    (probe := MjData(_MODEL)).time = number = 0.123456789
    mark = struct.pack("d", number)
    return next(at for at in range(0, 2**22, 8) if ctypes.string_at(probe._address + at, 8) == mark)


def _getters(sample: Any, is_wanted: Any) -> dict[str, Any]:
    names = [name for name, member in vars(type(sample)).items() if isinstance(member, property) and name[0] != "_"]
    return {name: operator.attrgetter(name) for name in names if is_wanted(name, getattr(sample, name))}


def _names(data: Any, kind: str) -> tuple[str, ...]:
    model = data.model
    return tuple(getattr(model, kind)(i).name for i in range(getattr(model, f"n{kind}")))


# What lies in the arena, such as contacts, moves from step to step. Those arrays have no memory before the first.
_ARENAS = ("efc_", "iefc_", "island_", "map_", "dof_island", "tendon_efc", "tree_island", "iM", "iLD", "iacc", "ifrc")
_ADDRESS = {"_address": operator.attrgetter("_address")}
FIELDS[MjOption] = _getters(_MODEL.opt, lambda _, value: isinstance(value, int | float | np.ndarray))
FIELDS[MjModel] = _ADDRESS | _getters(_MODEL, lambda _, value: isinstance(value, int | np.ndarray | MjOption))
FIELDS[MjData] = _ADDRESS | {
    **_getters(_DATA, lambda name, value: isinstance(value, np.ndarray) and not name.startswith(_ARENAS)),
    **{f"_{kind}_names": functools.partial(_names, kind=kind) for kind in ("body", "site")},
    "_buffer": _buffer,
    "_time": lambda data: np.asarray(ForeignMemory(data, data._address + _time_offset(), "f8", [1])),
}
MEMORY[MjData] = ("_buffer", "_time")
ADMITS[MjData] = lambda data: data.qpos.size > 0 and not any(get() for get in _CALLBACKS)
implements(MjData.time)(lambda data: float(data._time[0]))


@rule()
def _is_heavy(code: Code) -> None:
    code.program.is_heavy = True


def _in_c(name: str) -> Any:
    def function(m: Any, d: Any, nstep: int = 1) -> None:
        _is_heavy()
        remember(data_of(d._buffer), len(d._buffer))
        remember(data_of(d._time), 8)
        for _ in range(nstep):
            call_c(name, None, m._address, d._address)

    return function


for _file in sorted(Path(mujoco.__file__).parent.glob("libmujoco.*"))[:1]:
    link_c(ctypes.CDLL(str(_file)), "", *_FUNCTIONS)
    for _name in _FUNCTIONS:
        implements(getattr(mujoco, _name))(_in_c(_name))


class Part:
    """What `data.body(name)` or `data.site(name)` gives."""


def _number(names: Any, key: Any) -> Any:
    return names.index(key) if isinstance(key, str) else range(len(names))[key]


@implements(MjData.body.__func__)
def body(data: Any, key: Any) -> Any:
    i = _number(data._body_names, key)
    return make(Part, id=i, xpos=data.xpos[i], xquat=data.xquat[i], xmat=data.xmat[i], xipos=data.xipos[i])


@implements(MjData.site.__func__)
def site(data: Any, key: Any) -> Any:
    i = _number(data._site_names, key)
    return make(Part, id=i, xpos=data.site_xpos[i], xmat=data.site_xmat[i])
