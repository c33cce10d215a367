"""dllm-eval harness"""

import argparse

from dllm_runner.cli.outcome import EXIT_STATUS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags are lm-eval's, and so is their help."""


def run(arguments: argparse.Namespace) -> int:
    from dllm_runner.integrations.stock_cli import run_lm_eval_cli

    asks_for_help = arguments.words in ([], ["-h"], ["--help"])
    run_lm_eval_cli(["run", "--help"] if asks_for_help else arguments.words)
    return EXIT_STATUS["complete"]
