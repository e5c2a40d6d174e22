"""Screens as the escape codes that draw them."""

from typing import NamedTuple

import numpy as np

PLAIN = "\x1b[0m"
_CLEAR = f"{PLAIN}\x1b[H\x1b[2J"
# NetHack's colours are the terminal's eight, plus these flags.
_BRIGHT, _REVERSE = 8, 16
_BLACK, _GRAY = 0, 7
_SPACE = ord(" ")


class Screen(NamedTuple):
    """A terminal's state. The grids are bytes, row after row, which are quick to copy and compare."""

    characters: bytes
    colors: bytes
    width: int
    cursor: tuple[int, int]


def _style(color: int) -> str:
    reverse = ";7" if color & _REVERSE else ""
    if color & ~_REVERSE == _GRAY:  # how NetHack reports the terminal's own colour
        return f"\x1b[0{reverse}m"
    return f"\x1b[0{';1' if color & _BRIGHT else ''}{reverse};3{color & 7}m"


_STYLES = [_style(color) for color in range(256)]
# It reports a space in the terminal's own colour as black.
_SPACE_STYLES = [_style(color | _GRAY if color & ~_REVERSE == _BLACK else color) for color in range(256)]
# A control code in a cell would move the cursor.
_GLYPHS = [chr(code) if chr(code).isprintable() else " " for code in range(256)]


class Painter:
    """Draws one episode's frames, each on top of the last."""

    def __init__(self) -> None:
        self._shown: Screen | None = None

    def paint(self, frame: Screen | str) -> bytes:
        if isinstance(frame, str):
            # Players put the terminal in raw mode, where a line feed alone doesn't go back to the margin.
            return (_CLEAR + frame.replace("\r\n", "\n").replace("\n", "\r\n")).encode(errors="replace")
        shown, self._shown, codes = self._shown, frame, ""
        if shown is None:
            cells = len(frame.characters)
            shown, codes = frame._replace(characters=b" " * cells, colors=bytes(cells)), _CLEAR
        if frame.characters != shown.characters or frame.colors != shown.colors:
            codes += _changes(shown, frame)
        return f"{codes}\x1b[{frame.cursor[0] + 1};{frame.cursor[1] + 1}H".encode()

    def leave(self) -> bytes:
        """Puts the cursor under the last frame, so that what is printed next doesn't land in it."""
        if self._shown is None:
            return f"{PLAIN}\r\n".encode()
        return f"\x1b[{len(self._shown.characters) // self._shown.width};1H\r\n".encode()


def _changes(old: Screen, new: Screen) -> str:
    characters, colors, width, _ = new
    changed = np.frombuffer(characters, np.uint8) != np.frombuffer(old.characters, np.uint8)
    changed |= np.frombuffer(colors, np.uint8) != np.frombuffer(old.colors, np.uint8)
    codes, cursor, current = [], -1, PLAIN
    for cell in changed.nonzero()[0].tolist():
        if cell != cursor or not cell % width:  # the player's terminal may be wider, and not wrap here
            codes.append(f"\x1b[{cell // width + 1};{cell % width + 1}H")
        character = characters[cell]
        style = (_SPACE_STYLES if character == _SPACE else _STYLES)[colors[cell]]
        if style != current:
            codes.append(current := style)
        codes.append(_GLYPHS[character])
        cursor = cell + 1
    if current != PLAIN:
        codes.append(PLAIN)
    return "".join(codes)
