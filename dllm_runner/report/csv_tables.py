"""SHIM: forwards old names until their last callers have moved."""

# ruff: noqa
# mypy: ignore-errors
from dllm_runner.report import tables


def write_csv(path, header, rows):
    tables.write_csv(path, tables.Table(header, list(rows)))
