"""What a bug report needs to say of the machine."""

import platform
from importlib import metadata

from paceline.version import __version__


def get_system_info(print_info: bool = True) -> tuple[dict[str, str], str]:
    """The versions by name, and as text."""
    packages = {"PyTorch": "torch", "Numpy": "numpy", "Numba": "numba", "Gymnasium": "gymnasium"}
    facts = {"OS": platform.platform(), "Python": platform.python_version(), "Paceline": __version__}
    facts |= {label: metadata.version(name) for label, name in packages.items()}
    text = "".join(f"- {label}: {value}\n" for label, value in facts.items())
    if print_info:
        print(text)
    return facts, text
