"""SHIM: forwards old names until their last callers have moved."""

# ruff: noqa
# mypy: ignore-errors
from dllm_runner.report import layout


def write_page(path, template, *, title, blocks):
    layout.write_page(path, title, blocks)
