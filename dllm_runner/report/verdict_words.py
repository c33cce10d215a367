"""SHIM: forwards old names until their last callers have moved."""

# ruff: noqa
# mypy: ignore-errors
from dllm_runner.report.comparison_views import to_settle, to_settle_the_largest, verdict_cell
