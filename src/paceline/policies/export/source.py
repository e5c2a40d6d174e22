"""A policy as source code: C with a header, or a Python module."""

import ctypes
import re
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from paceline import archive
from paceline.errors import FileError
from paceline.policies.export import checking, templates
from paceline.policies.export.flattening import FlatFunction
from paceline.policies.policy import Policy

Act = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], Any]
"""Takes the generated function's four arguments."""


def export(policy: Policy, path: Path) -> dict[str, Any]:
    if not re.fullmatch(r"[A-Za-z][\w.-]*", path.stem, re.ASCII):
        raise FileError(
            f"Functions are named after {path}, so start it with a letter, and use only ASCII and no spaces."
        )
    name, header, is_c = re.sub(r"\W", "_", path.stem), path.with_suffix(".h"), path.suffix.lower() == ".c"
    for file in (path, header) if is_c else (path,):
        _require_replaceable(file)
    flat = FlatFunction.of(policy)
    texts = {path: templates.python_module(flat, name)}
    exec(texts[path], module := dict[str, Any]())
    checking.check(policy, by_rows(module["act"], flat), "generated code")
    checked = "NumPy"
    if is_c:
        texts = {header: templates.c_header(flat, name), path: templates.c_source(flat, name, header.name)}
        checked = "C" if _check_compiled(policy, flat, name, texts) else checked
    for file, text in texts.items():
        with archive.atomic_writer(file) as stream:
            stream.write(text.encode())
    return {
        "format_version": templates.FORMAT_VERSION,
        "policy": type(policy).__name__,
        "files": [str(file) for file in texts],
        "function": f"{name}_act",
        "checked_as": checked,
        **flat.description(),
    }


def _require_replaceable(file: Path) -> None:
    if file.exists():
        with file.open("rb") as stream:
            first_line = stream.readline(200)
        if first_line and templates.SIGNATURE.encode() not in first_line:
            raise FileError(f"{file} already exists and isn't an exported policy. Choose another name, or remove it.")


def by_rows(act: Act, flat: FlatFunction) -> checking.Exported:
    memories = np.zeros((checking.ROWS, flat.sizes["memory"]), np.float32)

    def exported(parts: list[np.ndarray], masks: np.ndarray | None) -> list[np.ndarray]:
        observations = np.hstack([part.reshape(checking.ROWS, -1) for part in parts]).astype(np.float32, order="C")
        flags = np.zeros((checking.ROWS, 0), np.uint8) if masks is None else masks.astype(np.uint8, order="C")
        actions = np.zeros((checking.ROWS, flat.sizes["action"]), np.float32)
        for row in zip(observations, flags, memories, actions, strict=True):
            act(*row)
        return np.split(actions, [part.offset for part in flat.action[1:]], axis=1)

    return exported


def in_library(file: Path, name: str) -> Act:
    function = getattr(ctypes.CDLL(str(file)), f"{name}_act")
    function.restype = None
    return lambda *arrays: function(*(ctypes.c_void_p(each.ctypes.data if each.size else None) for each in arrays))


def _check_compiled(policy: Policy, flat: FlatFunction, name: str, texts: dict[Path, str]) -> bool:
    """Gives whether there was a compiler to do it with."""
    if (compiler := shutil.which("cc")) is None:
        return False
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for file, text in texts.items():
            (last := Path(folder, file.name)).write_text(text)
        library, options = Path(folder, "policy.so"), f"-std=c99 -shared -fPIC -D{name.upper()}_SCRATCH=static -x c"
        try:
            subprocess.run([compiler, *options.split(), last, "-o", library, "-lm"], check=True, capture_output=True)
            act = in_library(library, name)
        except (OSError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", b"").decode(errors="replace")[:300] or error
            warnings.warn(f"The C was checked only in its NumPy form, since {compiler} failed: {cause}", stacklevel=1)
            return False
        checking.check(policy, by_rows(act, flat), "compiled C")
    return True
