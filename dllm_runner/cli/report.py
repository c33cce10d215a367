"""Write a run's or a sweep's page again, and save its plots for print."""

import argparse
from pathlib import Path

from dllm_runner.cli.outcome import EXIT_STATUS
from dllm_runner.report.plain_text import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="A run folder, ours or lm-eval's, or a sweep's folder.")
    parser.add_argument("--html", type=Path, metavar="FILE", help="Where to write. Default: in the folder.")
    add_plots(parser)


def add_plots(parser: argparse.ArgumentParser) -> None:
    """The flag of every command that draws."""
    parser.add_argument(
        "--plots",
        choices=("pdf", "png"),
        metavar="pdf|png",
        help="Also save each plot for print in plots/, with its data as CSV.",
    )


def run(arguments: argparse.Namespace) -> int:
    from dllm_runner.report.run_page import write_report
    from dllm_runner.report.sweep_views import write_sweep_page
    from dllm_runner.report.tradeoff import read_sweep

    folder, path = Path(arguments.run).expanduser(), arguments.html and arguments.html.expanduser()
    if summary := read_sweep(folder):
        path = path or folder / "sweep.html"
        write_sweep_page(summary, path, arguments.plots)
    else:
        path = write_report(folder, path, arguments.plots)
    show(path)
    return EXIT_STATUS["complete"]
