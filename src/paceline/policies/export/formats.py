"""`Policy.export`: the file's name chooses the format."""

import os
from pathlib import Path
from typing import Any

from paceline.errors import FileError, SettingError
from paceline.policies.export import onnx, source
from paceline.policies.export.wrapper_statistics import with_statistics
from paceline.policies.policy import Policy


def export(policy: Policy, file: str | os.PathLike[str], deterministic: bool, stats: Any) -> dict[str, Any]:
    path = Path(file)
    suffix = path.suffix.lower()
    if suffix not in (".onnx", ".c", ".py") or path.is_dir():  # nor can it replace the model that it came from
        raise FileError(f"{path} can't be the exported file. Give a file's name that ends in .onnx, .c or .py.")
    if suffix == ".onnx":
        return onnx.export(with_statistics(policy, stats), path, deterministic)
    if not deterministic:
        raise SettingError(f"A {suffix} file gives only the deterministic action. To sample actions, export to .onnx.")
    return source.export(with_statistics(policy, stats), path)
