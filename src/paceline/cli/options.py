"""Options that several commands share."""

import importlib
import os
import sys
from typing import Annotated

import typer

from paceline.errors import SettingError

EnvArguments = Annotated[
    list[str] | None, typer.Option("--env-arg", metavar="KEY=VALUE", help="An argument for the env. Repeatable.")
]
Allowed = Annotated[
    list[str] | None,
    typer.Option("--allow", metavar="MODULE", help="Import a module that defines your env or classes. Repeatable."),
]


def import_modules(names: list[str] | None) -> None:
    """Also lets `module:Env` ids find the current folder, though never ahead of installed packages."""
    sys.path.append(os.getcwd())
    for name in names or []:
        module = name.removesuffix(".py")
        try:
            importlib.import_module(module)
        except (ModuleNotFoundError, TypeError, ValueError) as error:
            if isinstance(error, ModuleNotFoundError) or not module.replace(".", "_").isidentifier():
                raise SettingError(f"--allow {name} failed: {error}. Give a module's name, as for import.") from None
            raise
