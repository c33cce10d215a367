"""SHIM: forwards old names until their last callers have moved."""

# ruff: noqa
# mypy: ignore-errors
from dllm_runner.results import Results


def cost_of(results, name):
    return Results.from_json(results).task(name).mean_cost
