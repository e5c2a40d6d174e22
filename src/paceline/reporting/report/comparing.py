"""Says which method is better and how surely, on each env and over all of them."""

import itertools
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np

from paceline.reporting import comparison
from paceline.reporting.comparison import MIN_SEEDS, Interval
from paceline.reporting.report.charts import Bar, BarChart, Chart, Line, LineChart, Section, Topic
from paceline.reporting.report.estimates import Curve, Estimate
from paceline.reporting.report.groups import Group
from paceline.reporting.report.standings import Standings, standings
from paceline.reporting.report.text import counted, figure

_POINTS, _THRESHOLDS = 30, 200
_MAX_FOR_ALL_PAIRS, _MAX_VERDICTS = 4, 6
_ENOUGH_SEEDS = 10


def with_comparisons(sections: list[Section]) -> list[Section]:
    """Each section gains a topic if it has rivals, and one for all envs comes first if they share some."""
    for section in sections:
        if found := standings(section, _methods(section)):
            colours = {group.label: shade for group, shade in section.colours.items()}
            section.topics.insert(sum(topic.large for topic in section.topics), _Contest([found], colours).topic())
    overall = _across_envs(sections)
    return [overall, *sections] if overall else sections


def _methods(section: Section) -> list[Group]:
    return [group for group in section.groups if "algorithm" in group.settings]


def _across_envs(sections: list[Section]) -> Section | None:
    """A method is a label. It takes those that were run on several envs, and the envs that have them all."""
    envs = Counter(group.label for section in sections for group in _methods(section))
    labels = {label for label, count in envs.items() if count > 1}
    shared = {}
    for section in sections:
        groups = [group for group in _methods(section) if group.label in labels]
        if (found := standings(section, groups)) and found.tracks.keys() == labels:
            shared[section.env] = found.normalized(), {group.label: section.colours[group] for group in groups}
    if len(shared) < 2:
        return None
    colours = next(iter(shared.values()))[1]
    topic = _Contest([each for each, _ in shared.values()], colours).topic()
    stand_ins = {Group("", {}, label=label): shade for label, shade in colours.items()}
    return Section(f"Across {len(shared)} envs", list(stand_ins), stand_ins, 1, [topic], across_envs=True)


class _Contest:
    """The same methods on one env, or with normalised scores on several."""

    def __init__(self, envs: list[Standings], colours: dict[str, str]) -> None:
        self._envs, self._colours, self._labels = envs, colours, list(envs[0].tracks)
        self._unit = "return" if len(envs) == 1 else "normalised score"
        self._tracks = {label: [env.tracks[label] for env in envs] for label in self._labels}
        self._final = {label: [[t.scores[-1] for t in env] for env in self._tracks[label]] for label in self._labels}
        self._seeds = {label: min(map(len, scores)) for label, scores in self._final.items()}

    def topic(self) -> Topic:
        if max(self._seeds.values()) == 1:
            return Topic("Comparison", f"One seed is too few to tell which is better. It takes {MIN_SEEDS}.", [])
        means = {label: self._estimate(comparison.interquartile_mean, label) for label in self._labels}
        ranked = sorted(self._labels, key=lambda label: -means[label].value)
        pairs = [*itertools.combinations(ranked, 2)]
        pairs = pairs if len(ranked) <= _MAX_FOR_ALL_PAIRS else pairs[: len(ranked) - 1]
        chances = {pair: self._estimate(comparison.probability_of_improvement, *pair) for pair in pairs}
        mean_bars = [self._bar(label, means[label], label) for label in ranked]
        chance_bars = [self._bar(" over ".join(pair), chances[pair], *pair) for pair in pairs]
        charts: list[Chart | None] = [
            BarChart("Interquartile mean (IQM)", mean_bars, f"IQM {self._unit}"),
            BarChart("Probability of improvement", chance_bars, "Probability", is_probability=True),
            self._profiles(),
            self._by_steps(),
            self._by_time(),
        ]
        caption = " ".join([*self._verdicts(chances), *self._explanation()])
        return Topic("Comparison", caption, [chart for chart in charts if chart], large=True)

    def _estimate(self, statistic: Callable[..., Interval], *labels: str, scores: object = None) -> Interval:
        """Of the final scores by default. With too few seeds it has no interval, rather than a false one."""
        samples = [self._final[label] for label in labels] if scores is None else [scores]
        if self._fewest(*labels) >= MIN_SEEDS:
            return statistic(*samples)
        return Interval(*[statistic(*samples, resamples=1).value] * 3)

    def _fewest(self, *labels: str) -> int:
        return min(self._seeds[label] for label in labels)

    def _bar(self, text: str, interval: Interval, *labels: str) -> Bar:
        return Bar(text, self._colours[labels[0]], Estimate(*interval), self._fewest(*labels))

    def _line(self, label: str, across: np.ndarray, values: Interval | np.ndarray) -> Line:
        mean, low, high = values
        return Line(
            label, self._colours[label], Curve(across, mean, low, high, np.full(len(across), self._seeds[label]))
        )

    def _profiles(self) -> LineChart:
        every = [score for envs in self._final.values() for scores in envs for score in scores]
        margin = 0.03 * (max(every) - min(every) or abs(every[0]) or 1)
        span = min(every) - margin, max(every) + margin
        thresholds = np.linspace(*span, _THRESHOLDS)
        profile = partial(comparison.performance_profile, thresholds=thresholds)
        lines = [self._line(label, thresholds, self._estimate(profile, label)) for label in self._labels]
        title = "Performance profile: share of runs above"
        return LineChart(title, lines, reach=(0, 1), across=self._unit.capitalize(), span=span)

    def _mean_line(self, label: str, across: np.ndarray, scores: list[list[np.ndarray]]) -> Line:
        """`scores` has a curve for each run of each env."""
        at_points = zip(*(np.transpose(env) for env in scores), strict=True)
        means = [self._estimate(comparison.interquartile_mean, label, scores=each) for each in at_points]
        return self._line(label, across, np.transpose(means))

    def _by_steps(self) -> LineChart:
        horizons = [env.horizon for env in self._envs]
        alike = min(horizons) > 0.99 * max(horizons)
        lines = []
        for label in self._labels:
            envs = list(zip(horizons, self._tracks[label], strict=True))
            shares = max((track.steps / horizon for horizon, env in envs for track in env), key=min)
            shares = shares if len(shares) <= _POINTS else _grid(shares[0], 1)
            scores = [[np.interp(shares * horizon, t.steps, t.scores) for t in env] for horizon, env in envs]
            lines.append(self._mean_line(label, shares * (max(horizons) if alike else 100), scores))
        chart = LineChart(f"IQM {self._unit} by steps", lines)
        return chart if alike else chart._replace(across="Percent of each env's steps")

    def _by_time(self) -> LineChart | None:
        lines, floors = [], [env.extremes()[0] for env in self._envs]
        for label, envs in self._tracks.items():
            firsts, lasts = np.transpose([track.seconds[[0, -1]] for env in envs for track in env])
            if not np.isfinite(lasts).all():
                return None
            # From when the runs that have no score yet fit in the lowest quarter. One may have had kernels to compile.
            seconds = _grid(np.sort(firsts)[-1 - len(firsts) // 4], lasts.max())
            scores = [
                [np.interp(seconds, track.seconds, track.scores, left=floor) for track in env]
                for floor, env in zip(floors, envs, strict=True)
            ]
            lines.append(self._mean_line(label, seconds, scores))
        span = 0, 1.03 * max(line.curve.steps[-1] for line in lines) or 1
        return LineChart(f"IQM {self._unit} by time", lines, across="Wall-clock seconds", span=span)

    def _verdicts(self, chances: dict[tuple[str, str], Interval]) -> list[str]:
        sentences = []
        decided = [(pair, chance) for pair, chance in chances.items() if self._fewest(*pair) >= MIN_SEEDS]
        for (first, second), (value, low, high) in decided[:_MAX_VERDICTS]:
            if high < 0.5:
                first, second, value, low, high = second, first, 1 - value, 1 - high, 1 - low
            claim = f"{first} beats {second}" if low > 0.5 else f"These seeds can't tell {first} from {second}"
            sentences.append(f"{claim} (probability of improvement {value:.2f}, from {low:.2f} to {high:.2f}).")
        if few := [label for label in self._labels if self._seeds[label] < MIN_SEEDS]:
            who = (
                "Every method has" if few == self._labels else f"{', '.join(few)} {'has' if len(few) == 1 else 'have'}"
            )
            sentences.append(f"{who} too few seeds to tell, and so no intervals. It takes {MIN_SEEDS}.")
        return sentences

    def _explanation(self) -> list[str]:
        sources = [
            f"{'evaluation' if env.is_evaluated else 'training'} return at {figure(round(env.horizon))} steps"
            + (f" on {env.env}" if len(self._envs) > 1 else "")
            for env in self._envs
        ]
        sentences = [f"A run's score is its {', '.join(sources)}."]
        if len(self._envs) > 1:
            sentences.append("On each env, 0 is the lowest score and 1 the highest that any of these runs had by then.")
        sentences += [
            f"{counted(count, 'run')} of {label} on {env.env} had no score there, and so can't count."
            for env in self._envs
            for label, count in env.behind.items()
        ]
        if enough := [count for count in self._seeds.values() if count >= MIN_SEEDS]:
            caveat = f", which tend to be too narrow below {_ENOUGH_SEEDS} seeds" if min(enough) < _ENOUGH_SEEDS else ""
            sentences.append(f"Bands and whiskers are 95% stratified bootstrap intervals{caveat}.")
        return [*sentences, "By time, a run that has ended keeps its score."]


def _grid(start: float, end: float) -> np.ndarray:
    return np.unique(np.linspace(start, end, _POINTS))
