"""Has `import stable_baselines3` and `import sb3_contrib` give Paceline.

It works through the search path, because that is what every kind of child process inherits.
"""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from paceline.errors import SettingError

PACKAGES = ("stable_baselines3", "sb3_contrib")
VERSION = "2.9.0"
"""Of the interface that they get. Libraries compare it."""
_FOLDER = str(Path(__file__).with_name("redirects"))


def patch_sb3() -> None:
    """From now on, SB3's and sb3-contrib's imports give Paceline, also in the processes that this one starts."""
    for name in PACKAGES:
        if (module := sys.modules.get(name)) and Path(getattr(module, "__file__", None) or "").parent != Path(_FOLDER):
            raise SettingError(
                f"{name} has been imported already, and what uses it would go on doing so. "
                "Restart Python, and call patch_sb3() before any other import."
            )
    sys.path[:] = [_FOLDER, *(each for each in sys.path if each != _FOLDER)]
    os.environ["PYTHONPATH"] = _search_path()


def environment_for(first_folder: Path) -> dict[str, str]:
    """The variables for a patched Python, which will look for modules in `first_folder` before anywhere else."""
    for name in PACKAGES:
        if (own := PathFinder.find_spec(name, [str(first_folder)])) and own.origin:
            raise SettingError(f"Python would import {own.origin} in place of Paceline. Move or rename that copy.")
    return {**os.environ, "PYTHONPATH": _search_path()}


def _search_path() -> str:
    others = (each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each and each != _FOLDER)
    return os.pathsep.join([_FOLDER, *others])


def redirect(package: str) -> None:
    """Makes a module of `redirects`, which is being imported, a package with Paceline's names and modules."""
    ours = sys.modules["paceline"]
    vars(sys.modules[package]).update(__path__=[], __version__=VERSION, __all__=ours.__all__)
    vars(sys.modules[package]).update(__getattr__=ours.__getattr__, __dir__=ours.__dir__)
    if _Importer not in sys.meta_path:
        sys.meta_path.insert(0, _Importer)


class _Importer:
    """Gives each of our modules a second name, so that no class exists twice."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package not in PACKAGES or not rest or not importlib.util.find_spec(ours := f"paceline.{rest}"):
            return None
        return ModuleSpec(name, cls, loader_state=ours)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        pass

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)  # type: ignore[union-attr]
