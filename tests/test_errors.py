import io
import pickle
import shlex
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from tblib import pickling_support

from paceline import errors
from paceline.errors import MissingExtraError


def test_a_missing_extra_names_the_packages_that_the_installation_lists(monkeypatch):
    listed = ["numpy>=1", "a>=2; extra == 'tune'", 'b[c]<3 ; extra == "tune"', "d; extra == 'tuner'"]
    monkeypatch.setattr(metadata, "requires", {"paceline": listed}.get)
    complaint, _, command = str(MissingExtraError("Tuning", "tune")).partition(" Run: ")
    assert complaint == "Tuning needs the extra [tune]."
    assert shlex.split(command) == ["pip", "install", "a>=2", "b[c]<3"]


def test_without_an_installation_it_points_to_the_checkout(monkeypatch):
    monkeypatch.setattr(metadata, "requires", lambda _: metadata.distribution("not-installed"))
    assert str(MissingExtraError("Tuning", "tune")).endswith('pip install ".[tune]"')


def test_no_extra_has_a_marker_that_the_message_would_overlook():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert not [each for extra in project["optional-dependencies"].values() for each in extra if ";" in each]


@pytest.mark.parametrize("name", errors.__all__)
@pytest.mark.parametrize("as_dask_does", [False, True])
def test_an_error_can_cross_from_a_worker(name, as_dask_does):
    error = MissingExtraError("Tuning", "tune") if name == "MissingExtraError" else getattr(errors, name)("No good.")
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.dispatch_table = {type(error): pickling_support.pickle_exception} if as_dask_does else {}
    pickler.dump(error)
    copy = pickle.loads(file.getvalue())
    assert (type(copy), str(copy)) == (type(error), str(error))
