"""The page's verdict on each run, and what its checkups saw of the actions and the inputs."""

from paceline.reporting.diagnosis import Action
from paceline.reporting.report.charts import Section
from paceline.reporting.report.markup import Html, folded, join, table, tag
from paceline.reporting.report.runs import Run
from paceline.reporting.report.text import counted, figure

_MOST_ACTIONS, _MOST_INPUTS_UNFOLDED = 12, 12


def verdict(runs: list[Run]) -> Html:
    """Runs with the same kind of finding share an entry, which has the first one's message."""
    watched = [(run, run.diagnosis) for run in runs if run.diagnosis and run.diagnosis.steps]
    by_kind: dict[str, list[tuple[str, str]]] = {}
    for run, diagnosis in watched:
        for finding in diagnosis.findings:
            by_kind.setdefault(finding.kind, []).append((run.name, finding.message))
    if not by_kind:
        among = f" in the {counted(len(watched), 'run')} that it watched" if len(runs) > 1 else ""
        return tag("aside", f"The diagnosis found no fault{among}.", class_="healthy") if watched else Html()
    items = []
    for kind, ((name, message), *others) in by_kind.items():
        where = f" ({name}{f' and {len(others)} more' if others else ''})" if len(runs) > 1 else ""
        items.append(tag("li", tag("strong", kind.replace("_", " ").capitalize()), f"{where}. {message}"))
    return tag("aside", tag("strong", "Diagnosis"), tag("ul", *items), class_="findings")


def actions_and_inputs(section: Section) -> Html:
    """Of the first run of each group."""
    parts = []
    for group in section.groups:
        if run := next((run for run in group.runs if run.diagnosis and run.diagnosis.inputs), None):
            assert run.diagnosis is not None
            figures = [_histogram(each) for each in run.diagnosis.actions[:_MOST_ACTIONS]]
            rows = [[x.name, figure(x.low), figure(x.high), figure(x.typical)] for x in run.diagnosis.inputs]
            ranges = table(["Input", "Lowest", "Highest", "Typical size"], rows, numbers_from=1)
            ranges = folded("The inputs' ranges", ranges) if len(rows) > _MOST_INPUTS_UNFOLDED else ranges
            content = join([tag("div", *figures, class_="grid spaced"), ranges])
            parts.append(folded(run.name, content) if len(section.groups) > 1 else content)
    caption = "From samples of training: the latest actions, and the inputs of the whole run as the env gave them."
    return join([tag("h3", "Actions and inputs"), tag("p", caption, class_="caption"), *parts]) if parts else Html()


def _histogram(action: Action) -> Html:
    tallest = max(action.shares, default=0) or 1
    bars = (tag("i", style=f"height:{100 * x / tallest:.0f}%", title=f"{x:.1%}") for x in action.shares)
    ends = tag("div", tag("span", figure(action.low)), tag("span", figure(action.high)), class_="ends")
    return tag("figure", tag("figcaption", action.name), tag("div", *bars, class_="histogram"), ends)
