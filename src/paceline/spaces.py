"""Internal. Any Gymnasium space as named arrays, and as plain data for a file."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from paceline.errors import SpaceError

Tree = Any
"""Arrays or tensors, nested in dicts and tuples as their space is."""

MAX_NESTING = 16
_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Layout:
    """The leaves of a space in a fixed order, each under a name such as `observation.goal`."""

    def __init__(self, space: Space, name: str) -> None:
        self.space = space
        self.paths: list[tuple[str, tuple[Any, ...]]] = []
        self.categories: dict[str, tuple[Any, Any]] = {}
        self.leaves: dict[str, Any] = {}
        for path, leaf in _walk(space, name, ()):
            key = ".".join([name, *map(str, path)])
            if key in self.leaves:
                raise SpaceError(f"Two parts of the {name} space would both be called {key}. Rename a key.")
            self.paths.append((key, path))
            self.leaves[key] = leaf
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                self.categories[key] = leaf.start, np.add(leaf.start, category_counts(leaf), dtype=np.int64)

    def allocate(self, *batch: int) -> Tree:
        return self.nest(np.zeros((*batch, *leaf.shape), leaf.dtype) for leaf in self.leaves.values())

    def lowest(self, *batch: int) -> Tree:
        """Zeros, except that a discrete part has its first value."""
        leaves = self.leaves.values()
        return self.nest(np.full((*batch, *x.shape), getattr(x, "start", 0), x.dtype) for x in leaves)

    def flatten(self, tree: Tree) -> list[Any]:
        parts = []
        for name, path in self.paths:
            part = tree
            try:
                for key in path:
                    part = part[key]
            except (KeyError, IndexError, TypeError):
                raise SpaceError(f"{name} is missing from a value of the space {self.space}.") from None
            parts.append(part)
        return parts

    def nest(self, parts: Iterable[Any]) -> Tree:
        return _nest(self.space, iter(parts))

    def copy(self, target: Tree, source: Tree) -> None:
        for array, part in zip(self.flatten(target), self.flatten(source), strict=True):
            array[...] = part

    def require_known_categories(self, name: str, array: np.ndarray, source: str = "") -> None:
        if (bounds := self.categories.get(name)) is None:
            return
        low, end = bounds
        if not (((array >= low) & (array < end)).all() if array.ndim else low <= array.item() < end):
            given = f"{source} gave {name}" if source else name
            raise SpaceError(f"{given} = {array}, which is outside its space, {self.leaves[name]}.")

    def as_batch(self, value: Tree) -> tuple[Tree, bool]:
        """`value` as arrays with a leading batch dimension, and whether it had one already."""
        arrays = []
        sizes: set[int | None] = set()
        for (name, leaf), part in zip(self.leaves.items(), self.flatten(value), strict=True):
            try:
                array = np.asarray(part, leaf.dtype)
            except (TypeError, ValueError) as error:
                raise SpaceError(f"{name} must be an array of shape {leaf.shape}, not {part!r:.100}.") from error
            if array.shape == leaf.shape:
                array = array[None]
                sizes.add(None)
            elif array.shape[1:] == leaf.shape:
                sizes.add(len(array))
            else:
                raise SpaceError(f"{name} has shape {array.shape}, not {leaf.shape} or a batch of that.")
            self.require_known_categories(name, array)
            arrays.append(array)
        if len(sizes) > 1:
            raise SpaceError(f"The parts of a value have different batch sizes: {[a.shape for a in arrays]}.")
        return self.nest(arrays), sizes != {None}


def _walk(space: Space, name: str, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Space]]:
    if len(path) > MAX_NESTING:
        raise SpaceError(f"The {name} space is nested more than {MAX_NESTING} deep.")
    if isinstance(space, _LEAVES):
        yield path, space
    elif isinstance(space, spaces.Dict | spaces.Tuple) and len(space):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _walk(part, name, (*path, key))
    else:
        raise SpaceError(
            f"The {'.'.join([name, *map(str, path)])} space {space!r} isn't supported. Use Gymnasium's Box, "
            "Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
        )


def _nest(space: Space, parts: Iterator[Any]) -> Tree:
    if isinstance(space, _LEAVES):
        return next(parts)
    if isinstance(space, spaces.Dict):
        return {key: _nest(part, parts) for key, part in space.items()}
    return tuple(_nest(part, parts) for part in space)  # type: ignore[attr-defined]


def map_tree(function: Callable[[Any], Any], tree: Tree) -> Tree:
    if isinstance(tree, dict):
        return {key: map_tree(function, part) for key, part in tree.items()}
    return tuple(map_tree(function, part) for part in tree) if isinstance(tree, tuple) else function(tree)


def category_counts(space: spaces.Discrete | spaces.MultiDiscrete) -> Any:
    return space.n if isinstance(space, spaces.Discrete) else space.nvec


def bounds_of(leaf: Any) -> tuple[Any, Any]:
    """Its lowest and highest values."""
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return leaf.start, leaf.start + (category_counts(leaf) - 1)
    return getattr(leaf, "low", 0), getattr(leaf, "high", 1)  # a MultiBinary states none


def choice_counts(leaf: Space) -> list[int]:
    """How many values each discrete component can take. A Box has no such components."""
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return np.ravel(category_counts(leaf)).tolist()
    return [2] * int(np.prod(leaf.shape)) if isinstance(leaf, spaces.MultiBinary) else []


def is_image(space: Space) -> bool:
    """SB3's rule: three dimensions of uint8 over the whole range."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or space.dtype != np.uint8:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def is_channels_last(space: Any) -> bool:
    return is_image(space) and int(np.argmin(space.shape)) != 0


def turned(images: np.ndarray, leaf: Any) -> np.ndarray:
    """A view with the channels where `leaf` has them, if that is an image and they are at the other end."""
    if not is_image(leaf) or images.ndim < 3:
        return images
    options = [images, np.moveaxis(images, -1, -3), np.moveaxis(images, -3, -1)]
    return next((each for each in options if each.shape[-3:] == leaf.shape), images)


def tile_images(images_nhwc: Sequence[Any]) -> np.ndarray:
    """Pictures of one size, row by row in a grid that is nearly square."""
    height, width, channels = np.shape(images_nhwc[0])
    rows = math.ceil(math.sqrt(len(images_nhwc)))
    columns = math.ceil(len(images_nhwc) / rows)
    grid = np.zeros_like(images_nhwc[0], shape=(rows, height, columns, width, channels))
    for i, image in enumerate(images_nhwc):
        grid[i // columns, :, i % columns] = image
    return grid.reshape(rows * height, columns * width, channels)


def in_image_layout(space: Any, model: Any) -> Any:
    """`space`, with the channels of each image where `model` has them."""
    if isinstance(space, spaces.Dict) and isinstance(model, spaces.Dict):
        return spaces.Dict([(key, in_image_layout(part, model.spaces.get(key))) for key, part in space.items()])
    return model if is_image(space) and turned(space.low, model).shape != space.shape else space


def require_same(kind: str, found: Space, expected: Space) -> None:
    if found != expected and _with_infinities(found) != _with_infinities(expected):
        raise SpaceError(f"The {kind} space is {found}, but {expected} is needed.")


def _with_infinities(space: Any) -> Any:
    """For "no bound", Gym's envs had the largest float32 where Gymnasium's have infinity."""
    if isinstance(space, spaces.Dict):
        return {key: _with_infinities(part) for key, part in space.items()}
    if not isinstance(space, spaces.Box) or space.low.dtype.kind != "f":
        return space
    largest = np.finfo(np.float32).max
    low, high = np.where(space.low <= -largest, -np.inf, space.low), np.where(space.high >= largest, np.inf, space.high)
    return spaces.Box(low, high, dtype=space.low.dtype.type)


def describe(space: Any) -> dict[str, Any]:
    """Plain data and arrays from which `rebuild` makes an equal space."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [[key, describe(part)] for key, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [describe(part) for part in space]}
    if isinstance(space, spaces.Box):
        return {"type": "Box", "low": space.low, "high": space.high}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
    return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}


def rebuild(data: dict[str, Any]) -> Space:
    match data["type"]:
        case "Dict":
            return spaces.Dict([(key, rebuild(part)) for key, part in data["parts"]])
        case "Tuple":
            return spaces.Tuple([rebuild(part) for part in data["parts"]])
        case "Box":
            return spaces.Box(data["low"], data["high"], data["low"].shape, data["low"].dtype)
        case "Discrete":
            dtype = {} if data["dtype"] == "int64" else {"dtype": data["dtype"]}  # older Gymnasium has no choice
            return spaces.Discrete(data["n"], start=data["start"], **dtype)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], data["nvec"].dtype, start=data["start"])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
    raise KeyError(f"a known kind of space, not {data['type']!r}")
