"""Score the base and each checkpoint of a training, and draw score against step."""

import argparse
from dataclasses import replace
from pathlib import Path

from dllm_runner.cli.flags import Parser, add_options, given_options
from dllm_runner.cli.outcome import EXIT_STATUS
from dllm_runner.cli.report import add_plots
from dllm_runner.options import Options
from dllm_runner.report.plain_text import printable, show


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s FOLDER --tasks T1,T2 [--model BASE] [--output DIR] [--OPTION VALUE ...]"
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="A trainer's output folder, with its checkpoints.")
    add_plots(parser)
    add_options(parser)
    parser.shorten_help("dllm-eval curve outputs/sft --tasks gsm8k --limit 200 --output runs/sft")


def run(arguments: argparse.Namespace) -> int:
    options = Options.parse(given_options(arguments))
    # Unlike a run's, the default folder has no date in its name, so that the same command resumes.
    output = options.output or str(Path("runs") / f"{arguments.folder.expanduser().resolve().name}-curve")
    from dllm_runner.report.curve_views import curve_elements
    from dllm_runner.report.layout import print_elements
    from dllm_runner.run.curve import PAGE, curve

    summary = curve(arguments.folder, replace(options, output=output), plots=arguments.plots)
    if not summary:  # Under a launcher, only rank 0 has the summary.
        return EXIT_STATUS["complete"]
    print_elements(curve_elements(summary))
    show(printable(f"Plots: {Path(output) / PAGE}"))
    return EXIT_STATUS[summary["status"]]
