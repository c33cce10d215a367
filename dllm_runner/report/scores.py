"""SHIM: forwards old names until their last callers have moved."""

# ruff: noqa
# mypy: ignore-errors
from dllm_runner.report.statistics import grouped
from dllm_runner.results import Results
from dllm_runner.results.scores import metric_label
from dllm_runner.wording import some_of


def read_score(results, task, metric):
    return Results.from_json(results).task(task).score(metric)


def subtasks_of(results, name):
    return [task.name for task in Results.from_json(results).task(name).subtasks]


def headline_tasks(results):
    return [task.name for task in Results.from_json(results).headline_tasks]


def is_finished(results, name):
    return Results.from_json(results).task(name).finished
