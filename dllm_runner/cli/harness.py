"""Run lm-eval's own command line, with --model dllm."""

import argparse

from dllm_runner.cli.flags import Parser


def add_arguments(parser: Parser) -> None:
    parser.passes_words_on = True  # The flags are lm-eval's, and so is their help.


def run(arguments: argparse.Namespace) -> None:
    from dllm_runner.integrations.lm_eval_cli import run_lm_eval_cli

    asks_for_help = arguments.words in ([], ["-h"], ["--help"])
    run_lm_eval_cli(["run", "--help"] if asks_for_help else arguments.words)
