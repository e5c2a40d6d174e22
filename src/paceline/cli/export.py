from pathlib import Path
from typing import Annotated

import typer

from paceline.cli import options
from paceline.cli.convert import NoStats, Stats


def export(
    source: Annotated[Path, typer.Argument(metavar="RUN_OR_FILE", help="A run's folder, or a model or policy file.")],
    file: Annotated[Path, typer.Argument(metavar="POLICY.onnx", help="The file to write.")],
    stochastic: Annotated[bool, options.flag("--stochastic", "Sample actions, as in training.")] = False,
    variant: Annotated[
        str | None, typer.Option(metavar="NAME", help="One of the policy's own, such as a fractal network's column.")
    ] = None,
    stats: Stats = None,
    no_stats: NoStats = False,
    allow: options.Allowed = None,
) -> None:
    """Write a trained policy as ONNX, which runs without Python."""
    from paceline.experiments.opening import open_policy
    from paceline.policies import onnx

    options.import_modules(allow)
    policy = open_policy(source, stats, no_stats)[1]
    description = onnx.export(policy.variant(variant) if variant else policy, file, deterministic=not stochastic)
    print(f"Wrote {file}")
    for side in ("inputs", "outputs"):
        for each in description[side]:
            print(f"  {side[:-1]:6}  {each['name']}: {each['dtype']}[{', '.join(map(str, each['shape']))}]")
