"""The tables of the page."""

import math

import numpy as np

from paceline.reporting.report import bars
from paceline.reporting.report.charts import BarChart, Section
from paceline.reporting.report.estimates import Estimate, mean_interval
from paceline.reporting.report.groups import Group, differing
from paceline.reporting.report.markup import Html, folded, join, keyed, table, tag
from paceline.reporting.report.runs import Run
from paceline.reporting.report.sections import training_series
from paceline.reporting.report.text import counted, duration, figure, plus_minus, setting


def summary(section: Section) -> Html:
    """A row for each group that has trained."""
    variants = bars.variants(section.groups)
    variant = "default" if "default" in variants or not variants else variants[0]
    rows = []
    for group in section.groups:
        steps = [run.steps for run in group.runs]
        if np.isfinite(steps).any():
            evaluated = [bars.latest_evaluation(Group(group.env, {}, [run]), variant) for run in group.runs]
            rows.append(
                [
                    keyed(group.label, section.colours[group]),
                    _mean_and_deviation([_final_return(run, section.window) for run in group.runs]),
                    _mean_and_deviation([bar.estimate.mean for bar in evaluated if bar]),
                    str(len(group.runs)),
                    " to ".join(dict.fromkeys(figure(pick(steps)) for pick in (np.nanmin, np.nanmax))),
                    duration(mean_interval(np.array([run.seconds for run in group.runs])).mean),
                ]
            )
    if not rows:
        return Html()
    evaluation = "Evaluation return" + ("" if variant == "default" else f" ({variant})")
    header = ["Group", "Training return", evaluation, "Seeds", "Steps", "Time per run"]
    caption = "Returns are each run's latest"
    caption += ", as mean ± standard deviation over seeds." if any(len(g.runs) > 1 for g in section.groups) else "."
    return join([table(header, rows, numbers_from=1), tag("p", caption, class_="caption")])


def _final_return(run: Run, window: int) -> float:
    series = training_series(run, window)
    return float(series.mean[-1]) if series and len(series.mean) else math.nan


def _mean_and_deviation(values: list[float]) -> str:
    known = np.array([value for value in values if math.isfinite(value)])
    if len(known) < 2:
        return figure(known[0]) if len(known) else "–"
    return plus_minus(known.mean(), known.std(ddof=1))


def bar_numbers(chart: BarChart) -> Html:
    rows = [
        [
            keyed(bar.label, bar.colour),
            figure(bar.estimate.mean),
            _interval(bar.estimate),
            str(bar.seeds),
            f"{bar.episodes:,}" if bar.episodes else "–",
            figure(bar.length),
            f"{bar.success:.0%}" if math.isfinite(bar.success) else "–",
            f"{bar.capped:,}" if bar.capped else "–",
        ]
        for bar in chart.bars
    ]
    header = ["", chart.unit, "Whiskers", "Seeds", "Episodes", "Mean length", "Success", "Ended by the step cap"]
    return folded("The numbers behind the bars", table(header, rows, numbers_from=1))


def _interval(estimate: Estimate) -> str:
    return f"{figure(estimate.low)} to {figure(estimate.high)}" if estimate.high > estimate.low else "–"


def networks(section: Section) -> Html:
    parts = []
    for layers, groups in section.networks().items():
        rows = [
            [each.name, each.type, each.shape, f"{each.parameters:,}" if each.parameters else ""] for each in layers
        ]
        total = counted(sum(layer.parameters for layer in layers), "parameter")
        users = tag("span", *(keyed(group.label, section.colours[group]) for group in groups), class_="legend")
        listing = table(["Layer", "Type", "Weights", "Parameters"], rows, numbers_from=2)
        parts.append(tag("figure", tag("figcaption", total), users, listing))
    return join([tag("h3", "Network"), tag("div", *parts, class_="grid large")]) if parts else Html()


def settings(section: Section) -> Html:
    groups = [group for group in section.groups if group.settings]
    if not groups:
        return Html()
    parts = [tag("h3", "Settings")]
    if keys := differing(groups):
        header = ["Settings that differ", *(keyed(group.label, section.colours[group]) for group in groups)]
        parts.append(table(header, [[key, *(group.settings.get(key, "–") for group in groups)] for key in keys]))
    shared = [
        tag("div", tag("dt", key), tag("dd", text)) for key, text in groups[0].settings.items() if key not in keys
    ]
    parts += [tag("p", "The same in every group:", class_="caption")] if keys else []
    return join([*parts, tag("dl", *shared)])


def runs(section: Section) -> Html:
    rows = [
        [
            keyed(run.name, section.colours[group]),
            setting(run.params.get("seed", "–")),
            figure(run.steps),
            f"{len(run.episodes['r']):,}" if run.episodes else "–",
            figure(_final_return(run, section.window)),
            duration(run.seconds),
        ]
        for group in section.groups
        for run in group.runs
    ]
    header = ["Run", "Seed", "Steps", "Episodes", "Training return", "Time"]
    return join([tag("h3", "Runs"), table(header, rows, numbers_from=1)]) if rows else Html()
