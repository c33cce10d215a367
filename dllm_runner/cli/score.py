"""Score a run's answers again, or replies made elsewhere, with no model."""

import argparse
from pathlib import Path

from dllm_runner.cli.flags import add_options, given_options
from dllm_runner.cli.outcome import conclude
from dllm_runner.cli.run import default_output
from dllm_runner.errors import UserError
from dllm_runner.options import Options, names_with
from dllm_runner.options.declaring import Trait


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (RUN | --task T --replies FILE.jsonl) --output DIR [--OPTION VALUE ...]"
    parser.add_argument("run", nargs="?", metavar="RUN", type=Path, help="A run folder, whose answers to score again.")
    parser.add_argument(
        "--task", "--tasks", help="The task that the replies answer. With RUN, only these of its tasks are scored."
    )
    parser.add_argument(
        "--replies",
        metavar="FILE",
        type=Path,
        help="JSON lines with task_id or doc_id, and reply, completion or solution. Lines with one id are samples.",
    )
    add_options(parser, names_with(Trait.RESCORING))


def run(arguments: argparse.Namespace) -> int:
    if bool(arguments.run) == bool(arguments.replies) or (arguments.replies and not arguments.task):
        raise UserError("Name either a run folder, or both --task and --replies. See `dllm-eval score --help`.")
    given = {"output": default_output(), **given_options(arguments)}
    if arguments.task:
        given["tasks"] = arguments.task
    options = Options.parse(given)
    from dllm_runner.run.score import score_replies, score_run

    if arguments.run:
        return conclude(score_run(arguments.run.expanduser(), given), options)
    return conclude(score_replies(arguments.replies.expanduser(), options), options)
