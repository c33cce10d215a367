"""A job's results in the shapes that the apps show: its scores under their full labels, and three tables."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from dllm_runner.plugin.base_run import BASE_NAME
from dllm_runner.plugin.labels import (
    SHORTEST_WORD,
    WIDE_CHART_LENGTH,
    fit_under_chart,
    short_metric,
    shorten,
    symbols,
    whose,
)
from dllm_runner.report.tables import Table
from dllm_runner.results import Results, Sample, Score
from dllm_runner.results.scores import metric_label

CELL_LENGTH = 400  # The apps' viewers load a whole table at once, and fail on a very long cell.

RunScore = tuple[Results, Score]

_DETAIL_COLUMNS = ("test_case_id", "metric_name", "score", "input", "output", "expected_output", "model")


def row_scores(runs: Sequence[Results]) -> dict[str, float]:
    """The scores of the job's row, with the headlines first. A group shows only its total."""
    scores = headlines(runs) if runs[0].name else [*headlines(runs), *other_metrics(runs)]  # A sweep has enough.
    return {label(run, score): score.value for run, score in scores if score.value is not None}


def scores_table(runs: Sequence[Results]) -> Table:
    """Every score, under its full label."""
    scores = [item for run in runs for item in _every_score([run])]
    return _labelled([label(*item) for item in scores], scores)


def chart_table(runs: Sequence[Results]) -> Table:
    """The table that the current app opens first, and charts with its labels side by side.

    It is the fullest table whose labels stay apart, or the fullest of all if none does. Full labels are preferred,
    since the app's Compare pairs two jobs' scores by label.
    """
    tables = []
    for scores in map(by_task, (_every_score(runs), _with_values(headlines(runs)))):
        tables.append(_labelled([label(*item) for item in scores], scores))
        if all(run.status == "complete" for run in runs):  # A short label has no symbol for a stopped run.
            tables.append(_labelled([_short_label(*item, WIDE_CHART_LENGTH / len(scores)) for item in scores], scores))
    return next((t for t in tables if fit_under_chart([row[0] for row in t.rows], WIDE_CHART_LENGTH)), tables[0])


def details_table(runs: Sequence[Results]) -> Table:
    """A row for each document and metric. The app's Compare averages them, so each average must be the true score.

    A metric that is not a mean over documents, such as perplexity, therefore gets one row for its whole task.
    """
    return Table(_DETAIL_COLUMNS, [(*row, whose(*run.weights)) for run in runs for row in _detail_rows(run)])


def headlines(runs: Sequence[Results]) -> list[RunScore]:
    return [(run, task.headline) for run in runs for task in run.headline_tasks]


def other_metrics(runs: Sequence[Results]) -> list[RunScore]:
    """The further scores of the headline tasks."""
    return [(run, score) for run in runs for task in run.headline_tasks for score in task.scores[1:]]


def by_task(scores: list[RunScore]) -> list[RunScore]:
    """Brings each task's scores together, and otherwise keeps their order."""
    tasks = [score.task for _, score in scores]
    return sorted(scores, key=lambda item: tasks.index(item[1].task))


def label(run: Results, score: Score) -> str:
    """The app shows nothing but a label and a number, so the label carries every caveat."""
    marks = score.marks if run.status == "complete" else (f"{run.status} run", *score.marks)
    caveats = f" ({', '.join(marks)})" if marks else ""
    return f"{score.task}/{metric_label(score.metric)}{_setting(run)}{caveats}"


def _short_label(run: Results, score: Score, room: float) -> str:
    """Where a task has several metrics, even the headline is named, since another job may have another headline."""
    metrics = run.tasks[score.task].keys
    metric = short_metric(score.metric, metrics) if len(metrics) > 1 else ""
    setting = ["base"] if run.name == BASE_NAME else run.name.split("+")
    return shorten([score.task, metric, *setting], room, shortest=SHORTEST_WORD, suffix=symbols(score.marks))


def _setting(run: Results) -> str:
    return f" at {run.name}" if run.name else ""


def _every_score(runs: Sequence[Results]) -> list[RunScore]:
    """For each run, the scores of the job's row, and then those inside its groups."""
    scores = []
    for run in runs:
        totals = {task.name for task in run.headline_tasks}
        scores += headlines([run]) + other_metrics([run])
        scores += [(run, score) for score in run.scores() if score.task not in totals]
    return _with_values(scores)


def _with_values(scores: list[RunScore]) -> list[RunScore]:
    """The apps cannot show a score that is not a number."""
    return [(run, score) for run, score in scores if score.value is not None]


def _labelled(labels: Sequence[str], scores: Sequence[RunScore]) -> Table:
    rows = [(text, score.value, score.stderr) for text, (_, score) in zip(labels, scores, strict=True)]
    return Table(("metric", "score", "stderr"), rows)


def _detail_rows(run: Results) -> Iterator[tuple[Any, ...]]:
    means: dict[str, dict[str, str]] = defaultdict(dict)  # By task and key, the label.
    for task, documents in run.documents.items():
        for score in run.task(task).scores:
            if _is_mean_of([document["metrics"].get(score.metric) for document in documents.values()], score.value):
                means[task][score.metric] = label(run, score)
            elif score.value is not None:
                yield task, label(run, score), score.value, "", "", ""

    for sample in run.samples():
        case = f"{sample['task']}/{sample['doc_id']}{_setting(run)}"  # The viewer merges rows that share an id.
        for metric, name in means[sample["task"]].items():
            yield case, name, float(sample["metrics"][metric]), *_texts(sample)


def _is_mean_of(parts: list[Any], value: float | None) -> bool:
    numbers = all(isinstance(part, int | float) for part in parts)
    return value is not None and numbers and math.isclose(fmean(parts), value, abs_tol=1e-9)


def _texts(sample: Sample) -> tuple[str, str, str]:
    """The end of the prompt, where the question is; the reply or the likeliest choice; and the target."""
    prompt, reply, target = sample["prompt"], sample["replies"][0], sample["target"]
    choices, likeliest = sample.get("choices") or [], next(iter(sample["extracted"].values()), None)
    if len(choices) > 1 and isinstance(likeliest, int):
        options = choices if len(set(choices)) > 1 else sample.get("contexts", choices)
        reply = options[likeliest]
        target = options[target] if isinstance(target, int) and 0 <= target < len(options) else target
    prompt = prompt if len(prompt) <= CELL_LENGTH else "…" + prompt[-CELL_LENGTH:]
    return _one_line(prompt), _shorten(str(reply)), _shorten(str(target))


def _shorten(text: str) -> str:
    return _one_line(text if len(text) <= CELL_LENGTH else text[:CELL_LENGTH] + "…")


def _one_line(text: str) -> str:
    """The viewers drop line breaks, which would run words together."""
    return " ↵ ".join(text.strip().splitlines())
