"""Chooses the columns of a table of runs: a task and a metric for each, so that no column mixes two metrics."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.report.paper_grid import Column
from dllm_runner.results import Results, Scale
from dllm_runner.results.scores import metric_label


def choose_columns(runs: Sequence[Results], wanted: Sequence[str]) -> list[Column]:
    """Each of `wanted` is TASK or TASK:METRIC, and may end in =TITLE. By default, each headline task is a column."""
    words = [part.strip() for word in wanted for part in ([word] if ":" in word or "=" in word else word.split(","))]
    if words:
        columns = [_asked_column(runs, word) for word in words]
    else:
        columns = [column for task in _headline_tasks(runs) for column in _headline_columns(runs, task)]
    if not columns:
        raise UserError(f"{', '.join(run.name for run in runs)}: no task has a score. Finish a run first.")
    columns = list(dict.fromkeys(columns))
    titles = Counter(column.title for column in columns)
    return [replace(c, title=f"{c.title} ({metric_label(c.metric)})") if titles[c.title] > 1 else c for c in columns]


def _headline_tasks(runs: Sequence[Results]) -> list[str]:
    return list(dict.fromkeys(task.name for run in runs for task in run.headline_tasks))


def _headline_columns(runs: Sequence[Results], task: str) -> list[Column]:
    """One column, for a metric that every run has. If there is none, each run's own headline gets a column."""
    offered = [own for run in runs if (own := _finite_metrics(run, task))]
    common = [metric for own in offered for metric in own if all(metric in other for other in offered)]
    return [_column(runs, task, metric) for metric in common[:1] or [own[0] for own in offered]]


def _asked_column(runs: Sequence[Results], word: str) -> Column:
    name, _, title = word.partition("=")
    task, _, wanted = name.partition(":")
    metrics = list(dict.fromkeys(metric for run in runs for metric in _finite_metrics(run, task)))
    if not metrics:
        known = _headline_tasks(runs)
        hint = did_you_mean(task, known) or f" They have {', '.join(known) or 'none'}."
        raise UserError(f"No run has a score for {task!r}.{hint}")
    matching = [metric for metric in metrics if wanted in (metric, *metric.split(","))]
    if wanted and not matching:
        raise UserError(f"{task} has no metric {wanted!r}. Choose from: {'; '.join(metrics)}.")
    column = _column(runs, task, matching[0]) if wanted else _headline_columns(runs, task)[0]
    return replace(column, title=title or task)


def _finite_metrics(run: Results, task: str) -> list[str]:
    return [score.metric for score in run.task(task).scores if score.value is not None]


def _column(runs: Sequence[Results], task: str, metric: str) -> Column:
    having = [run.tasks[task] for run in runs if run.task(task).value(metric) is not None]
    scale = Scale.common(own.score(metric).scale for own in having)
    return Column(task, task, metric, scale, having[0].higher_wins(metric))
