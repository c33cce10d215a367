"""Evaluate a model on some tasks."""

import argparse
import secrets
import shlex
import time
from dataclasses import replace
from pathlib import Path

from dllm_runner import events
from dllm_runner.cli.flags import Parser, add_options, given_options
from dllm_runner.cli.outcome import EXIT_STATUS, conclude
from dllm_runner.errors import redact
from dllm_runner.options import Options
from dllm_runner.report.plain_text import show


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s --model M [--adaptor A] --tasks T1,T2 [--output DIR] [--OPTION VALUE ...]"
    parser.add_argument("--dry-run", action="store_true", help="Print the first prompt, and estimate time and memory.")
    add_options(parser)
    parser.shorten_help(
        "dllm-eval run --model GSAI-ML/LLaDA-8B-Base --tasks gsm8k,piqa --limit 100 --output runs/first"
    )


def run(arguments: argparse.Namespace) -> int:
    options = Options.parse(given_options(arguments))
    if not arguments.dry_run:
        return evaluate_and_report(options, arguments.command_line)
    from dllm_runner.run.dry_run import dry_run

    return EXIT_STATUS["complete" if dry_run(options, show) else "failed"]


def evaluate_and_report(options: Options, command_line: list[str]) -> int:
    resumes = [word for word in command_line if word != "--overwrite"]
    is_new_folder = not options.output
    if is_new_folder:  # Always write a folder, so that a forgotten --output cannot lose hours of work.
        options = replace(options, output=default_output())
        resumes += ["--output", str(options.output)]
    from dllm_runner.run.evaluate import run_evaluation

    has_begun = is_complete = False

    def listen(event: events.Event) -> None:
        nonlocal has_begun
        if isinstance(event, events.Started):
            has_begun = True
            if options.show_progress and is_new_folder:  # Say so now, since a killed run prints nothing later.
                show(f"Writing to {options.output}. Name that as --output to resume.")

    try:
        results = run_evaluation(options, listeners=[listen])  # Empty for a rank that only served another.
        is_complete = results.get("status", "complete") == "complete"
    finally:
        if has_begun and not is_complete:
            show(redact(f"To resume: {shlex.join(resumes)}"), to_stderr=True)
    return conclude(results, options) if results else EXIT_STATUS["complete"]


def default_output() -> str:
    """A new folder's name. Its random end keeps apart runs that start in one second, even on several machines."""
    return str(Path("runs") / f"{time.strftime('%Y-%m-%d-%H%M%S')}-{secrets.token_hex(3)}")
