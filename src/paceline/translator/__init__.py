"""Internal. Compiles ordinary Python, specialised on live objects, to machine code that does just what Python does.

It knows nothing of environments or of learning. docs/translator.md says how it works.
"""

import importlib
import pkgutil

from paceline.translator import library, rules, runtime, syntax
from paceline.translator.machine import Machine
from paceline.translator.program import Cause, NotCompiled, Site
from paceline.translator.rules.arrays import write_output
from paceline.translator.rules.chores import in_python
from paceline.translator.snapshots import Snapshot, are_close
from paceline.translator.source import LIBRARY_FOLDERS

for _package in (rules, syntax, runtime, library):  # each module registers its rules
    for _module in pkgutil.iter_modules(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(_module.name)

__all__ = [
    "LIBRARY_FOLDERS",
    "Cause",
    "Machine",
    "NotCompiled",
    "Site",
    "Snapshot",
    "are_close",
    "in_python",
    "write_output",
]
