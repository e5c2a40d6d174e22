"""Chooses the charts for each env, and says in words what they show."""

import math
import statistics
from collections.abc import Callable
from functools import partial

from paceline.reporting.report import bars
from paceline.reporting.report.charts import BarChart, Chart, Line, LineChart, Section, Topic
from paceline.reporting.report.colours import colour
from paceline.reporting.report.estimates import (
    SEEDS_FOR_INTERVAL,
    Series,
    combine,
    episode_means,
    logged,
    smoothing_window,
    thinned,
)
from paceline.reporting.report.groups import Group
from paceline.reporting.report.runs import STEPS, Run
from paceline.reporting.report.text import counted

_MAX_DETAILS = 24
_SPEEDS = {"time/fps": "Steps per second, overall", "time/sampling_fps": "Steps per second, sampling"}
# A chart's title, its column in monitor.csv, and the one in progress.csv that stands in for that.
_LEARNING = (
    ("Training return", "r", "rollout/ep_rew_mean"),
    ("Training success rate", "is_success", "rollout/success_rate"),
    ("Episode length", "l", "rollout/ep_len_mean"),
)


def plan_sections(groups: list[Group]) -> list[Section]:
    tried = [condition.env for group in groups for run in group.runs for condition in run.results]
    sections = []
    for env in dict.fromkeys([group.env for group in groups] + tried):
        own = [group for group in groups if group.env == env]
        counts = [len(run.episodes["r"]) for group in own for run in group.runs if run.episodes]
        window = smoothing_window(statistics.median(counts or [0]))
        section = Section(env, own, {group: colour(index) for index, group in enumerate(own)}, window)
        topics = [_learning(section), _evaluation(section), _conditions(section, groups), *_logs(section)]
        section.topics = [topic for topic in topics if topic.charts]
        sections.append(section)
    return sections


def training_series(run: Run, window: int, column: str = "r", fallback: str = "rollout/ep_rew_mean") -> Series | None:
    if column in run.episodes:
        return episode_means(run.episodes["l"], run.episodes[column], window)
    return _progress_series(run, fallback)


def _progress_series(run: Run, key: str) -> Series | None:
    return thinned(logged(run.progress[STEPS], run.progress[key])) if key in run.progress else None


def _evaluation_series(run: Run, variant: str, column: str) -> Series | None:
    if columns := run.evaluations.get(variant):
        interval = (columns["ci_low"], columns["ci_high"]) if column == "mean_return" else (None, None)
        return thinned(logged(columns["step"], columns[column], *interval))
    if not run.evaluations and (variant, column) == ("default", "mean_return"):
        return _progress_series(run, "eval/mean_reward")
    return None


def _lines(section: Section, read: Callable[[Run], Series | None], by_episode: bool = False) -> list[Line]:
    lines = []
    for group in section.groups:
        if found := [series for series in map(read, group.runs) if series and len(series.steps)]:
            # Runs of one length end their last episodes at different steps, which is no sign that some went further.
            trim = by_episode and len({run.steps for run in group.runs}) == 1
            lines.append(Line(group.label, section.colours[group], combine(found, trim)))
    return lines


def _drawable(charts: list[LineChart]) -> list[Chart]:
    return [chart for chart in charts if chart.lines]


def _extent(lines: list[Line]) -> tuple[float, ...]:
    return tuple(float(end) for line in lines for end in (line.curve.low.min(), line.curve.high.max()))


def _learning(section: Section) -> Topic:
    charts = []
    for title, column, fallback in _LEARNING:
        read = partial(training_series, window=section.window, column=column, fallback=fallback)
        charts.append(LineChart(title, _lines(section, read, by_episode=True)))
    charts[0] = charts[0]._replace(level=_baseline(section))
    if len(set(_extent(charts[-1].lines))) == 1:  # every episode has the same length
        charts.pop()
    drawn = _drawable(charts)
    runs = [run for group in section.groups for run in group.runs]
    sentences = []
    if any(run.episodes for run in runs):
        smoothed = f"Each run is smoothed over its last {section.window:,} episodes."
        sentences.append(smoothed if section.window > 1 else "Every training episode, unsmoothed.")
    if any(not run.episodes and "rollout/ep_rew_mean" in run.progress for run in runs):
        sentences.append("A run without monitor.csv shows the moving mean that it logged.")
    return Topic("Learning", " ".join([*sentences, _explain(drawn)]).strip(), drawn, large=True)


def _baseline(section: Section) -> tuple[str, float] | None:
    """Only where the runs agree on the task. The random policy goes before the untrained agent."""
    tasks = {
        str([run.params.get(key) for key in ("env_kwargs", "env_wrapper")]) for g in section.groups for run in g.runs
    }
    known: dict[str, list[float]] = {}
    for diagnosis in (run.diagnosis for group in section.groups for run in group.runs):
        if diagnosis and diagnosis.baseline is not None and math.isfinite(diagnosis.baseline):
            known.setdefault(diagnosis.baseline_name.removeprefix("the "), []).append(diagnosis.baseline)
    return (min(known), statistics.fmean(known[min(known)])) if known and len(tasks) == 1 else None


def _evaluation(section: Section) -> Topic:
    variants = bars.variants(section.groups) or ["default"]
    evaluated = [group for group in section.groups if bars.variants([group])]
    curves = []
    for title, column in (("Evaluation return", "mean_return"), ("Evaluation success rate", "success_rate")):
        lines = {each: _lines(section, partial(_evaluation_series, variant=each, column=column)) for each in variants}
        if len(variants) == 1:
            curves.append(LineChart(title, lines[variants[0]], marked=True))
        elif len(evaluated) == 1:  # the variants are the comparison, so they share axes
            label, shades = evaluated[0].label, bars.variant_colours(section)
            for family, members in bars.families(variants).items():
                together = [
                    Line(member, shades[variant], line.curve)
                    for member, variant in members.items()
                    for line in lines[variant]
                    if line.label == label
                ]
                curves.append(LineChart(f"{title}: {family or label}", together, marked=True))
        else:
            scale = _extent([line for each in lines.values() for line in each])
            curves += [LineChart(f"{title}: {each}", lines[each], marked=True, reach=scale) for each in variants]
    charts = _drawable(curves)
    if (latest := bars.variant_chart(section)).bars:
        charts.append(latest)
    return Topic("Evaluation", _explain(charts, with_intervals=True), charts, large=True)


def _conditions(section: Section, groups: list[Group]) -> Topic:
    chart = bars.condition_chart(section, groups)
    charts: list[Chart] = [chart] if chart.bars else []
    return Topic("Frozen models", _explain(charts, with_intervals=True), charts, large=True)


def _logs(section: Section) -> list[Topic]:
    keys = dict.fromkeys(key for group in section.groups for run in group.runs for key in run.progress)
    losses = [key for key in keys if key.startswith("train/") and "loss" in key]
    ratings = {
        key: key.partition("/")[2].replace("_", " ").capitalize() for key in keys if key.startswith("self_play/")
    }
    shown = {*losses, *ratings, "train/n_updates", *(fallback for *_, fallback in _LEARNING)}
    details = [key for key in keys if key not in shown and not key.startswith(("time/", "eval/"))]

    def topic(title: str, titles: dict[str, str], remark: str = "", folded: bool = False) -> Topic:
        lines = {name: _lines(section, partial(_progress_series, key=key)) for key, name in titles.items()}
        reach = (0,) if titles is _SPEEDS else ()
        charts = _drawable([LineChart(name, each, reach=reach) for name, each in lines.items()])
        return Topic(title, f"{_explain(charts)} {remark}".strip(), charts, folded=folded)

    spare = len(details) - _MAX_DETAILS
    remark = f"progress.csv has {counted(spare, 'more column')}." if spare > 0 else ""
    return [
        topic("Self-play", ratings, "Of the exploring policy, in its latest games. A win scores 1, and a draw 0.5."),
        topic("Losses", {key: key for key in losses}),
        topic("Speed", _SPEEDS),
        topic("Other logged values", {key: key for key in details[:_MAX_DETAILS]}, remark, folded=True),
    ]


def _explain(charts: list[Chart], with_intervals: bool = False) -> str:
    """What the bands of these charts are. `with_intervals` is for runs that bring an interval of their own."""
    curves = [line.curve for chart in charts if isinstance(chart, LineChart) for line in chart.lines]
    seeds = {int(count) for curve in curves for count in curve.seeds}
    seeds |= {bar.seeds for chart in charts if isinstance(chart, BarChart) for bar in chart.bars}
    kinds = {type(chart) for chart in charts}
    marks = "Bands and whiskers" if len(kinds) > 1 else "Whiskers" if BarChart in kinds else "Bands"
    if max(seeds, default=1) == 1:
        return f"{marks} are 95% confidence intervals of the mean return over episodes." if with_intervals else ""
    interval = "are 95% confidence intervals (Student's t)"
    span = "run from the lowest seed to the highest"
    if with_intervals:
        span += ", taking in each seed's 95% confidence interval of the return"
    if min(seeds) >= SEEDS_FOR_INTERVAL:
        text = f"Mean over seeds. {marks} {interval}."
    elif max(seeds) < SEEDS_FOR_INTERVAL:
        text = f"Mean over seeds. {marks} {span}."
    else:
        text = f"Mean over seeds. {marks} {interval} with {SEEDS_FOR_INTERVAL} seeds or more, and otherwise {span}."
    if any(curve.seeds.min() < curve.seeds.max() for curve in curves):
        text += " A line is dotted where only some of its seeds have data."
    return text
