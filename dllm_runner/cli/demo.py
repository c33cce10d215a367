"""Score ModernBERT on a small quiz, to see how it all works."""

import argparse

from dllm_runner.cli.flags import Parser, add_options, given_options
from dllm_runner.cli.run import evaluate_and_report
from dllm_runner.options import Options

_DEMO = {"model": "answerdotai/ModernBERT-base", "tasks": "quiz_choice,quiz_short_answer"}


def add_arguments(parser: Parser) -> None:
    parser.description = (
        f"{parser.description}\nIt downloads {_DEMO['model']} (600 MB). The quiz is model-written, and is no benchmark."
    )
    add_options(parser)
    parser.shorten_help("dllm-eval demo --output runs/demo")


def run(arguments: argparse.Namespace) -> int:
    return evaluate_and_report(Options.parse(_DEMO | given_options(arguments)), arguments.command_line)
