"""Builds HTML in which all text is escaped, unless it is marked as HTML already."""

import html
from collections.abc import Iterable, Sequence

from paceline.reporting.report.text import printable


class Html(str):
    """Goes into a page as it is."""


def join(parts: Iterable[str]) -> Html:
    return Html("".join(part if isinstance(part, Html) else html.escape(printable(part)) for part in parts))


def tag(name: str, *children: str, **attributes: str) -> Html:
    """`class_` stands for `class`."""
    pairs = "".join(f' {key.rstrip("_")}="{join([value])}"' for key, value in attributes.items())
    return Html(f"<{name}{pairs}>" + ("" if name == "img" else f"{join(children)}</{name}>"))


def table(header: Sequence[str], rows: Sequence[Sequence[str]], numbers_from: int | None = None) -> Html:
    """Columns that have nothing to say are dropped. A wide table scrolls by itself on a narrow screen."""
    kept = [i for i in range(len(header)) if i == 0 or any(row[i] not in ("", "–") for row in rows)]

    def line(cell: str, cells: Sequence[str]) -> Html:
        kinds = [{"class_": "number"} if numbers_from is not None and i >= numbers_from else {} for i in kept]
        return tag("tr", *(tag(cell, cells[i], **kind) for i, kind in zip(kept, kinds, strict=True)))

    content = tag("thead", line("th", header)), tag("tbody", *(line("td", row) for row in rows))
    return tag("div", tag("table", *content), class_="scroll")


def keyed(label: str, colour: str) -> Html:
    """A label after a sample of its colour."""
    return tag("span", tag("i", style=f"background:{colour}"), label, class_="key")


def folded(summary: str, *children: str) -> Html:
    return tag("details", tag("summary", summary), *children)
