"""A YAML, TOML or JSON file as plain data. Nothing in it is run, and nothing is silently dropped."""

import json
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from paceline.errors import FileError, MissingFileError

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 256 * 1024, 20, 100_000
MAX_KEY_LENGTH, MAX_INT_BITS = 1000, 1000
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_YAML = "tag:yaml.org,2002:"
_ORDERED_DICT = f"{_YAML}python/object/apply:collections.OrderedDict"
_TOML_TEXT_OR_COMMENT = re.compile(
    r'''"""(?:\\.|[^\\])*?(?:"{3,5}|\\?\Z)|'{3}.*?(?:'{3,5}|\Z)|"(?:\\.|[^"\\\n])*"?|'[^'\n]*'?|#[^\n]*''', re.DOTALL
)


def read(path: Path) -> Any:
    """The file's name says its format."""
    parse = _PARSERS.get(path.suffix.lower())
    if not path.is_file():
        raise MissingFileError(f"There is no settings file {path}.")
    if parse is None:
        raise FileError(f"{path} can't be read as settings. Its name must end in {', '.join(_PARSERS)}.")
    with path.open("rb") as file:
        data, lines = file.read(MAX_BYTES + 1), []
    try:
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 1024} KiB")
        lines = re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data)).replace("\xa0", " "))
        content = parse("\n".join(lines))
        _require_small(content)
        return content
    except RecursionError:
        reason = _TOO_DEEP
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        reason = f"line {line} is not UTF-8. Save the file as UTF-8"
    except yaml.MarkedYAMLError as error:
        reason = f"line {error.problem_mark.line + 1 if error.problem_mark else 1}: {error.problem}"
    except (ValueError, yaml.YAMLError) as error:
        reason = " ".join(str(error).split())
    numbers = [int(number) for number in re.findall(r"\bline (\d{1,6})", reason)]
    quoted = f" That line is {lines[numbers[0] - 1][:100]!r}." if numbers and 0 < numbers[0] <= len(lines) else ""
    raise FileError(f"{path} can't be read: {reason:.300}.{quoted}")


def _require_small(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, int) and value.bit_length() > MAX_INT_BITS:
        raise ValueError("it has a number of over 300 digits")
    if isinstance(value, dict):
        if any(len(str(key)) > MAX_KEY_LENGTH for key in value):
            raise ValueError(f"it has a key of over {MAX_KEY_LENGTH:,} characters")
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        _require_small(item, depth + 1)


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"{key!r} is given twice")
        result[key] = value
    return result


class _Loader(yaml.SafeLoader):
    """Reads numbers as YAML 1.2 does. PyYAML alone takes 3e-4 for text, 010 for 8, and 1:30 for 90."""

    def fetch_flow_collection_start(self, *arguments: Any) -> None:
        if self.flow_level > MAX_DEPTH:  # the scanner's time grows with the square of the open brackets
            raise RecursionError
        super().fetch_flow_collection_start(*arguments)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if re.fullmatch(r"[-+]?\d[\d_]*", value):
            return f"{_YAML}int"
        if re.fullmatch(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?", value):
            return f"{_YAML}float"
        return f"{_YAML}str" if tag == f"{_YAML}timestamp" or ":" in value else tag


class _YamlReader:
    """Builds values from PyYAML's nodes. Each use of an alias is a copy, and counts towards the limits."""

    def __init__(self, text: str) -> None:
        self._loader, self._count, self._characters = _Loader(text), 0, 0

    def read(self) -> Any:
        root = self._loader.get_single_node()
        return root and self._value(root)

    def _value(self, node: Any) -> Any:
        self._count += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self._count > MAX_VALUES:
            raise ValueError(f"with its aliases written out it has more than {MAX_VALUES:,} values")
        if self._characters > MAX_BYTES:
            raise ValueError(f"with its aliases written out it is larger than {MAX_BYTES // 1024} KiB")
        match node, node.tag.removeprefix(_YAML):
            case yaml.MappingNode(), "map":
                return self._mapping(node.value)
            case yaml.SequenceNode(), "seq":
                return [self._value(item) for item in node.value]
            case yaml.SequenceNode(), "python/tuple":
                return tuple(self._value(item) for item in node.value)
            case yaml.SequenceNode(value=[yaml.SequenceNode(value=pairs)]), _ if node.tag == _ORDERED_DICT and all(
                isinstance(pair, yaml.SequenceNode) and len(pair.value) == 2 for pair in pairs
            ):
                return self._mapping(pair.value for pair in pairs)
            case yaml.ScalarNode(), "str" | "int" | "float" | "bool" | "null" as kind:
                return self._scalar(node, kind)
            case yaml.ScalarNode(), tag if tag.startswith("python/name:"):
                return tag.removeprefix("python/name:")
        raise _at(node, f"the tag {node.tag.replace(_YAML, '!!')} isn't plain data")

    def _scalar(self, node: Any, kind: str) -> Any:
        try:
            is_decimal = kind == "int" and node.value.lstrip("+-").isdigit()
            return int(node.value) if is_decimal else self._loader.construct_object(node)
        except (ValueError, LookupError):
            raise _at(node, f"{node.value[:40]!r} is no {kind}") from None

    def _mapping(self, pairs: Iterable[Any]) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        for key_node, value_node in pairs:
            if key_node.tag == f"{_YAML}merge":
                sources = self._value(value_node)
                for source in sources if isinstance(sources, list) else [sources]:
                    if not isinstance(source, dict):
                        raise _at(key_node, "<< needs a mapping, such as *defaults")
                    merged = source | merged
            elif not isinstance(key_node, yaml.ScalarNode):
                raise _at(key_node, "a key must be a word or a number")
            elif (key := self._value(key_node)) in own:
                raise _at(key_node, f"{key!r} is given twice")
            else:
                own[key] = self._value(value_node)
        return merged | own


def _at(node: yaml.Node, problem: str) -> Exception:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _yaml(text: str) -> Any:
    return _YamlReader(text).read()


def _toml(text: str) -> Any:
    """The parser's time and memory grow with the square of a key's dots, so they are counted first."""
    if any(part.count(".") > MAX_DEPTH for part in re.split(r"[=,\n]", _TOML_TEXT_OR_COMMENT.sub("", text))):
        raise RecursionError
    return tomllib.loads(text)


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".yml": _yaml,
    ".yaml": _yaml,
    ".toml": _toml,
    ".json": lambda text: json.loads(text, object_pairs_hook=_without_repeats),
}
