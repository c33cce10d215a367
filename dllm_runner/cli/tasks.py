"""dllm-eval tasks"""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from dllm_runner.cli.flags import add_options, given_options
from dllm_runner.cli.outcome import EXIT_STATUS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pattern", nargs="?", metavar="PATTERN", help="Part of a name, or a glob such as 'mmlu_*'.")
    parser.add_argument("--copy", nargs=2, metavar=("NAME", "DIR"), help="Write an editable copy of a task or group.")
    add_options(parser, ["include_path"])


def run(arguments: argparse.Namespace) -> int:
    from dllm_runner.tasks.catalog.selection import list_tasks

    include_path = given_options(arguments).get("include_path", ())
    if arguments.copy:
        return _copy(arguments.copy[0], Path(arguments.copy[1]).expanduser(), include_path)
    kinds = list_tasks(arguments.pattern, include_path)
    print(*(name if kind == "task" else f"{name}  ({kind})" for name, kind in kinds.items()), sep="\n")
    return EXIT_STATUS["complete"]


def _copy(name: str, folder: Path, include_path: Sequence[str]) -> int:
    from dllm_runner.tasks.catalog.copying import copy_task

    print(*copy_task(name, folder, include_path), sep="\n")
    print("Run the copy with", shlex.join(["--include-path", str(folder), "--tasks", name]))
    return EXIT_STATUS["complete"]
