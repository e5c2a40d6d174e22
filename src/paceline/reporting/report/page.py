"""The report as one HTML page, which needs no script, network or other file."""

import datetime
from importlib import resources
from pathlib import Path

from paceline.reporting.report import drawing, health, listings, recordings
from paceline.reporting.report.charts import BarChart, Chart, Line, LineChart, Section, Topic
from paceline.reporting.report.markup import Html, folded, join, keyed, tag
from paceline.reporting.report.text import SIGNATURE, counted
from paceline.version import __version__

_HEAD = Html(
    f'<meta charset="utf-8"><meta name="generator" content="{SIGNATURE}">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:\">"
)


def render_page(sections: list[Section], problems: list[str], reload_seconds: int | None = None) -> bytes:
    runs = [run for section in sections for group in section.groups for run in group.runs]
    videos = recordings.choose_videos(runs)
    envs = [section.env for section in sections if not section.across_envs]
    title = ", ".join(envs) if len(envs) <= 3 else f"{len(envs)} environments"
    written = datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z")
    byline = f"{counted(len(runs), 'run')} · written {written} by Paceline {__version__}"
    body = [tag("header", tag("h1", title), tag("p", byline, class_="caption"))]
    body.append(health.verdict(runs))
    if len(sections) > 1:
        body.append(tag("nav", *(tag("a", section.env, href=f"#env-{i}") for i, section in enumerate(sections))))
    if problems:
        body.append(tag("aside", tag("strong", "Warnings"), tag("ul", *(tag("li", each) for each in problems))))
    with drawing.house_style():
        for index, section in enumerate(sections):
            heading = tag("h2", section.env) if len(sections) > 1 else Html()
            body.append(tag("section", heading, _section(section, videos, f"env-{index}"), id=f"env-{index}"))
    style = Html(resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    reload = Html(f'<meta http-equiv="refresh" content="{reload_seconds}">' if reload_seconds else "")
    head = tag("head", _HEAD, reload, tag("title", f"{title} · Paceline"), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, tag('body', tag('main', *body)), lang='en')}\n".encode()


def _section(section: Section, videos: dict[Path, bytes], unique: str) -> Html:
    topics = [_topic(topic, f"{unique}-{index}") for index, topic in enumerate(section.topics)]
    if section.across_envs:
        return join(topics)
    return join(
        [
            listings.summary(section),
            *(topics or [tag("p", "Nothing has been logged yet.")]),
            health.actions_and_inputs(section),
            recordings.show_recordings([run for group in section.groups for run in group.runs], videos),
            listings.networks(section),
            listings.settings(section),
            listings.runs(section),
        ]
    )


def _topic(topic: Topic, unique: str) -> Html:
    figures = [_figure(chart, topic.large, f"{unique}-{index}") for index, chart in enumerate(topic.charts)]
    content = [
        tag("p", topic.caption, class_="caption") if topic.caption else Html(),
        tag("div", *figures, class_="grid large" if topic.large else "grid"),
        *(listings.bar_numbers(chart) for chart in topic.charts if isinstance(chart, BarChart)),
    ]
    return folded(topic.title, *content) if topic.folded else join([tag("h3", topic.title), *content])


def _key(line: Line, with_seeds: bool) -> Html:
    seeds = int(line.curve.seeds.max())
    return keyed(f"{line.label} ({seeds} seeds)" if with_seeds and seeds > 1 else line.label, line.colour)


def _figure(chart: Chart, large: bool, unique: str) -> Html:
    """The title and the legend are HTML, so that long names wrap."""
    keys = [_key(line, large) for line in chart.lines] if isinstance(chart, LineChart) else []
    svg = drawing.to_svg(chart, large, unique).replace("<svg", f'<svg aria-label="{join([chart.title])}"', 1)
    return tag("figure", tag("figcaption", chart.title), Html(svg), tag("span", *keys, class_="legend"))
