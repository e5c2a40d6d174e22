"""The part of the page that shows recorded episodes."""

import base64
import itertools
import shlex
from pathlib import Path

from paceline.reporting.report.markup import Html, folded, join, table, tag
from paceline.reporting.report.runs import Run
from paceline.reporting.report.text import counted, natural_order

MAX_EMBEDDED_BYTES = 20_000_000
_MAX_EMBEDDED_PER_RUN, _MAX_LISTED_PER_RUN = 3, 20
_VIDEOS, _TERMINALS = (".mp4", ".gif"), (".ttyrec", ".ttyrec.bz2")


def choose_videos(runs: list[Run]) -> dict[Path, bytes]:
    """Runs take turns, each with its last episode, then its first, then one between, while there is room."""
    queues = []
    for run in runs:
        files = _files(run, _VIDEOS)
        if files and _finished_video(files[-1], MAX_EMBEDDED_BYTES) is None:  # a live run is still writing it
            files.pop()
        picks = [files[-1], files[0], files[len(files) // 2]] if files else []
        queues.append(list(dict.fromkeys(picks))[:_MAX_EMBEDDED_PER_RUN])
    chosen, room = {}, MAX_EMBEDDED_BYTES
    for file in filter(None, itertools.chain(*itertools.zip_longest(*queues))):
        if data := _finished_video(file, room):
            chosen[file] = data
            room -= len(data)
    return chosen


def show_recordings(runs: list[Run], videos: dict[Path, bytes]) -> Html:
    players, terminals, left_out = [], [], []
    for run in runs:
        files = _files(run, _VIDEOS)
        players += [_player(run, file, videos[file]) for file in files if file in videos]
        left_out += _listed(run, [file for file in files if file not in videos], "")
        terminals += _listed(run, _files(run, _TERMINALS), "paceline play ")
    if not (players or terminals or left_out):
        return Html()
    parts = [tag("h3", "Recordings")]
    if players or left_out:
        limit = f"{MAX_EMBEDDED_BYTES / 1e6:g} MB"
        caption = f"The page holds each run's first, middle and last finished video, up to {limit} in all."
        parts += [tag("p", caption, class_="caption"), tag("div", *players, class_="grid videos")]
    if left_out:
        parts.append(folded("Videos that are not in this page", table(["Run", "File"], left_out)))
    if terminals:
        parts.append(table(["Run", "To replay a terminal recording"], terminals))
    return join(parts)


def _files(run: Run, suffixes: tuple[str, ...]) -> list[Path]:
    files = [file for file in (run.folder / "recordings").glob("[!.]*") if file.name.endswith(suffixes)]
    return sorted(files, key=lambda file: natural_order(file.name))


def _finished_video(file: Path, room: int) -> bytes | None:
    try:
        if not file.is_file() or file.stat().st_size > room:
            return None
        data = file.read_bytes()
    except OSError:
        return None
    # A GIF gets its trailer, and an MP4 its index, when it is closed.
    is_gif = file.suffix == ".gif"
    whole = data.startswith(b"GIF8") and data.endswith(b";") if is_gif else data[4:8] == b"ftyp" and b"moov" in data
    return data if whole and len(data) <= room else None


def _player(run: Run, file: Path, data: bytes) -> Html:
    encoded = base64.b64encode(data).decode()
    if file.suffix == ".gif":
        player = tag("img", src=Html(f"data:image/gif;base64,{encoded}"), alt=file.name)
    else:
        player = tag("video", src=Html(f"data:video/mp4;base64,{encoded}"), controls="", loop="", muted="")
    return tag("figure", player, tag("figcaption", f"{run.name} · {file.name}"))


def _listed(run: Run, files: list[Path], command: str) -> list[list[str]]:
    rows: list[list[str]] = []
    if (earlier := len(files) - _MAX_LISTED_PER_RUN) > 0:
        rows.append([run.name, f"{counted(earlier, 'earlier file')} in {run.folder / 'recordings'}, then:"])
    for file in files[-_MAX_LISTED_PER_RUN:]:
        path = f"./{file}" if str(file).startswith("-") else str(file)
        rows.append([run.name, tag("code", command + shlex.quote(path))])
    return rows
