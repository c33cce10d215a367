"""Print a script that makes your shell complete dllm-eval's commands."""

import argparse

import shtab

from dllm_runner.cli.main import commands, parser_for
from dllm_runner.options import SPECS
from dllm_runner.options.recipes.reading import recipe_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh"), help='Load it with: eval "$(dllm-eval completion bash)"')


def run(arguments: argparse.Namespace) -> None:
    parser = argparse.ArgumentParser(prog="dllm-eval")
    parser.add_argument("--version", action="store_true", help="Print the version")
    subparsers = parser.add_subparsers()
    for name, module in commands().items():
        command = subparsers.add_parser(name, help=module.__doc__, parents=[parser_for(name)], add_help=False)
        for action in command._actions:
            _describe_values(action)
    print(shtab.complete(parser, shell=arguments.shell))


def _describe_values(action: argparse.Action) -> None:
    """Tells the shell a flag's values. The real parsers have no `choices`, since the options word their own errors."""
    spec = SPECS.get(action.dest)
    if action.dest == "recipe":
        action.choices = recipe_names()
    elif spec and spec.choices:
        action.choices = spec.choices
    elif action.nargs != 0 and not action.choices and (not spec or spec.kind in ("text", "names")):
        vars(action)["complete"] = shtab.FILE
