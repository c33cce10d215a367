"""dllm-eval tasks"""

import argparse

from dllm_runner.cli.flags import add_options, given_options
from dllm_runner.cli.outcome import EXIT_STATUS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pattern", nargs="?", metavar="PATTERN", help="Part of a name, or a glob such as 'mmlu_*'.")
    add_options(parser, ["include_path"])


def run(arguments: argparse.Namespace) -> int:
    from dllm_runner.harness.catalog import list_tasks

    kinds = list_tasks(arguments.pattern, given_options(arguments).get("include_path", ()))
    print(*(name if kind == "task" else f"{name}  ({kind})" for name, kind in kinds.items()), sep="\n")
    return EXIT_STATUS["complete"]
