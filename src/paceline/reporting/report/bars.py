"""Bars that compare the variants of a policy, and the conditions that a frozen model was tried under."""

import numpy as np

from paceline.reporting.report.charts import Bar, BarChart, Section
from paceline.reporting.report.colours import colour
from paceline.reporting.report.estimates import Estimate, mean_interval, over_seeds
from paceline.reporting.report.groups import Group
from paceline.reporting.report.runs import Columns, Condition


def variants(groups: list[Group]) -> list[str]:
    """In the order of their first rows, but with each family together."""
    names = list(dict.fromkeys(variant for group in groups for run in group.runs for variant in run.evaluations))
    return [name for members in families(names).values() for name in members.values()]


def families(names: list[str]) -> dict[str, dict[str, str]]:
    """Variants by their names within a family.

    "large" and "large/depth-2" are "default" and "depth-2" of the family "large". The rest are the family "".
    """
    heads = {name.rpartition("/")[0] for name in names} & set(names)
    found: dict[str, dict[str, str]] = {}
    for name in names:
        head, _, member = name.rpartition("/")
        if name in heads:
            head, member = name, "default"
        elif head not in heads or member == "default":
            head, member = "", name
        found.setdefault(head, {})[member] = name
    return found


def latest_evaluation(group: Group, variant: str, label: str = "", shade: str = "") -> Bar | None:
    """From each seed's last evaluation, wherever that seed has got to."""
    seeds = []
    for columns in (run.evaluations[variant] for run in group.runs if variant in run.evaluations):
        known = np.flatnonzero(np.isfinite(columns["step"]) & np.isfinite(columns["mean_return"]))
        if known.size:
            last = max(reversed(known), key=columns["step"].__getitem__)
            row = {key: float(column[last]) for key, column in columns.items()}
            mean = row["mean_return"]
            low, high = (row[key] if np.isfinite(row[key]) else mean for key in ("ci_low", "ci_high"))
            episodes, capped = (int(row[key]) if np.isfinite(row[key]) else 0 for key in ("episodes", "capped"))
            estimate = Estimate(mean, low, high)
            seeds.append(Bar(label, shade, estimate, 1, episodes, row["mean_length"], row["success_rate"], capped))
    return _pooled(seeds) if seeds else None


def variant_chart(section: Section) -> BarChart:
    names = variants(section.groups)
    evaluated = [group for group in section.groups if variants([group])]
    bars, shades = [], variant_colours(section)
    for variant in names:
        for group in evaluated:
            if len(evaluated) == 1 and len(names) > 1:
                label, shade = variant, shades[variant]
            else:
                label, shade = f"{group.label} · {variant}" if len(names) > 1 else group.label, section.colours[group]
            bars.append(latest_evaluation(group, variant, label, shade))
    return BarChart("Latest evaluation", [bar for bar in bars if bar])


def variant_colours(section: Section) -> dict[str, str]:
    """The same for a member in every family. Where other groups are on show, variants keep clear of their colours."""
    members = {name: member for each in families(variants(section.groups)).values() for member, name in each.items()}
    order, first = list(dict.fromkeys(members.values())), len(section.groups) if len(section.groups) > 1 else 0
    return {name: colour(first + order.index(member)) for name, member in members.items()}


def condition_chart(section: Section, groups: list[Group]) -> BarChart:
    """`groups` are all of the report's, since a model may be evaluated on an env that it wasn't trained on."""
    seeds: dict[tuple[Group, Condition], list[Columns]] = {}
    for group in groups:
        for run in group.runs:
            for condition, columns in run.results.items():
                if condition.env == section.env and np.isfinite(columns["return"]).any():
                    seeds.setdefault((group, condition), []).append(columns)
    conditions = list(dict.fromkeys(condition for _, condition in seeds))
    seeds = dict(sorted(seeds.items(), key=lambda item: conditions.index(item[0][1])))  # rivals side by side
    descriptions = [_describe(group, condition) for group, condition in seeds]
    varies = [len(set(parts)) > 1 for parts in zip(*descriptions, strict=True)]
    guests = list(dict.fromkeys(group for group, _ in seeds if group not in section.colours))
    shades = section.colours | {group: colour(len(section.groups) + i) for i, group in enumerate(guests)}
    bars = []
    for ((group, _), episodes), parts in zip(seeds.items(), descriptions, strict=True):
        label = " · ".join(part for part, differs in zip(parts, varies, strict=True) if differs and part)
        bars.append(_pooled([_of_episodes(label or parts[0], shades[group], columns) for columns in episodes]))
    shared = [part for part, differs in zip(descriptions[0], varies, strict=True) if not differs] if seeds else []
    return BarChart(" · ".join(["Frozen", *(part for part in shared if part not in ("", "default"))]), bars)


def _describe(group: Group, condition: Condition) -> tuple[str, ...]:
    owner = group.label if group.env == condition.env or not group.settings else f"{group.label} from {group.env}"
    actions = "deterministic" if condition.deterministic else "stochastic"
    variant = "" if condition.variant == actions else condition.variant  # the built-in "stochastic" variant
    return owner, condition.model, condition.env_args, variant, actions


def _of_episodes(label: str, shade: str, columns: Columns) -> Bar:
    length, success = (mean_interval(columns[key]).mean for key in ("length", "success"))
    episodes, capped = int(np.isfinite(columns["return"]).sum()), int(np.sum(columns["capped"] > 0))
    return Bar(label, shade, mean_interval(columns["return"]), 1, episodes, length, success, capped)


def _pooled(seeds: list[Bar]) -> Bar:
    return seeds[0]._replace(
        estimate=over_seeds([seed.estimate for seed in seeds]),
        seeds=len(seeds),
        episodes=sum(seed.episodes for seed in seeds),
        length=mean_interval(np.array([seed.length for seed in seeds])).mean,
        success=mean_interval(np.array([seed.success for seed in seeds])).mean,
        capped=sum(seed.capped for seed in seeds),
    )
