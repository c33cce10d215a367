"""Show the reply to one prompt, and how it came about."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from dllm_runner.cli.flags import Parser, add_options, given_options
from dllm_runner.errors import UserError
from dllm_runner.options import SPECS, Options
from dllm_runner.report.plain_text import ignoring_closed_pipe, printable
from dllm_runner.run.generate_options import FOR_A_DOCUMENT

if TYPE_CHECKING:
    from dllm_runner.models.tokenizer import Tokenizer
    from dllm_runner.run.generate import Watcher

_BETWEEN_REPLIES = "\n\n---\n\n"


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "prompt", nargs="?", metavar="PROMPT", help="The text, or else stdin. <gap> marks a place to fill in."
    )
    parser.add_argument("--task", metavar="T", help="Take the prompt from this task, as a run would.")
    parser.add_argument("--doc", metavar="N", type=int, help="The task's document, from 0.")
    parser.add_argument("--html", metavar="FILE", type=Path, help="Write a replay of the canvas, step by step.")
    add_options(parser, (name for name in SPECS if name in FOR_A_DOCUMENT))
    parser.shorten_help('dllm-eval generate --model MODEL "Why is the sky blue?" --html sky.html')


def run(arguments: argparse.Namespace) -> None:
    options = Options.parse(given_options(arguments) | ({"tasks": arguments.task} if arguments.task else {}))
    if options.tasks and (arguments.prompt is not None or (arguments.doc or 0) < 0):
        raise UserError("With --task, name its document by --doc, from 0, and give no prompt.")
    if not options.tasks and (arguments.doc is not None or (arguments.prompt is None and sys.stdin.isatty())):
        raise UserError("Give a prompt, pipe one in, or pass --task and --doc.")
    prompt = _piped_prompt() if arguments.prompt in (None, "-") and not options.tasks else arguments.prompt
    from dllm_runner.run.generate import answer_all, open_for_generating, requests_for_document, requests_for_prompts

    applied, model = open_for_generating(options)
    if arguments.html and not model.family:
        raise UserError("A backend or a server has no canvas to replay. Leave --html out.")
    if options.tasks:
        requests = requests_for_document(applied, model, arguments.doc or 0)
    else:
        requests = list(requests_for_prompts(applied, model, [prompt], _tell_seed))
    with _live_canvas(options.show_progress) as watch:
        generated = answer_all(model, requests, watch)
    reply = _BETWEEN_REPLIES.join(str(found.answer.text) for found in generated)
    with ignoring_closed_pipe(sys.stdout):
        print(_safe(reply) if sys.stdout.isatty() else reply, flush=True)
    if arguments.html:
        from dllm_runner.report.replay_page import write_replay

        prompts, answers = [found.prompt for found in generated], [found.answer for found in generated]
        write_replay(arguments.html.expanduser(), prompts, answers)


def _tell_seed(seed: int) -> None:
    with ignoring_closed_pipe(sys.stderr):
        print(f"To draw the same again, pass --seed {seed}.", file=sys.stderr)


def _piped_prompt() -> str:
    from dllm_runner.user_files import decode

    if not (prompt := decode(sys.stdin.buffer.read(), "The piped prompt").rstrip("\n")):
        raise UserError("Nothing was piped in. Give a prompt, or pass --task and --doc.")
    return prompt


@contextmanager
def _live_canvas(show: bool) -> Iterator["Watcher"]:
    """Shows the canvas as it fills. It draws only on a terminal, and erases it at the end."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=True, quiet=not show)
    with Live(console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as live:

        def watch(canvas: tuple[int, ...], tokenizer: "Tokenizer") -> None:
            text = Text()
            for masked, run in groupby(canvas, tokenizer.mask_id.__eq__):
                ids = list(run)
                text.append("░" * len(ids) if masked else _safe(tokenizer.decode(ids)), "dim" if masked else "")
            live.update(text, refresh=True)

        yield watch


def _safe(text: str) -> str:
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))
