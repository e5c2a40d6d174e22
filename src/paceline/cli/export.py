from pathlib import Path
from typing import Annotated

import typer

from paceline.cli import options


def export(
    source: options.Source,
    file: Annotated[Path, typer.Argument(metavar="POLICY.onnx", help="The file to write.")],
    stochastic: options.Stochastic = False,
    variant: Annotated[
        str | None, typer.Option(metavar="NAME", help="One of the policy's own, such as a fractal network's column.")
    ] = None,
    stats: options.Stats = None,
    no_stats: options.NoStats = False,
    allow: options.Allowed = None,
) -> None:
    """Write a trained policy as ONNX, which runs without Python."""
    from paceline.experiments import opening
    from paceline.policies.export import onnx

    options.import_modules(allow)
    model, policy = opening.open_policy(source, stats, no_stats)
    description = onnx.export(policy.variant(variant) if variant else policy, file, deterministic=not stochastic)
    print(f"Wrote {file}")
    for side in ("inputs", "outputs"):
        for each in description[side]:
            print(f"  {side[:-1]:6}  {each['name']}: {each['dtype']}[{', '.join(map(str, each['shape']))}]")
    if wrappers := opening.wrapper_names(model):
        print(f"The file lacks the env's wrappers, so apply them yourself: {', '.join(wrappers)}")
