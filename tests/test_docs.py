"""The manual's code runs, its commands parse, and its links lead somewhere."""

import re
import shlex
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

from paceline.cli import app
from tests.doc_results import CHECKS

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page, text in PAGES.items()
    for number, code in enumerate(code for language, code in FENCED.findall(text) if language == "python")
}
COMMANDS = typer.main.get_command(app).commands
OPTIONS = {
    name: {"--help", *(option for each in command.params for option in each.opts + each.secondary_opts)}
    for name, command in COMMANDS.items()
}
OPTION = re.compile(r"(?<![\w-])--[a-z][\w-]*")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def shell_lines(text):
    """An indented line continues the one before."""
    blocks = [block for language, block in FENCED.findall(text) if language in ("", "sh", "bash")]
    return [line for block in blocks for line in re.sub(r"\\?\n +", " ", block).splitlines()]


def code_spans(text):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", FENCED.sub("", text))]


def check_command(line, is_whole):
    """A whole command must parse. Of a mention or a synopsis, only the options must exist."""
    if not (call := re.search(r"(?:^|-m )paceline ([a-z]+)(.*)", line)):
        return
    name, arguments = call[1], call[2].partition(" #")[0]
    assert name in COMMANDS, line
    assert name == "run" or set(OPTION.findall(arguments)) <= OPTIONS[name], line  # its options are its program's
    if is_whole and not re.search(r"\[--|\.\.\.|--help", arguments):
        COMMANDS[name].make_context(name, shlex.split(arguments))


def anchors(text):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_gives_what_it_should(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    code, variables = EXAMPLES[name], {"__name__": "example"}
    checks = [check for piece, check in CHECKS.items() if piece in code]
    assert checks or "\nassert " in code, "Say in tests/doc_results.py what this example must come to."
    exec(compile(code, name, "exec"), variables)
    outcome = SimpleNamespace(**variables, printed=capsys.readouterr().out)
    assert all(check(outcome) for check in checks)


@each_page
def test_commands_parse(page):
    for line in shell_lines(PAGES[page]):
        check_command(line, is_whole=True)
    for span in code_spans(PAGES[page]):
        check_command(span, is_whole=False)


@pytest.mark.parametrize(
    "line", ["paceline trian ppo", "paceline train ppo --step 5", "paceline export run", "paceline play run --speed x"]
)
def test_a_wrong_command_would_be_noticed(line):
    with pytest.raises(Exception, match=r"paceline tr|Missing parameter|valid"):
        check_command(line, is_whole=True)


@each_page
def test_options_scripts_targets_and_extras_exist(page):
    texts = shell_lines(PAGES[page]) + code_spans(PAGES[page])
    code = "\n".join(texts)
    scripts = [ROOT / name for name in re.findall(r"(?<![\w/])(?:benchmarks|examples|tests)/[\w/]+\.py", code)]
    options = set().union(*OPTIONS.values(), *(OPTION.findall(each.read_text(encoding="utf-8")) for each in scripts))
    for text in texts:
        if text.startswith(("--", "python benchmarks/")):
            assert set(OPTION.findall(text)) <= options | {"--version"}, text

    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(encoding="utf-8"), re.M)
    assert set(re.findall(r"^make ([a-z][\w-]*)", code, re.M)) <= set(targets)

    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    named = re.findall(r'pip install "(?:\.|paceline)\[([\w,]+)\]', code) + re.findall(r"`(\w+)` extra\b", PAGES[page])
    assert {extra for each in named for extra in each.split(",")} <= extras.keys()


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCED.sub("", PAGES[page])):
        path = (page.parent / target).resolve() if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path.read_text(encoding="utf-8")), f"{target}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"](docs/{page.name}" not in PAGES[ROOT / "README.md"]
    ] == []
