"""Picks and labels the scores for each app's chart. Where there are too many, fewer are shown, and no word is cut."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rich.cells import cell_len

from dllm_runner.plugin.labels import BASE_NAME, mark_symbols, score_label
from dllm_runner.plugin.series import SeriesPoint
from dllm_runner.results import Results, Scale, Score
from dllm_runner.results.scores import metric_name

# About how many characters fit, in a window of 1440 pixels. A wide character, as in Chinese, counts as two.
CHIP_LENGTH = 26  # 0.30 shows each score on a chip, and cuts off the end of a longer one, where the number is.
CHART_LENGTH = 76  # 0.30's chart draws the labels of all chips side by side.
WIDE_CHART_LENGTH = 140  # 0.40's chart does the same with the labels of a table.


class Bar(NamedTuple):
    run: Results
    score: Score
    role: str  # Why the bar matters, such as "best" or "base". A bar without a role is the first to be left out.


Points = Mapping[str, Sequence[SeriesPoint]]


def chips(runs: Sequence[Results], points: Points) -> dict[str, Bar]:
    """By label, the scores on 0.30's row, which its chart also draws."""
    bars = _bars(runs, points)
    tasks = [task.name for task in runs[0].headline_tasks]

    def labels(bars: list[Bar], variant: Callable[[Bar], str]) -> list[str]:
        def label(bar: Bar, task: str) -> str:
            return " ".join(filter(None, (task, variant(bar)))) + mark_symbols(bar.score)

        def with_task(bar: Bar) -> str:
            if len(tasks) == 1 and variant(bar):
                return label(bar, "")
            if all(_fits_chip(label(other, other.score.task), other) for other in bars):
                return label(bar, bar.score.task)
            # The row's sentence has the tasks' whole names, in this order.
            return label(bar, f"task {tasks.index(bar.score.task) + 1}" if len(tasks) > 1 else "score")

        return list(map(with_task, bars))

    def by_role(bar: Bar) -> str:
        return "" if len(runs) == 1 or (bar.role == "adaptor" and len(tasks) > 1) else bar.role

    def by_values(bar: Bar) -> str:
        return ",".join(part.partition("=")[2] for part in bar.run.name.split("+"))

    variants = (lambda bar: bar.run.name, by_values, by_role) if points else (by_role,)
    chosen: dict[str, Bar] = {}
    for fewer in _fewer_and_fewer(bars):
        for variant in variants:
            names = labels(fewer, variant)
            chosen = dict(zip(names, fewer, strict=True))
            are_named = not points or all(map(variant, fewer))
            if are_named and fit_side_by_side(names, CHART_LENGTH) and all(map(_fits_chip, names, fewer)):
                return chosen
    return chosen


def wide_chart(runs: Sequence[Results], points: Points) -> dict[str, Bar]:
    """By label, the scores in 0.40's chart.

    Its Compare pairs the bars of several jobs by label. So a label depends only on the task and the metric, and on
    which of the job's runs it is: not on the marks, nor on the job's other scores.
    """
    bars = _bars(runs, points)
    if not points:  # Compare needs the adaptor's bars, so the base's go first.
        bars = [bar._replace(role="") if bar.role == "base" else bar for bar in bars]
    chosen: dict[str, Bar] = {}
    for fewer in _fewer_and_fewer(bars):
        labels = [score_label(bar.run, bar.score, with_marks=False) for bar in fewer]
        labels = labels if points else [label.replace(f" at {BASE_NAME}", " base") for label in labels]
        chosen = dict(zip(labels, fewer, strict=True))
        if fit_side_by_side(labels, WIDE_CHART_LENGTH):
            break
    return chosen


def fit_side_by_side(labels: Sequence[str], length: int) -> bool:
    """The labels must also differ, since a chart draws one bar for two scores with the same label."""
    return len(set(labels)) == len(labels) and all(cell_len(label) <= length / len(labels) for label in labels)


def _fits_chip(label: str, bar: Bar) -> bool:
    return cell_len(f"{label}: {bar.score.value:.5f}") <= CHIP_LENGTH


def _bars(runs: Sequence[Results], points: Points) -> list[Bar]:
    """The headline scores that can share an axis, task by task: the accuracies, or else the first metric alone."""

    def role(run: Results, task: str) -> str:
        if points:
            return next((point.role for point in points.get(task, ()) if point.name == run.name), "")
        return "base" if run.name else "adaptor"

    bars = [
        Bar(run, task.headline, role(run, task.name))
        for run in runs
        for task in run.headline_tasks
        if task.headline.value is not None
    ]
    tasks = [bar.score.task for bar in bars]
    bars.sort(key=lambda bar: tasks.index(bar.score.task))
    shares = [bar for bar in bars if bar.score.scale is Scale.SHARE]
    return shares or [bar for bar in bars if metric_name(bar.score.metric) == metric_name(bars[0].score.metric)]


def _fewer_and_fewer(bars: list[Bar]) -> Iterator[list[Bar]]:
    """All the bars, then those with a role, and then those of ever fewer tasks."""
    yield bars
    if not (leading := [bar for bar in bars if bar.role]):
        yield from (bars[:count] for count in range(len(bars) - 1, 0, -1))
    tasks = list(dict.fromkeys(bar.score.task for bar in leading))
    for count in range(len(tasks), 0, -1):
        yield [bar for bar in leading if bar.score.task in tasks[:count]]
