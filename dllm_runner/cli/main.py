"""The entry point: choose a command, and turn how it ended into an exit status."""

import pkgutil
import signal
import sys
from importlib import import_module
from types import ModuleType

import dllm_runner
from dllm_runner import cli
from dllm_runner.cli.flags import Parser
from dllm_runner.cli.outcome import EXIT_STATUS
from dllm_runner.errors import WORDED, Stopped, UserError, did_you_mean, explain
from dllm_runner.report.plain_text import printable
from dllm_runner.run.closed_pipes import ignoring_closed_pipes


@ignoring_closed_pipes()
def main(words: list[str] | None = None) -> int:
    # A scheduler's SIGTERM acts as Ctrl-C does, so that what was finished is written.
    on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _dispatch(sys.argv[1:] if words is None else words) or EXIT_STATUS["complete"]
    except WORDED as error:
        print("dllm-eval:", "\n".join(map(printable, explain(error).splitlines())), file=sys.stderr)
        return EXIT_STATUS["refused" if isinstance(error, UserError) else "failed"]
    except (KeyboardInterrupt, Stopped):
        print("dllm-eval: stopped.", file=sys.stderr)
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
        print(dllm_runner.__version__)
    elif command in ("-h", "--help"):
        print("usage: dllm-eval COMMAND [OPTIONS]\n\nBenchmark text-diffusion models. Start with `demo`, then `run`.\n")
        print(*(f"  {name:<16}{module.__doc__}" for name, module in known.items()), sep="\n")
        print("\nEach command has its own --help.")
    else:
        raise UserError(f"Unknown command {command!r}.{did_you_mean(command, known)} See `dllm-eval --help`.")
    return None
