"""Shows frames to a person, at a pace that they can follow."""

import os
import sys
import time
from collections.abc import Iterable
from typing import Any, SupportsFloat

import gymnasium as gym

from paceline.errors import EnvError, MissingExtraError
from paceline.reporting.recording import sources
from paceline.reporting.recording.terminal import PLAIN, Painter
from paceline.reporting.recording.ttyrec import Output

_LONGEST_PAUSE = 2.0  # seconds; a recording of a person may hold hours of nothing
_SMALLEST_WINDOW = 400  # pixels along the longer side
# Plain text, the usual character set, a visible cursor, and the bottom line.
_RESTORE_TERMINAL = f"{PLAIN}\x0f\x1b(B\x1b[?25h\x1b[999;1H\r\n".encode()


class WindowClosed(Exception):
    """The person has seen enough."""


class _Pace:
    def __init__(self) -> None:
        self._due = time.monotonic()

    def wait(self, seconds: float) -> None:
        """Until `seconds` after the last wait was due to end. Time lost to a slow step is not made up."""
        now = time.monotonic()
        self._due = max(self._due + seconds, now)
        if self._due > now:
            time.sleep(self._due - now)


def _to_terminal(data: bytes) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def replay(frames: Iterable[Output], speed: float = 1.0) -> None:
    pace, previous = _Pace(), None
    try:
        for seconds, data in frames:
            if previous is not None:
                pace.wait(min(max(seconds - previous, 0) / speed, _LONGEST_PAUSE))
            previous = seconds
            _to_terminal(data)
    finally:
        if previous is not None:
            _to_terminal(_RESTORE_TERMINAL)


def has_display() -> bool:
    names = "DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"
    return sys.platform in ("darwin", "win32") or any(os.environ.get(name) for name in names)


class _Terminal:
    def __init__(self) -> None:
        self._painter: Painter | None = None

    def show(self, frame: Any) -> None:
        self._painter = self._painter or Painter()
        _to_terminal(self._painter.paint(frame))

    def end_episode(self) -> None:
        if self._painter:
            _to_terminal(self._painter.leave())
        self._painter = None

    close = end_episode


class _Window:
    def __init__(self, title: str) -> None:
        if not has_display():  # SDL would draw off screen, and say nothing
            raise EnvError(
                f"{title} needs a window, but there is no display. Record it instead, with --record-every in training."
            )
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        try:
            import pygame
        except ImportError as error:
            raise MissingExtraError("Playing in a window", "video") from error
        self._pygame, self._title = pygame, title
        self._surface: Any = None

    def show(self, frame: Any) -> None:
        pygame = self._pygame
        height, width, _ = frame.shape
        if self._surface is None:
            zoom = max(1, _SMALLEST_WINDOW // max(height, width))
            try:
                pygame.display.init()
                self._surface = pygame.display.set_mode((width * zoom, height * zoom))
            except pygame.error as error:
                raise EnvError(f"A window can't be opened: {error}. Check DISPLAY and SDL_VIDEODRIVER.") from error
            pygame.display.set_caption(self._title)
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise WindowClosed
        picture = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        self._surface.blit(pygame.transform.scale(picture, self._surface.get_size()), (0, 0))
        pygame.display.flip()

    def end_episode(self) -> None:
        pass

    def close(self) -> None:
        self._pygame.display.quit()


class ShowEpisodes(gym.Wrapper):
    """Shows every frame, in a window or the terminal. Closing the window makes `step` raise `WindowClosed`."""

    def __init__(self, env: gym.Env, speed: float = 1.0) -> None:
        super().__init__(env)
        # An env that was made to render is shown that way, even if it has a terminal too.
        self._source = sources.source_of(env, (sources.PIXELS, sources.TTY, sources.TEXT))
        self._viewer = _Window(sources.name_of(env)) if self._source == sources.PIXELS else _Terminal()
        self._speed, self._interval = speed, 1 / (sources.frame_rate(env) * speed)
        self._pace = _Pace()
        self._first_frame: sources.Frame | None = None

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(**arguments)
        # It waits for a step, or the reset after the last episode would wipe out that episode's end.
        self._first_frame = sources.capture(self.env, self._source, result[0])
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._first_frame is not None:
            self._show(self._first_frame)
            self._first_frame = None
        result = self.env.step(action)
        self._show(sources.capture(self.env, self._source, result[0]))
        if result[2] or result[3]:
            self._viewer.end_episode()
        return result

    def linger(self) -> None:
        """Leaves the last frame, and what was printed under it, up for a moment."""
        self._pace.wait(min(1 / self._speed, _LONGEST_PAUSE))

    def _show(self, frame: sources.Frame) -> None:
        self._pace.wait(self._interval)
        self._viewer.show(frame)

    def close(self) -> None:
        self._viewer.close()
        super().close()
