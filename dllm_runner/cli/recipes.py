"""List the published settings and the suites."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="Check this recipe and print it, to read or to copy.")


def run(arguments: argparse.Namespace) -> None:
    from dllm_runner.recipes.reading import load_recipe, recipe_names, recipe_text
    from dllm_runner.recipes.suites import SUITES
    from dllm_runner.report.plain_text import printable

    if arguments.name:
        print(*map(printable, recipe_text(arguments.name).splitlines()), sep="\n")
    else:
        print("Recipes, for --recipe:")
        print(*(f"  {name:<26}{load_recipe(name).description}" for name in recipe_names()), sep="\n")
        print("\nSuites, for --tasks:")
        print(*(f"  {name:<26}{', '.join(suite.tasks)}" for name, suite in SUITES.items()), sep="\n")
