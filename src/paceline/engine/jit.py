"""Compiles a Numba function once per installation, and loads it from a cache afterwards."""

import contextlib
import functools
import hashlib
import importlib
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from paceline.cache import cache_root
from paceline.errors import SettingError

_LOCK_SECONDS = 300


class Compiling:
    """The time that this process has spent on making machine code, and on loading Numba's from the cache."""

    seconds = 0.0
    _has_said_so = False

    @classmethod
    @contextlib.contextmanager
    def timed(cls) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            cls.seconds += time.perf_counter() - start

    @classmethod
    def announce(cls, folder: Path | None) -> None:
        if not cls._has_said_so:
            keep = f"once, into {folder}" if folder else "without a cache: set PACELINE_CACHE_DIR"
            print(f"paceline: compiling kernels {keep} ...", file=sys.stderr, flush=True)
        cls._has_said_so = True


def compiled(function: Callable[..., Any], signature: str, nogil: bool = True) -> Callable[..., Any]:
    """The machine code of `function`, which allocates nothing, and with `nogil` releases the GIL.

    The result checks no types: callers must pass exactly what `signature` says.
    """
    import filelock
    from numba import config

    if config.DISABLE_JIT:
        raise SettingError(
            "Paceline's kernels need Numba's compiler. Unset the environment variable NUMBA_DISABLE_JIT."
        )
    build = functools.partial(_build, function, signature, nogil=nogil)
    root = cache_root()
    if root is None:
        return build(None)
    folder = root / f"{function.__name__}-{source_digest(function)}"
    with contextlib.ExitStack() as stack:
        # The lock only saves a second process the work: Numba's own writes are atomic.
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(filelock.FileLock(f"{folder}.lock", timeout=_LOCK_SECONDS))
        if folder.exists():
            with contextlib.suppress(Exception):  # a damaged cache can raise anything; a true fault shows again below
                return build(folder)
            shutil.rmtree(folder, ignore_errors=True)
        try:
            return build(folder)
        except OSError:  # such as a full disk
            shutil.rmtree(folder, ignore_errors=True)
            return build(None)


def _build(function: Callable[..., Any], signature: str, folder: Path | None, nogil: bool) -> Any:
    import numba
    from numba.core import event

    with _numba_cache_in(folder):
        dispatcher = numba.njit(
            cache=folder is not None, nogil=nogil, error_model="numpy", no_cfunc_wrapper=True, _nrt=False
        )(function)

    class Announcer(event.Listener):
        def on_start(self, _: Any) -> None:
            Compiling.announce(folder and folder.parent)

        def on_end(self, _: Any) -> None:
            pass

    with event.install_listener("numba:compile", Announcer()), Compiling.timed():
        entry_point = dispatcher.compile(signature)
    (_COMPILATIONS[entry_point],) = dispatcher.overloads.values()
    return entry_point


_COMPILATIONS: dict[Callable[..., Any], Any] = {}  # they own the machine code behind the entry points


@functools.cache
def address_of(entry_point: Callable[..., Any]) -> int:
    """By which other compiled code can `call` a result of `compiled` that takes only int64 arguments."""
    compilation = _COMPILATIONS[entry_point]
    return compilation.library.get_pointer_to_function(compilation.fndesc.llvm_func_name)


def fill_cache() -> Path:
    """Imports each of the package's modules that calls `compiled`. Gives the cache's folder."""
    root, named = cache_root(), os.environ.get("PACELINE_CACHE_DIR")
    if root is None or (named and root != Path(named)):
        raise SettingError(f"Can't write to {named or 'a cache'}. Set PACELINE_CACHE_DIR to a folder that you own.")
    package = Path(__file__).parents[1]
    for file in sorted(package.rglob("*.py")):
        if re.search(r"^from paceline.engine.jit import .*\bcompiled\b", file.read_text(encoding="utf-8"), re.M):
            importlib.import_module(".".join(file.relative_to(package.parent).with_suffix("").parts))
    return root


@contextlib.contextmanager
def _numba_cache_in(folder: Path | None) -> Iterator[None]:
    from numba.core import config

    previous = config.CACHE_DIR
    config.CACHE_DIR = str(folder or previous)
    try:
        yield
    finally:
        config.CACHE_DIR = previous


def source_digest(function: Callable[..., Any]) -> str:
    """Numba notices edits to one file only, so the folder's name covers all that the function may call."""
    digest = hashlib.sha256()
    engine = Path(__file__).parent
    neighbours = Path(function.__code__.co_filename).parent.glob("*.py")
    for source in sorted({*neighbours, *engine.glob("kernels/*.py"), engine / "codes.py"}):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
