import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from paceline.cli import options
from paceline.cli.convert import NoStats, Stats
from paceline.errors import FileError, SettingError

_SLOWEST = 1e-4


def play(
    source: Annotated[
        Path, typer.Argument(metavar="RUN_FILE_OR_RECORDING", help="A run's folder, a model or policy, or a ttyrec.")
    ],
    env: Annotated[str | None, typer.Option(metavar="ID", help="Default: the env that it was trained on.")] = None,
    env_args: options.EnvArguments = None,
    episodes: Annotated[int, typer.Option(metavar="N", min=1, help="Episodes to play.")] = 5,
    seed: Annotated[int, typer.Option(metavar="S", min=0, help="Of the env, and of stochastic actions.")] = 0,
    stochastic: Annotated[bool, typer.Option("--stochastic", help="Sample actions, as in training.")] = False,
    speed: Annotated[float, typer.Option(metavar="X", help="2 is twice as fast; inf never waits.")] = 1.0,
    stats: Stats = None,
    no_stats: NoStats = False,
    allow: options.Allowed = None,
) -> None:
    """Watch a trained agent, or replay a ttyrec. Ctrl-C stops."""
    if not speed >= _SLOWEST:
        raise SettingError(f"--speed must be at least {_SLOWEST}, not {speed}.")
    with contextlib.suppress(KeyboardInterrupt):
        if _is_recording(source):
            from paceline.reporting.recording import read_ttyrec, viewing

            viewing.replay(read_ttyrec(source), speed)
        else:
            from paceline.experiments import opening, runs, values

            options.import_modules(allow, env)
            file, policy = opening.open_policy(source, stats, no_stats)
            plan = runs.plan_for(file, opening.env_id_for(file, env), values.parse_assignments(env_args or []))
            _watch(policy, plan, episodes, seed, stochastic, speed)


def _is_recording(source: Path) -> bool:
    if not source.is_file():
        return ".ttyrec" in source.name and not source.is_dir()
    with source.open("rb") as file:
        start = file.read(8)
    if start.startswith((b"GIF87a", b"GIF89a")) or start[4:] == b"ftyp":
        raise FileError(f"{source} is a video. Open it in a browser or a video player.")
    # A damaged model should get the model reader's error.
    return not start.startswith(b"PK\x03\x04") and source.suffix not in (".zip", ".pkl")


def _watch(policy: Any, plan: Any, episodes: int, seed: int, stochastic: bool, speed: float) -> None:
    from paceline.envs import wrapping
    from paceline.reporting.recording import making, sources, viewing
    from paceline.training import Sampler

    rendered = (sources.PIXELS, sources.TEXT) if viewing.has_display() else (sources.TEXT, sources.PIXELS)
    env = making.make_showing(plan.make_bare, plan.kwargs, (sources.TTY, *rendered))
    try:
        env = viewer = viewing.ShowEpisodes(env, speed)
        env = wrapping.wrap(env, plan.wrappers)
        policy = policy.fitted_to(env.observation_space, env.action_space)
        sampler = Sampler(env, policy, seed=seed, deterministic=not stochastic, history=1)
        with _warnings_afterwards(), contextlib.suppress(viewing.WindowClosed):
            for number in range(1, episodes + 1):
                sampler.collect(episodes=1)
                episode = sampler.episodes[-1]
                print(f"episode {number}: return {episode.total_reward:g}, length {episode.length}", flush=True)
                if number < episodes:
                    viewer.linger()
    finally:
        env.close()


@contextlib.contextmanager
def _warnings_afterwards() -> Iterator[None]:
    """Only changed cells are redrawn, so a warning printed over a terminal's picture would stay in it."""
    try:
        with warnings.catch_warnings(record=True) as held:
            yield
    finally:
        for warning in held:
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
