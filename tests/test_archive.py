import io
import tracemalloc
import zipfile

import numpy as np
import pytest

from paceline import archive
from paceline.errors import FileError, TooLargeError


@pytest.mark.parametrize("value", [{1: 2}, {1, 2}, np.array(["text"]), object()], ids=lambda x: type(x).__name__)
def test_what_cannot_be_saved_is_named_and_leaves_no_file(value, tmp_path):
    with pytest.raises(FileError, match="can't be saved, at /state/0"):
        archive.write(tmp_path / "file", "checkpoint", {"state": [value]})
    assert not any(tmp_path.iterdir())


def test_a_file_that_could_not_be_opened_is_not_written(monkeypatch):
    monkeypatch.setattr(archive, "MAX_DOCUMENT_BYTES", 1000)
    archive.write(io.BytesIO(), "checkpoint", {"losses": np.zeros(1000)})
    with pytest.raises(TooLargeError, match="as NumPy arrays"):
        archive.write(io.BytesIO(), "checkpoint", {"losses": [0.0] * 1000})


def test_a_slash_at_the_end_of_a_path_makes_no_hidden_file(tmp_path):
    archive.write(f"{tmp_path}/models/", "model", {})
    assert archive.find(f"{tmp_path}/models/") == tmp_path / "models.zip"


def test_a_member_that_understates_its_size_is_not_unpacked():
    for method in (zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2):
        with zipfile.ZipFile(file := io.BytesIO(), "w", method) as packed:
            packed.writestr("paceline.json", bytes(5_000_000))
            packed.filelist[0].file_size = 10
        tracemalloc.start()
        with pytest.raises(FileError), archive.reading(file, "model"):
            pass
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1_000_000
