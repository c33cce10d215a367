"""SHIM: forwards old names until their last callers have moved."""

# ruff: noqa
# mypy: ignore-errors
from dllm_runner.plugin.scores import chart_table


def chart_rows(runs):
    return chart_table(runs).rows
