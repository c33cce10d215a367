"""List the published settings and the suites."""

import argparse

from dllm_runner.cli.outcome import listing
from dllm_runner.report.plain_text import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="Check this recipe and print it, to read or to copy.")


def run(arguments: argparse.Namespace) -> None:
    from dllm_runner.options.recipes.reading import load_recipe, recipe_names, recipe_text
    from dllm_runner.options.recipes.suites import SUITES

    if arguments.name:
        show("\n".join(recipe_text(arguments.name).splitlines()))
    else:
        show("Recipes, for --recipe:")
        show(listing({name: load_recipe(name).description for name in recipe_names()}))
        show("\nSuites, for --tasks:")
        show(listing({name: ", ".join(suite.tasks) for name, suite in SUITES.items()}))
