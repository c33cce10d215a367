"""SHIM: forwards old names until their last callers have moved."""

# ruff: noqa
# mypy: ignore-errors
from dllm_runner.report.paper_table import PublishedScore
