"""What a report shows, as plain data that the page and the picture both draw."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paceline.reporting.report.estimates import Curve, Estimate
from paceline.reporting.report.groups import Group


class Line(NamedTuple):
    label: str
    colour: str
    curve: Curve


class Bar(NamedTuple):
    label: str
    colour: str
    estimate: Estimate
    seeds: int = 1
    episodes: int = 0
    length: float = float("nan")
    success: float = float("nan")
    capped: int = 0


class LineChart(NamedTuple):
    title: str
    lines: list[Line]
    marked: bool = False
    """Whether each point is a measurement worth a dot."""
    reach: tuple[float, ...] = ()
    """Values that the vertical axis must include."""
    across: str = "Environment steps"
    span: tuple[float, float] | None = None
    """Of the horizontal axis, which otherwise starts at 0."""
    level: tuple[str, float] | None = None
    """A value to compare with, and its name."""


class BarChart(NamedTuple):
    title: str
    bars: list[Bar]
    unit: str = "Mean return"
    is_probability: bool = False
    """Then the axis goes from 0 to 1, and bars start at one half."""


Chart = LineChart | BarChart


class Topic(NamedTuple):
    """Charts under one heading."""

    title: str
    caption: str
    charts: list[Chart]
    large: bool = False
    folded: bool = False
    """Details, which the page shows on request and the picture leaves out."""


class Layer(NamedTuple):
    name: str
    type: str
    shape: str
    parameters: int


@dataclass
class Section:
    """All about one env."""

    env: str
    groups: list[Group]
    colours: dict[Group, str]
    window: int
    """The number of episodes in a training mean."""
    topics: list[Topic] = field(default_factory=list)
    across_envs: bool = False
    """Whether it compares methods over several envs instead. Its groups then have no runs."""

    def networks(self) -> dict[tuple[Layer, ...], list[Group]]:
        """Each distinct network, and the groups that use it."""
        users: dict[tuple[Layer, ...], list[Group]] = {}
        for group in self.groups:
            if layers := next(filter(None, (_layers(run.params.get("layers")) for run in group.runs)), None):
                users.setdefault(layers, []).append(group)
        return users


def _layers(described: Any) -> tuple[Layer, ...]:
    try:
        return tuple(
            Layer(
                str(each["name"]), str(each["type"]), " × ".join(map(str, each["shape"] or ())), int(each["parameters"])
            )
            for each in described
        )
    except (KeyError, TypeError, ValueError, OverflowError):
        return ()
