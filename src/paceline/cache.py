"""Internal. Where compiled code is kept."""

import contextlib
import functools
import os
import shutil
import tempfile
from pathlib import Path


@functools.cache
def cache_root() -> Path | None:
    """The first folder that we can write to and others can't. Never the installation itself."""
    import platformdirs

    user = os.getuid() if hasattr(os, "getuid") else None
    temporary = Path(tempfile.gettempdir(), f"paceline-{user}")
    named = os.environ.get("PACELINE_CACHE_DIR")
    for candidate in (named, platformdirs.user_cache_dir("paceline"), temporary):
        if not candidate:
            continue
        with contextlib.suppress(OSError):
            folder = Path(candidate)
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder == temporary and user is not None and folder.lstat().st_uid != user:
                continue
            tempfile.TemporaryFile(dir=folder).close()
            if named and candidate != named:
                _copy_missing(Path(named), folder)
            return folder
    return None


def _copy_missing(source: Path, target: Path) -> None:
    """Numba reads only a cache that it can write to, which one in a container's image may not be."""
    with contextlib.suppress(OSError):
        for file in (each for pattern in ("*/*/*.nb[ic]", "kernels-*/*.bin") for each in source.glob(pattern)):
            if not (copy := target / file.relative_to(source)).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
