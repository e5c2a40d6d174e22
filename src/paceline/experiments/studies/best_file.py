"""The settings file that tuning or `auto` ends in."""

import re
import tempfile
from pathlib import Path
from typing import Any

import yaml

from paceline import archive
from paceline.errors import PacelineError, SettingError
from paceline.experiments.configs import read_config
from paceline.experiments.studies import spelling
from paceline.experiments.studies.setups import Setup, differences


class _Dumper(yaml.SafeDumper):
    def represent_tuple(self, items: tuple[Any, ...]) -> yaml.Node:
        return self.represent_sequence("tag:yaml.org,2002:python/tuple", items)


_Dumper.add_representer(tuple, _Dumper.represent_tuple)
# PyYAML would leave the text 1e3 unquoted, which our reader takes for a number.
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d._]+([eE][-+]?\d+)?$"), "-+.0123456789")


def write(file: Path, setup: Setup, comment: str) -> None:
    keys = [key for key in ("algorithm", "env", "steps", "minutes") if setup.identity.get(key)]
    content = {key: setup.identity[key] for key in keys} | spelling.plain(setup.settings)
    with archive.atomic_writer(file) as stream:
        stream.write(f"# {comment}\n{yaml.dump(content, Dumper=_Dumper, sort_keys=False)}".encode())


def require_writable(setups: list[Setup], what: str = "Tuning") -> None:
    """The file must give what was tuned, and hours of trials shouldn't come before learning that it can't."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "best.yml")
        for setup in setups:
            try:
                write(file, setup, "")
                again = Setup.of(read_config(file).run({}), setup.eval_every, setup.eval_episodes)
                problem = differences(setup.identity, again.identity)
            except (PacelineError, yaml.YAMLError) as error:
                problem = str(error).removeprefix(f"{file}: ")
            if problem:
                raise SettingError(f"{what} ends in a settings file, which can't hold these settings: {problem}")
