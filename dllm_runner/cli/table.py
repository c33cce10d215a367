"""Print a paper's table: runs as rows, and tasks as columns."""

import argparse
import shutil
import sys

from dllm_runner.cli.outcome import EXIT_STATUS
from dllm_runner.options.declaring import OFF
from dllm_runner.report.plain_text import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s RUN [RUN ...] [--format text|markdown|latex|csv] [OPTIONS]"
    parser.add_argument("runs", nargs="+", metavar="RUN", help="Run folders, ours or lm-eval's, or folders of runs.")
    parser.add_argument("--format", choices=("text", "markdown", "latex", "csv"), default="text", help="Default: text.")
    parser.add_argument(
        "--names",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="One for each row, run, or row of one model. Runs of one name share a row. Default: the folders' names.",
    )
    parser.add_argument(
        "--tasks",
        nargs="+",
        action="extend",
        default=[],
        metavar="TASK[:METRIC][=TITLE]",
        help="The columns. Default: every task's headline metric.",
    )
    parser.add_argument("--mean", action="store_true", help="Add the mean of the percentages.")
    parser.add_argument(
        "--cost", action="store_true", help="Add each task's passes, TPF, tokens a second and speed-up over plain."
    )
    parser.add_argument("--by", metavar="COLUMN", help="Split each score by a column of the documents, such as level.")
    parser.add_argument("--no-intervals", action="store_true", help="Leave the 95%% intervals out.")
    parser.add_argument(
        "--recipe",
        action="append",
        help="A recipe whose published scores make a row, or `off`. Default: those that the runs used.",
    )


def run(arguments: argparse.Namespace) -> int:
    from dllm_runner.options.recipes.reading import load_recipe
    from dllm_runner.report.paper_table import PublishedScore, build_table, recipe_titles

    published = arguments.recipe and {
        title: [
            PublishedScore(task, entry.metric, entry.published, True, _caveat(entry.publication.measured_with))
            for task, entry in load_recipe(name).entries.items()
            if entry.published is not None
        ]
        for name, title in recipe_titles(arguments.recipe).items()
        if name != OFF
    }
    table = build_table(
        arguments.runs,
        names=arguments.names,
        tasks=arguments.tasks,
        mean=arguments.mean,
        cost=arguments.cost,
        by=arguments.by,
        published=published,
    )
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    show(table.render(arguments.format, intervals=not arguments.no_intervals, width=width).removesuffix("\n"))
    return EXIT_STATUS["complete"]


def _caveat(measured_with: str | None) -> str | None:
    return measured_with and f"measured with {measured_with}"
