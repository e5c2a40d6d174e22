from pathlib import Path
from typing import Annotated

import typer

from paceline.cli import options


def export(
    source: options.Source,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Its name ends in .c, .py or .onnx.")],
    stochastic: options.Stochastic = False,
    variant: Annotated[
        str | None, typer.Option(metavar="NAME", help="One of the policy's own, such as a fractal network's column.")
    ] = None,
    stats: options.Stats = None,
    no_stats: options.NoStats = False,
    allow: options.Allowed = None,
) -> None:
    """Write a trained policy as C, as a module that needs only NumPy, or as ONNX."""
    from paceline.experiments import opening

    options.import_modules(allow)
    model, policy = opening.open_policy(source, stats, no_stats)
    description = (policy.variant(variant) if variant else policy).export(file, deterministic=not stochastic)
    print(f"Wrote {' and '.join(description.get('files', [str(file)]))}")
    if "function" in description:
        sizes = ", ".join(f"{name}[{size}]" for name, size in description["sizes"].items())
        print(f"  {description['function']}({sizes})")
        print(f"  Run as {description['checked_as']}, it gave the agent's actions.")
    for side in ("inputs", "outputs"):
        for each in description.get(side, []):
            print(f"  {side[:-1]:6}  {each['name']}: {each['dtype']}[{', '.join(map(str, each['shape']))}]")
    if wrappers := opening.wrapper_names(model):
        print(f"The file lacks the env's wrappers, so apply them yourself: {', '.join(wrappers)}")
