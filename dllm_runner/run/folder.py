"""SHIM: forwards old names until their last callers have moved."""

# ruff: noqa
# mypy: ignore-errors
from dllm_runner.results.folder import claim_folder
from dllm_runner.run.run_recipe import keep_samplers
