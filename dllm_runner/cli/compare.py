"""Say whether runs differ by more than noise, and on which documents."""

import argparse
import json
from pathlib import Path

from dllm_runner.cli.outcome import EXIT_STATUS
from dllm_runner.cli.report import add_plots
from dllm_runner.report.plain_text import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="Run folders, ours or lm-eval's. The first is the baseline."
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="Print JSON, with every subtask and flipped document.")
    form.add_argument("--markdown", action="store_true", help="Print Markdown.")
    parser.add_argument("--html", type=Path, metavar="FILE", help="Also write a page.")
    add_plots(parser)


def run(arguments: argparse.Namespace) -> int:
    from dllm_runner.report.comparison import compare
    from dllm_runner.report.comparison_views import comparison_elements, comparison_plots, write_comparison_page
    from dllm_runner.report.layout import print_elements, to_markdown
    from dllm_runner.report.plots import save_plots

    comparison = compare(arguments.runs)
    if arguments.html:
        write_comparison_page(comparison, arguments.html.expanduser())
    if arguments.plots:
        beside = arguments.html.expanduser().parent if arguments.html else Path()
        save_plots(comparison_plots(comparison), beside, arguments.plots)
    if arguments.json:
        show(json.dumps(comparison, indent=2))
    elif arguments.markdown:
        show(to_markdown(comparison_elements(comparison)).removesuffix("\n"))
    else:
        print_elements(comparison_elements(comparison))
    return EXIT_STATUS["complete"]
