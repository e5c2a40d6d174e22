"""docs/reference.md is the public interface, and the manual and the examples keep to it."""

import ast
import importlib
import inspect
import pkgutil
import re

import pytest

import paceline
from paceline.common import paths
from tests.reference import PAGE, Reference

ROOT = PAGE.parents[1]
TEXT = PAGE.read_text(encoding="utf-8")
SOURCES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*.py"))]


@pytest.fixture(scope="module")
def reference():
    return Reference(TEXT)


def names_used_in(code):
    """Each in full: what the code imports from Paceline, and the attributes that it takes from those."""
    nodes, imported = list(ast.walk(ast.parse(code))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {each.asname or each.name: prefix + each.name for each in node.names}
    attributes = (ast.unparse(node).partition(".") for node in nodes if isinstance(node, ast.Attribute))
    names = {*imported.values(), *(f"{imported[first]}.{rest}" for first, _, rest in attributes if first in imported)}
    return {re.match(r"[\w.]+", name)[0] for name in names if name.partition(".")[0] == "paceline"}


def is_public(name, modules):
    parts = name.split(".")
    if any(part.startswith("_") and not part.endswith("__") for part in parts):
        return False
    if parts[1:2] == ["common"] or parts[1:2] in [[path] for path in paths.MODULES]:
        return pkgutil.resolve_name(name) is not None
    depth = max(depth for depth in range(1, len(parts) + 1) if ".".join(parts[:depth]) in modules)
    return depth == len(parts) or parts[depth] in modules[".".join(parts[:depth])].__all__


def test_the_page_lists_exactly_what_is_public(reference):
    assert reference.problems == []


def test_signatures_and_defaults_are_current(reference):
    assert reference.text == TEXT, "Run: python -m tests.reference"


def test_a_stale_page_would_be_noticed():
    stale = TEXT.replace("| `gamma` | `0.99`", "| `gamma` | `0.9`").replace("`.stop(reason", "`.stop(why")
    assert stale != TEXT
    assert Reference(stale).text == Reference(TEXT).text

    wrong = TEXT.replace("`.n_updates`", "`.updates`").replace("| `grow(", "| `shrink(").replace("| `tau` ", "| `rho` ")
    found = " ".join(Reference(wrong).problems)
    for name in ("public updates", ".n_updates", "public shrink", "paceline.grow", "setting rho", "setting tau"):
        assert name in found


def test_every_public_class_and_function_has_a_docstring(reference):
    def lacks_one(value):
        doc = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
        return not doc or doc.startswith(f"{value.__name__}(")  # a dataclass makes one up

    named = {name: x for name, x in reference.public().items() if inspect.isclass(x) or inspect.isfunction(x)}
    assert [name for name, value in named.items() if lacks_one(value)] == []


def test_the_other_packages_say_that_they_are_internal(reference):
    others = {each.name for each in pkgutil.iter_modules(paceline.__path__)} - {"common", "version", "__main__"}
    modules = [
        importlib.import_module(name) for each in others if (name := f"paceline.{each}") not in reference.modules
    ]
    assert [module.__name__ for module in modules if not (module.__doc__ or "").startswith("Internal.")] == []


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.name)
def test_the_manual_and_the_examples_use_only_public_names(source, reference):
    text = source.read_text(encoding="utf-8")
    blocks = [text] if source.suffix == ".py" else re.findall(r"^```py(?:thon)?\n(.*?)^```", text, re.S | re.M)
    names = set(re.findall(r"`(paceline(?:\.\w+)+)", text)) - {"paceline.json"}
    names = names.union(*map(names_used_in, blocks))
    assert sorted(name for name in names if not is_public(name, reference.modules)) == []


@pytest.mark.parametrize(
    "code",
    [
        "from paceline.experience import Batch",
        "from paceline.envs import make_envs",
        "import paceline; paceline.archive.write",
        "from paceline import engine as e; e.make_optimizer()",
    ],
)
def test_a_private_name_would_be_noticed(code, reference):
    assert not all(is_public(name, reference.modules) for name in names_used_in(code))
