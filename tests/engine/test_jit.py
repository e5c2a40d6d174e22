"""The one-off build of kernels, and their cache."""

import contextlib
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import platformdirs
import pytest
import torch

from paceline import PacelineError
from paceline.cli import app
from paceline.engine import jit
from paceline.engine.codes import Kernel
from paceline.engine.kernels import building

SOURCE = """
from paceline.engine.jit import compiled

def double(x):
    return 2 * x

answer = compiled(double, "int64(int64)")(21)
"""


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "installation" / "tiny.py"
    path.parent.mkdir()
    path.write_text(SOURCE)
    return path


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The folder that PACELINE_CACHE_DIR names. The two that stand in for it lie beside it."""
    monkeypatch.setenv("PACELINE_CACHE_DIR", str(tmp_path / "chosen"))
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda _: str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    jit.cache_root.cache_clear()
    yield tmp_path / "chosen"
    jit.cache_root.cache_clear()


@pytest.fixture
def build(script, cache, capsys, monkeypatch):
    def run(expected=42):
        monkeypatch.setattr(jit.Compiling, "_has_said_so", False)  # as in a new process
        assert runpy.run_path(str(script), run_name="__main__")["answer"] == expected
        return capsys.readouterr().err

    return run


def block(folder):
    """A file in the way stops even root, whom permissions don't."""
    folder.touch()


def test_it_says_what_it_does_once(build, cache):
    assert build() == f"paceline: compiling kernels once, into {cache} ...\n"
    assert build() == ""


def test_it_writes_nothing_into_the_installation(build, script):
    build()
    assert [*script.parent.iterdir()] == [script]


def test_edited_source_is_built_again(build, script):
    build()
    script.with_name("helper.py").write_text("# something that the function might call")
    assert "compiling" in build()
    script.write_text(SOURCE.replace("2 * x", "3 * x"))
    assert "compiling" in build(expected=63)


def test_an_unwritable_folder_gives_way_to_the_next(build, cache):
    block(cache)
    assert f"into {cache.with_name('home')}" in build()


def test_a_read_only_folder_gives_way_to_the_next(build, cache):
    cache.mkdir(mode=0o500)
    if os.access(cache, os.W_OK):
        pytest.skip("permissions don't bind this user")
    assert f"into {cache.with_name('home')}" in build()


def test_with_nowhere_to_write_it_builds_in_memory(build, cache):
    for name in ("chosen", "home", "temporary"):
        block(cache.with_name(name))
    assert "without a cache: set PACELINE_CACHE_DIR" in build()


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[: len(data) // 2]])
def test_a_damaged_cache_heals(build, cache, suffix, damage):
    build()
    (file,) = cache.rglob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert f"into {cache}" in build()
    assert build() == ""


def test_of_two_processes_that_start_at_once_only_one_builds(script, cache):
    script.write_text(SOURCE + "assert answer == 42")
    with contextlib.ExitStack() as stack:
        start = [sys.executable, script]
        processes = [stack.enter_context(subprocess.Popen(start, stderr=subprocess.PIPE, text=True)) for _ in "ab"]
        messages = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert sum("compiling" in message for message in messages) == 1


def test_without_numbas_compiler_the_error_names_the_variable(monkeypatch):
    monkeypatch.setattr("numba.config.DISABLE_JIT", 1)
    with pytest.raises(PacelineError, match="NUMBA_DISABLE_JIT"):
        jit.compiled(abs, "int64(int64)")


def test_compiled_code_calls_other_compiled_code_by_address(cache):
    from paceline.engine.kernels.memory import call

    def product(a, b):
        return a * b

    def apply(address, a):
        return call(address, a, a + 1)

    address = jit.address_of(jit.compiled(product, "int64(int64, int64)"))
    assert jit.compiled(apply, "int64(int64, int64)")(address, 6) == 42


def test_a_filled_folder_that_has_become_read_only_still_saves_the_work(build, cache, monkeypatch):
    def refuse(dir, create=tempfile.TemporaryFile):
        if Path(dir).is_relative_to(cache):
            raise PermissionError
        return create(dir=dir)

    build()
    jit.cache_root.cache_clear()
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    assert build() == ""
    assert jit.cache_root() == cache.with_name("home")


def test_the_command_loads_every_module_that_compiles(capsys, monkeypatch):
    imported = []
    monkeypatch.setattr(jit, "importlib", mock.Mock(import_module=imported.append))
    app(["compile"], standalone_mode=False)
    package = Path(jit.__file__).parents[1]
    callers = [x for x in package.rglob("*.py") if re.search(r"(?<!def )\bcompiled\(", x.read_text(encoding="utf-8"))]
    assert {package.parent.joinpath(*name.split(".")).with_suffix(".py") for name in imported} == {*callers}
    assert "paceline.engine.kernels.walk" in imported
    assert str(jit.cache_root()) in capsys.readouterr().out


def test_the_command_refuses_to_fill_another_folder_than_was_named(cache):
    block(cache)
    with pytest.raises(PacelineError, match=f"Can't write to {cache}"):
        app(["compile"], standalone_mode=False)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + b"x"])
def test_a_tapes_kernel_is_built_once_and_again_if_damaged(cache, damage):
    form = building._Form(Kernel.REQUIRE, (torch.bool,), 1, ())
    with mock.patch.object(building, "_compile", wraps=building._compile) as compiling:
        code = building._machine_code(form)
        assert (building._machine_code(form), compiling.call_count) == (code, 1)
        (file,) = cache.rglob("*.bin")
        file.write_bytes(damage(file.read_bytes()))
        assert (building._machine_code(form), building._machine_code(form), compiling.call_count) == (code, code, 2)
