"""What several commands say when they end."""

import contextlib
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from paceline.experiments.studies.sweeping import Result
    from paceline.training import Agent


def command(*words: str | Path, allow: Iterable[str] = ()) -> str:
    """Ready to paste into a shell."""
    return shlex.join(["paceline", *map(str, words), *(word for module in allow for word in ("--allow", module))])


@contextlib.contextmanager
def resumable(how: str = "run the same command again") -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as stop:
        print(f"Interrupted. To go on: {how}", file=sys.stderr)
        raise typer.Exit(int(getattr(stop, "code", 130) or 0)) from None


def report_ending(agent: "Agent", run: Path, modules: list[str]) -> None:
    from paceline.training.parts import parts_of

    if agent.team.rank:
        return
    if not agent.n_updates:
        print("warning: the budget ended before the first update, so the agent is untrained.", file=sys.stderr)
    clock = parts_of(agent).clock
    print(clock.describe_times(), file=sys.stderr)
    if not agent.settings.compile_env and clock.times()["env"] > sum(clock.times().values()) / 2:
        print("The env took most of the time. Try --set compile_env=auto to compile it.", file=sys.stderr)
    if kinds := [each.kind for each in parts_of(agent).log.checkups.diagnosis.findings]:
        print(f"The diagnosis found {', '.join(kinds)}. For the cures: {command('diagnose', run)}", file=sys.stderr)
    early = f", because {agent.stop_reason}" if agent.stop_reason else ""
    print(f"Finished after {agent.num_timesteps:,} steps{early}.\nNext: {command('evaluate', run, allow=modules)}")


def cloning(agent: "Agent") -> str:
    done = {key.removeprefix("pretrain/"): value for key, value in agent.logger.name_to_value.items()}
    return "Cloned {transitions:,} transitions in {epochs} passes, to a held-out loss of {held_out_loss:.3g}.".format(
        **done
    )


def report_auto_ending(run: Path, modules: list[str]) -> None:
    print(f"Finished. The best policy is {run / 'model.zip'}, and its settings are {run / 'settings.yml'}.")
    print(f"Next: {command('evaluate', run, allow=modules)}")


def summary(results: list["Result"]) -> str:
    from paceline.reporting import comparison
    from paceline.reporting.report.text import counted

    scores = [each.score for each in results if each.score is not None]
    failures = f", and {len(results) - len(scores)} failed" if len(scores) < len(results) else ""
    if not scores:
        return "every run failed"
    value, low, high = comparison.interquartile_mean([scores])
    spread = (
        f"95% interval {low:.1f} to {high:.1f}" if len(scores) >= comparison.MIN_SEEDS else "too few for an interval"
    )
    return f"IQM return {value:.1f} over {counted(len(scores), 'seed')} ({spread}){failures}"


def exit_if_failed(results: list["Result"]) -> None:
    """Runs that failed alike share a line."""
    folders: dict[str, list[Path]] = {}
    for each in results:
        if each.error is not None:
            folders.setdefault(each.error, []).append(each.folder)
    for error, (first, *others) in folders.items():
        print(f"error: {first}{f' and {len(others)} more' if others else ''}: {error}", file=sys.stderr)
    if folders:
        raise typer.Exit(1)
