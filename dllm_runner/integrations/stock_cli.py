"""A released import path of `lm_eval_cli`."""

from dllm_runner.integrations.lm_eval_cli import CommandLineLM, run_lm_eval_cli

__all__ = ["CommandLineLM", "run_lm_eval_cli", "run_stock_cli"]

run_stock_cli = run_lm_eval_cli
