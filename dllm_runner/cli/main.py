"""The entry point: choose a command, and turn how it ended into an exit status."""

import os
import sys
from argparse import Namespace
from importlib import import_module
from types import ModuleType

import dllm_runner
from dllm_runner.cli.flags import Parser
from dllm_runner.cli.outcome import EXIT_STATUS, interrupt_on_sigterm
from dllm_runner.errors import WORDED, Stopped, UserError, did_you_mean, explain
from dllm_runner.report.plain_text import printable

# Each has a module here with `add_arguments(parser)` and `run(arguments)`, which returns the exit status.
COMMANDS = {
    "run": "Evaluate a model on some tasks",
    "score": "Score a run's answers again, or replies made elsewhere, with no model",
    "demo": "Score ModernBERT on a small quiz, to see how it all works",
    "tasks": "List the tasks, or copy one to edit",
    "recipes": "List the published settings and the suites",
    "compare": "Compare runs, document by document",
    "sweep": "Try several settings on one loaded model, and weigh accuracy against speed",
    "report": "Write a run's report.html again",
    "harness": "Run lm-eval's own command line, with --model dllm",
    "completion": "Print the script that completes these commands in a shell",
    "install-plugin": "Put the plugin into Transformer Lab",
}


def main(words: list[str] | None = None) -> int:
    try:
        with interrupt_on_sigterm():
            return _dispatch(sys.argv[1:] if words is None else words)
    except WORDED as error:
        print("dllm-eval:", "\n".join(map(printable, explain(error).splitlines())), file=sys.stderr)
        return EXIT_STATUS["refused" if isinstance(error, UserError) else "failed"]
    except (KeyboardInterrupt, Stopped):
        print("dllm-eval: stopped.", file=sys.stderr)
        return EXIT_STATUS["stopped"]
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_STATUS["failed"]


def parser_for(command: str) -> Parser:
    parser = Parser(prog=f"dllm-eval {command}", description=f"{COMMANDS[command]}.")
    _module(command).add_arguments(parser)
    return parser


def _dispatch(words: list[str]) -> int:
    command = words[0] if words else "--help"
    if command == "--version":
        print(dllm_runner.__version__)
    elif command in ("-h", "--help"):
        print(
            "usage: dllm-eval COMMAND [OPTIONS]\n\nBenchmark text-diffusion models. Each command has its own --help.\n"
        )
        print(*(f"  {name:<16}{summary}" for name, summary in COMMANDS.items()), sep="\n")
    elif command == "harness":  # Its flags are lm-eval's to parse.
        return int(_module(command).run(Namespace(words=words[1:])))
    elif command in COMMANDS:
        return int(_module(command).run(parser_for(command).parse(words[1:])))
    else:
        raise UserError(f"Unknown command {command!r}.{did_you_mean(command, COMMANDS)} See `dllm-eval --help`.")
    return EXIT_STATUS["complete"]


def _module(command: str) -> ModuleType:
    return import_module(f"dllm_runner.cli.{command.replace('-', '_')}")
