"""SB3's helpers for files. Reading runs no code from a file, and nothing here writes a pickle."""

import functools
import os
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from paceline import archive
from paceline.common.paths import submodule_getter
from paceline.common.utils import get_device
from paceline.errors import FileError, SettingError
from paceline.policies import recipes
from paceline.reporting.system import get_system_info
from paceline.spaces import rebuild

__getattr__ = submodule_getter(__name__)


def recursive_getattr(obj: Any, attr: str, *default: Any) -> Any:
    """Of a dotted name."""
    return functools.reduce(lambda holder, name: getattr(holder, name, *default), attr.split("."), obj)


def recursive_setattr(obj: Any, attr: str, val: Any) -> None:
    path, _, name = attr.rpartition(".")
    setattr(recursive_getattr(obj, path) if path else obj, name, val)


def open_path(path: archive.File, mode: str, verbose: int = 0, suffix: str | None = None) -> IO[bytes]:
    """A binary stream. `suffix` is added to a path that is written and has none, or is read and isn't there."""
    if mode.lower() not in ("r", "w", "read", "write"):
        raise SettingError(f"mode must be 'r' or 'w', not {mode!r}.")
    if not isinstance(path, str | os.PathLike):
        return path
    file, writes = Path(path), mode.lower().startswith("w")
    if suffix and not (file.suffix if writes else file.exists()):
        file = Path(f"{file}.{suffix}")
    if writes:
        file.parent.mkdir(parents=True, exist_ok=True)
    return file.open("wb" if writes else "rb")


def load_from_zip_file(
    load_path: archive.File,
    load_data: bool = True,
    custom_objects: dict[str, Any] | None = None,
    device: Any = "auto",
    verbose: int = 0,
    print_system_info: bool = False,
) -> tuple[dict[str, Any] | None, dict[str, Any], dict[str, Any]]:
    """A model file's settings and attributes, the state dicts of its parts, and its other trained tensors.

    The file may be Paceline's or SB3's. No class has to be defined: a setting that needs one is left out.
    """
    if print_system_info:
        get_system_info()
    with archive.reading(load_path, "model", "checkpoint") as content:

        def tensors(arrays: dict[str, Any]) -> dict[str, torch.Tensor]:
            return {name: torch.tensor(np.asarray(x), device=get_device(device)) for name, x in arrays.items()}

        parameters = {"policy": tensors(content["policy"]["weights"])}
        parameters |= {name_of_optimizer(name): _optimizer_state(content, name) for name in content["optimizers"]}
        parameters |= recipes.decode(content.get("sb3_parameters", {}))
        return _data(content, custom_objects or {}) if load_data else None, parameters, tensors(content["variables"])


def name_of_optimizer(name: str) -> str:
    """SB3's, from ours."""
    return "ent_coef_optimizer" if name == "ent_coef" else f"{name}.optimizer"


def _optimizer_state(content: dict[str, Any], name: str) -> dict[str, Any]:
    """A file has it by the parameters' names, and PyTorch by their positions."""
    states, layout = content["optimizers"][name], content.get("optimizer_layouts", {}).get(name)
    named = [label for label in (*content["policy"]["weights"], *content["variables"]) if label in states]
    groups = recipes.decode(layout["groups"]) if layout else [{"params": named}]
    positions = {label: i for i, label in enumerate(label for group in groups for label in group["params"])}
    return {
        "state": {positions[label]: recipes.decode(state) for label, state in states.items() if label in positions},
        "param_groups": [group | {"params": [positions[label] for label in group["params"]]} for group in groups],
    }


def _data(content: dict[str, Any], custom_objects: dict[str, Any]) -> dict[str, Any]:
    data: dict[str, Any] = {name: rebuild(content[name]) for name in ("observation_space", "action_space")}
    data |= {
        "num_timesteps": content["tally"]["steps"],
        "n_envs": content["n_envs"],
        "_n_updates": content["n_updates"],
    }
    attributes = content.get("attributes", {}).items()
    plain = {name: each["value"] for name, each in attributes if each.get("type") == "encoded"}
    for name, value in (content["settings"] | plain | {"policy_class": content["policy_choice"]}).items():
        try:
            data[name] = recipes.decode(value, name)
        except FileError:
            continue
    data["policy_kwargs"] = data.get("policy_kwargs") or {}
    return data | {name: value for name, value in custom_objects.items() if name in data}
