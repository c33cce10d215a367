"""Write the page of a run, a sweep or a folder of runs, and save its plots for print."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dllm_runner.cli.outcome import EXIT_STATUS
from dllm_runner.errors import UserError
from dllm_runner.report.plain_text import show

if TYPE_CHECKING:
    from dllm_runner.results import Results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="FOLDER", help="A run, ours or lm-eval's, a sweep, or a folder of runs.")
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
    from dllm_runner.report.run_list import PAGE, write_run_list
    from dllm_runner.report.run_page import write_report
    from dllm_runner.report.run_sets import find_runs, is_run
    from dllm_runner.report.sweep_views import write_sweep_page
    from dllm_runner.report.tradeoff import read_sweep

    folder, path = Path(arguments.run).expanduser(), arguments.html and arguments.html.expanduser()
    if summary := read_sweep(folder):
        path = path or folder / "sweep.html"
        write_sweep_page(summary, path, arguments.plots, folder)
    elif not is_run(folder) and _is_a_list(*(found := find_runs(folder))):
        if arguments.plots:
            raise UserError("A list of runs has no plot. Name one run or a sweep, or use `dllm-eval compare --plots`.")
        write_run_list(folder, *found, path := path or folder / PAGE)
    else:
        path = write_report(folder, path, arguments.plots)
    show(path)
    return EXIT_STATUS["complete"]


def _is_a_list(runs: Sequence["Results"], unreadable: Sequence[str]) -> bool:
    """A lone run of lm-eval's is not a list, although lm-eval writes it into a subfolder of its `--output_path`."""
    return len(runs) + len(unreadable) > 1 or any(run.is_ours or run.name.count("/") > 1 for run in runs)
