"""List the published samplers, with their papers and arguments."""

import argparse
import inspect
import textwrap

from dllm_runner.report.plain_text import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no arguments."""


def run(arguments: argparse.Namespace) -> None:
    from dllm_runner.samplers.loading import load_sampler, shipped_names

    for sampler in map(load_sampler, shipped_names()):
        defaults = ",".join(f"{name}={parameter.default}" for name, parameter in sampler.parameters.items())
        about = str(inspect.getdoc(inspect.getmodule(sampler.function))).replace("\n\n", "\n")
        show(f"{sampler.name}\n{textwrap.indent(about, '  ')}\n  Defaults: {defaults}\n")
    show("Use one with --sampler NAME --sampler-args name=value, or your own with --sampler FILE.py:NAME.")
