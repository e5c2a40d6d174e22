import dataclasses
import json
from typing import Annotated

from paceline.cli import options


def diagnose(
    source: options.Source,
    as_json: Annotated[bool, options.flag("--json", "A list of objects with kind and message.")] = False,
) -> None:
    """Say what may have kept a run from learning, with the evidence and the cure."""
    from paceline.experiments import opening

    diagnosis = opening.open_diagnosis(source)
    if as_json:
        print(json.dumps([*map(dataclasses.asdict, diagnosis.verdict)], indent=2))
    else:
        print("\n\n".join(map(str, diagnosis.verdict)) or f"No fault was found in {diagnosis.steps:,} steps.")
