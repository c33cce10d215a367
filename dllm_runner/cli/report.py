"""dllm-eval report"""

import argparse
from pathlib import Path

from dllm_runner.cli.outcome import EXIT_STATUS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="A run folder, ours or lm-eval's.")
    parser.add_argument("--html", type=Path, metavar="FILE", help="Where to write. Default: report.html in the folder.")


def run(arguments: argparse.Namespace) -> int:
    from dllm_runner.report.run_page import write_report

    print(write_report(arguments.run, arguments.html and arguments.html.expanduser()))
    return EXIT_STATUS["complete"]
