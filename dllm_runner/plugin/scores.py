"""A job's scores under their full labels, and the tables that the apps' viewers show."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from dllm_runner.plugin.charts import Bar, Points
from dllm_runner.plugin.labels import score_label, weights_label
from dllm_runner.report.samples import question_of, reply_of, target_of
from dllm_runner.report.tables import Table
from dllm_runner.results import Results, Score
from dllm_runner.results.scores import metric_label

CELL_LENGTH = 400  # The apps' viewers load a whole table at once, and fail on a very long cell.

_FIRST_COLUMNS = ("test_case_id", "metric_name", "score")  # 0.30's Detailed Report requires these.
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>")


def row_scores(runs: Sequence[Results]) -> dict[str, float]:
    """The scores that the job records, with the headlines first. A group has only its total."""
    scores = [(run, task.headline) for run in runs for task in run.headline_tasks]
    if not runs[0].name:  # A sweep's or a curve's headlines are many enough.
        scores += [(run, score) for run in runs for task in run.headline_tasks for score in task.scores[1:]]
    return {score_label(run, score): score.value for run, score in scores if score.value is not None}


def chart_table(bars: Mapping[str, Bar]) -> Table:
    rows = [(label, bar.score.value, bar.score.stderr) for label, bar in bars.items()]
    return Table(("metric", "score", "stderr"), rows)


def scores_table(runs: Sequence[Results]) -> Table:
    """Every score that is a number. Marks have their own column, so that 0.40's Compare can pair the labels."""
    rows = [
        (score_label(run, score, with_marks=False), score.value, score.stderr, ", ".join(score.marks))
        for run in runs
        for score in run.scores()
        if score.value is not None
    ]
    return Table(("metric", "score", "stderr", "marks"), rows)


def series_table(runs: Sequence[Results], points: Points) -> Table:
    """A row for each task and each setting of a sweep, or each checkpoint of a curve.

    0.40's viewer cuts off the name of a setting that has several options, so then each option also gets a column.
    """
    varied = list({name: None for own in points.values() for point in own for name in point.figures.get("values", ())})
    varied = varied if len(varied) > 1 else []
    rows = []
    for task, own in points.items():
        metric = next(run.task(task).headline.metric for run in runs if run.task(task).keys)
        for point in own:
            figures = point.figures
            name = f"{task} at {point.name}" if len(points) > 1 else point.name  # The viewer merges rows of one id.
            costs = (figures.get(key) and round(figures[key], 2) for key in ("passes_per_request", "seconds"))
            notes = ", ".join([figures["verdict"], *figures["marks"]])
            values = (_cell(figures["values"].get(option, "")) for option in varied)
            rows.append((name, f"{task}/{metric_label(metric)}", figures["score"], *values, *costs, notes))
    return Table((*_FIRST_COLUMNS, *varied, "passes_per_request", "seconds", "against_the_best"), rows)


def details_table(runs: Sequence[Results]) -> Table:
    """A row for each document, with its value of the task's headline metric.

    The app's Compare averages the rows, so their mean must be the true score. A headline that is not a mean over
    documents, such as a perplexity, therefore gets one row for its whole task.
    """
    rows = [(*row, weights_label(*run.weights)) for run in runs for row in _detail_rows(run)]
    return Table((*_FIRST_COLUMNS, "input", "output", "expected_output", "model"), rows)


def _detail_rows(run: Results) -> Iterator[tuple[Any, ...]]:
    setting = f" at {run.name}" if run.name else ""  # The viewer merges rows of one id.
    means: dict[str, Score] = {}
    for task, documents in run.documents.items():
        for score in run.task(task).scores[:1]:
            if _is_mean_of([document["metrics"].get(score.metric) for document in documents.values()], score.value):
                means[task] = score
            elif score.value is not None:
                yield task + setting, score_label(run, score), score.value, "", "", ""

    for sample in run.samples():
        if mean := means.get(sample["task"]):
            question = _SPECIAL_TOKEN.sub(" ", question_of(sample))  # It may be the prompt's end, with markup.
            texts = map(_cell, (question, reply_of(sample, mean.metric), target_of(sample)))
            value = float(sample["metrics"][mean.metric])
            yield f"{mean.task}/{sample['doc_id']}{setting}", score_label(run, mean), value, *texts


def _is_mean_of(parts: list[Any], value: float | None) -> bool:
    are_numbers = all(isinstance(part, int | float) for part in parts)
    return value is not None and are_numbers and math.isclose(fmean(parts), value, abs_tol=1e-9)


def _cell(text: str) -> str:
    """Shortens a long text, and shows its line breaks, which the viewers would drop."""
    text = text if len(text) <= CELL_LENGTH else text[:CELL_LENGTH] + "…"
    return " ↵ ".join(text.strip().splitlines())
