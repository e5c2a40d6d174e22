"""Numbers, settings and names as a reader sees them."""

import json
import math
import re
import unicodedata
from typing import Any

SIGNATURE = "Paceline report"
"""Near the start of every report, so that a later one knows that it may replace the file."""


def printable(text: str) -> str:
    """Without the control characters and undecodable bytes that HTML, SVG and fonts have no place for."""
    unfit = ("Cc", "Cs", "Cn")
    return "".join(" " if c.isspace() else "\ufffd" if unicodedata.category(c) in unfit else c for c in text)


def shorten(text: str, width: int) -> str:
    """Cuts from the middle, since names mostly differ at their ends."""
    return text if len(text) <= width else f"{text[: width // 2]}…{text[-((width - 1) // 2) :]}"


def figure(value: float) -> str:
    """A measurement, to about four digits."""
    if not math.isfinite(value):
        return "–"
    text = f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0.0:.4g}"
    return "−" + text[1:] if text.startswith("-") else text


def tick(value: float, largest: float) -> str:
    """A short number, such as 250k, in the unit that suits the `largest` on its axis."""
    units = ((1e12, 1, ""), (1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k"), (0, 1, ""))
    size, letter = next((size, letter) for start, size, letter in units if largest >= start)
    return f"{value / size:,.8g}{letter}".replace("-", "−") if abs(value) > 1e-9 * largest else "0"


def plus_minus(mean: float, deviation: float) -> str:
    """Both to the same place, that of the larger one's fourth digit."""
    if not 1e-3 < (larger := max(abs(mean), deviation)) < 1e12:
        return f"{figure(mean)} ± {figure(deviation)}"
    places = max(0, 3 - math.floor(math.log10(larger)))
    return f"{mean:,.{places}f} ± {deviation:,.{places}f}".replace("-", "−")


def duration(seconds: float) -> str:
    if not math.isfinite(seconds):
        return "–"
    if seconds < 100:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def natural_order(text: str) -> list[str]:
    """A sort key that puts 2 before 10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", text)]
