"""The entry point: choose a command, and turn how it ended into an exit status."""

import pkgutil
import signal
import sys
from importlib import import_module
from types import ModuleType

import dllm_runner
from dllm_runner import cli
from dllm_runner.cli.flags import Parser
from dllm_runner.cli.outcome import EXIT_STATUS, listing
from dllm_runner.errors import WORDED, Stopped, UserError, did_you_mean, explain
from dllm_runner.report.plain_text import open_missing_streams, show


def main(words: list[str] | None = None) -> int:
    open_missing_streams()
    # A scheduler's SIGTERM acts as Ctrl-C does, so that the finished work is written.
    on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _dispatch(sys.argv[1:] if words is None else words) or EXIT_STATUS["complete"]
    except WORDED as error:
        show(f"dllm-eval: {explain(error)}", to_stderr=True)
        return EXIT_STATUS["refused" if isinstance(error, UserError) else "failed"]
    except (KeyboardInterrupt, Stopped):
        show("dllm-eval: stopped.", to_stderr=True)
        return EXIT_STATUS["stopped"]
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)


def commands() -> dict[str, ModuleType]:
    """The modules of this package that have `add_arguments`, by the name of their command."""
    modules = {name: import_module(f"{cli.__name__}.{name}") for _, name, _ in pkgutil.iter_modules(cli.__path__)}
    return {name.replace("_", "-"): module for name, module in modules.items() if hasattr(module, "add_arguments")}


def parser_for(command: str) -> Parser:
    module = commands()[command]
    parser = Parser(prog=f"dllm-eval {command}", description=module.__doc__)
    module.add_arguments(parser)
    return parser


def _dispatch(words: list[str]) -> int | None:
    command, known = words[0] if words else "--help", commands()
    if command in known:
        return known[command].run(parser_for(command).parse(words[1:]))
    if command == "--version":
        show(dllm_runner.__version__)
    elif command in ("-h", "--help"):
        show("usage: dllm-eval COMMAND [OPTIONS]\n\nBenchmark text-diffusion models. Start with `demo`, then `run`.\n")
        show(listing({name: str(module.__doc__) for name, module in known.items()}))
        show("\nEach command has its own --help.")
    else:
        raise UserError(f"Unknown command {command!r}.{did_you_mean(command, known)} See `dllm-eval --help`.")
    return None
