"""SHIM: forwards old names until their last callers have moved."""

# ruff: noqa
# mypy: ignore-errors
from dllm_runner.analysis.run_sets import saved_series
from dllm_runner.results import Results as Run

read_run = Run.load


def saved_sweep(folder):
    return saved_series(folder / "sweep.json")
