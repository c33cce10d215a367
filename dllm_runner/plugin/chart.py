"""The table of scores that the current app opens first, and charts with its labels side by side."""

from collections.abc import Iterator, Sequence
from typing import Any

from dllm_runner.analysis.runs import Run
from dllm_runner.analysis.scores import Score, metrics_of
from dllm_runner.plugin.base_run import BASE_NAME
from dllm_runner.plugin.label_widths import SHORTEST_WORD, WIDE_CHART_WIDTH, fit_under_chart, shorten
from dllm_runner.plugin.scores import by_task, every_score, headlines, label
from dllm_runner.plugin.wording import short_metric, symbols


def chart_rows(runs: Sequence[Run]) -> list[tuple[Any, ...]]:
    """The fullest table whose labels stay apart, or the fullest of all if none does."""
    tables = list(_tables(runs))
    labels, shown = next((table for table in tables if fit_under_chart(table[0], WIDE_CHART_WIDTH)), tables[0])
    return [(text, score.value, score.stderr) for text, (_, score) in zip(labels, shown, strict=True)]


def _tables(runs: Sequence[Run]) -> Iterator[tuple[list[str], list[tuple[Run, Score]]]]:
    """Whole labels come first, since the app's Compare pairs two jobs' scores by label."""
    for pick in (every_score, headlines):
        shown = by_task([(run, score) for run in runs for score in pick(run.results) if score.value is not None])
        yield [label(*item) for item in shown], shown
        if all(run.results["status"] == "complete" for run in runs):  # No symbol stands for a stopped run.
            yield [_short_label(*item, WIDE_CHART_WIDTH / len(shown)) for item in shown], shown


def _short_label(run: Run, score: Score, room: float) -> str:
    """It names one of several metrics even if that is the headline, which another job may choose otherwise."""
    metrics = metrics_of(run.results, score.task)
    metric = short_metric(score.metric, metrics) if len(metrics) > 1 else ""
    setting = ["base"] if run.name == BASE_NAME else run.name.split("+")
    return shorten([score.task, metric, *setting], room, shortest=SHORTEST_WORD, suffix=symbols(score.marks))
