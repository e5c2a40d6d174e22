"""Demonstrations in any form, as named columns with a row for each transition."""

import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paceline.errors import DataError, FileError, MissingExtraError, MissingFileError, suggest
from paceline.experience import Replay, Transition
from paceline.experience.situation import MASK, NEXT_MASK
from paceline.spaces import Tree, map_tree

_NAMES = {
    "observations": ("observation", "obs"),
    "actions": ("action", "acts"),
    "rewards": ("reward", "rews"),
    "next_observations": ("next_observation", "next_obs"),
    "terminated": ("terminations",),
    "truncated": ("truncations", "timeouts"),
    "dones": ("done",),
    "terminals": (),
    "episode_starts": (),
    "action_masks": (MASK,),
    "next_action_masks": (NEXT_MASK,),
}
_COLUMN_FOR = {name: column for column, others in _NAMES.items() for name in (column, *others)}
_OF_NO_USE = ("infos", "metadata", "episode_returns")


class Columns(NamedTuple):
    by_name: dict[str, Any]
    """A part of a Dict or Tuple has a name such as "observations.goal"."""
    order: np.ndarray | None = None
    """Of the rows in their episodes, if those of several envs are interleaved."""


def read_columns(data: Any) -> Columns:
    if isinstance(data, str | os.PathLike):
        data = _opened(data)
    if isinstance(data, Replay):
        slots = data.store.filled_slots()
        steps = data.store.read(slots)
        steps.truncated |= ~steps.terminated & ~data.store.continues(slots)
        data = [steps]
    if isinstance(data, Mapping):
        return Columns(_named(data))
    if hasattr(data, "iterate_episodes"):
        return Columns(_joined([*map(_of_minari_episode, data.iterate_episodes())]))
    if isinstance(data, list | tuple) and all(isinstance(each, Transition) for each in data):
        envs = np.concatenate([[], *(np.ravel(each.env_index) for each in data)])
        return Columns(_joined([*map(_of_transition, data)]), np.argsort(envs, kind="stable"))
    raise DataError(
        "Demonstrations are a Sampler's list of transitions, a Replay, a dict of arrays, an .npz file or a Minari "
        f"dataset, not {data!r:.100}."
    )


def _opened(name: Any) -> Any:
    path = Path(name)
    if not path.is_file() and re.fullmatch(r"[\w/-]+-v\d+", str(name)):
        return _minari_dataset(str(name))
    if not path.is_file():
        raise MissingFileError(f"There is no file {path}. Give an .npz, a replay's file, or a Minari dataset's id.")
    if path.suffix.lower() != ".npz":
        return Replay.load(path)
    try:
        with np.load(path) as arrays:
            return {key: arrays[key] for key in arrays if not key.lower().startswith(_OF_NO_USE)}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise FileError(
            f"{path} isn't an .npz of plain arrays ({error}). Write it with numpy.savez, and give each part of a Dict "
            "an array of its own, such as observations.goal."
        ) from None


def _minari_dataset(name: str) -> Any:
    try:
        import minari
    except ImportError as error:
        raise MissingExtraError(f"The dataset {name}", "minari") from error
    try:
        return minari.load_dataset(name, download=False)
    except FileNotFoundError:
        raise MissingFileError(f"Minari has no dataset {name} on this machine. Run: minari download {name}") from None


def _named(data: Mapping[Any, Any]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for key, value in data.items():
        head, _, path = str(key).strip().replace("/", ".", 1).partition(".")
        if head.lower() in _OF_NO_USE:
            continue
        if (column := _COLUMN_FOR.get(head.lower())) is None:
            raise DataError(f"Demonstrations have no column {key!r}. {suggest(head, _NAMES)}")
        is_nested = column.endswith(("observations", "actions"))
        for name, part in _parts(f"{column}.{path}".rstrip("."), value, is_nested).items():
            if name in columns:
                raise DataError(f"The demonstrations have {name} twice, once as {key!r}. Leave one out.")
            columns[name] = part
    return columns


def _parts(name: str, tree: Tree, is_nested: bool = True) -> dict[str, Any]:
    if is_nested and isinstance(tree, list) and tree and all(isinstance(row, Mapping) for row in tree):
        tree = {key: [row.get(key) for row in tree] for key in tree[0]}
    if not (is_nested and isinstance(tree, Mapping | tuple)):
        return {name: tree}
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {path: x for key, part in items for path, x in _parts(f"{name}.{key}", part).items()}


def _of_transition(step: Transition) -> dict[str, Any]:
    columns = {key: x for key, x in (vars(step) | step.extras).items() if key in _COLUMN_FOR}
    return _named(columns if np.ndim(step.reward) else map_tree(lambda x: np.asarray(x)[None], columns))


def _of_minari_episode(episode: Any) -> dict[str, Any]:
    """It has one more observation than steps."""
    columns = {name: getattr(episode, name) for name in ("actions", "rewards", "terminations")}
    columns["truncated"] = np.arange(1, len(episode.rewards) + 1) == len(episode.rewards)
    for name, tree in {"observations": episode.observations, "action_masks": (episode.infos or {}).get(MASK)}.items():
        if tree is not None:
            columns |= {name: map_tree(lambda x: x[:-1], tree), f"next_{name}": map_tree(lambda x: x[1:], tree)}
    return _named(columns)


def _joined(pieces: list[dict[str, Any]]) -> dict[str, Any]:
    if not pieces:
        raise DataError("The demonstrations are empty.")
    shapes, row = {name: np.shape(x)[1:] for name, x in pieces[0].items()}, 0
    for piece in pieces:
        if (own := {name: np.shape(x)[1:] for name, x in piece.items()}) != shapes:
            raise DataError(f"Row {row} has the parts {own}, and row 0 has {shapes}. Give data of one env.")
        row += len(piece["rewards"])
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in shapes}
