"""Try several settings on one or more models, and weigh accuracy against speed."""

import argparse
import shlex
from pathlib import Path

from dllm_runner.cli.flags import Parser, add_options, given_options
from dllm_runner.cli.outcome import EXIT_STATUS
from dllm_runner.cli.report import add_plots
from dllm_runner.options import Options
from dllm_runner.report.plain_text import printable, show


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s --model M --tasks T --output DIR --vary OPTION=V1,V2 [--vary ...] [--OPTION VALUE ...]"
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="OPTION=V1,V2",
        help="An option, such as model, and its values; `off` unsets it. Every combination is run.",
    )
    parser.add_argument(
        "--curve",
        action="append",
        nargs="+",
        default=[],
        metavar="SAMPLER",
        help="A sampler to plot, and then values such as count=2,4. It is drawn beside plain decoding and threshold.",
    )
    parser.add_argument(
        "--y-max",
        type=float,
        metavar="PERCENT",
        help="For AUP, the best accuracy of any method compared. Default: the best in the sweep.",
    )
    add_plots(parser)
    add_options(parser)
    example = "dllm-eval sweep --model MODEL --tasks gsm8k --vary threshold=off,0.9,0.5 --output runs/sweep"
    parser.shorten_help(example, rare=["y_max"])


def run(arguments: argparse.Namespace) -> int:
    options = Options.parse(given_options(arguments))
    from dllm_runner.report.layout import print_elements
    from dllm_runner.report.sweep_views import sweep_elements
    from dllm_runner.run.sweep import PAGE, sweep

    summary = sweep(options, arguments.vary, curves=arguments.curve, y_max=arguments.y_max, plots=arguments.plots)
    if not summary:  # Under a launcher, only rank 0 has the summary.
        return EXIT_STATUS["complete"]
    print_elements(sweep_elements(summary))
    show(printable(f"Plots: {Path(str(options.output)) / PAGE}"))
    show(printable(f"For a paper's table: dllm-eval table {shlex.quote(str(options.output))} --cost"))
    return EXIT_STATUS[summary["status"]]
