"""List the tasks, or copy one to edit."""

import argparse
import shlex
from pathlib import Path

from dllm_runner.cli.flags import add_options, given_options
from dllm_runner.report.plain_text import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pattern", nargs="?", metavar="PATTERN", help="Part of a name, or a glob such as 'mmlu_*'.")
    parser.add_argument("--copy", nargs=2, metavar=("NAME", "DIR"), help="Write an editable copy of a task or group.")
    add_options(parser, ["include_path"])


def run(arguments: argparse.Namespace) -> None:
    from dllm_runner.tasks.catalog.copying import copy_task
    from dllm_runner.tasks.catalog.selection import list_tasks

    include_path = given_options(arguments).get("include_path", ())
    if arguments.copy:
        name, folder = arguments.copy[0], Path(arguments.copy[1]).expanduser()
        show("\n".join(map(str, copy_task(name, folder, include_path))))
        show(f"Run the copy with {shlex.join(['--include-path', str(folder), '--tasks', name])}")
    else:
        kinds = list_tasks(arguments.pattern, include_path)
        show("\n".join(name if kind == "task" else f"{name}  ({kind})" for name, kind in kinds.items()))
