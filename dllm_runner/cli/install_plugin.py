"""Install the plugin in Transformer Lab."""

import argparse
import os
from pathlib import Path

from dllm_runner.errors import UserError
from dllm_runner.plugin.bundle import CLASSIC_FILES, PLUGIN_ID, TASK_FILES, write_bundle
from dllm_runner.report.plain_text import show

# Where the plugin store is, relative to the app's home folder, its installed source folder, or a checkout.
_STORES = ("src/transformerlab/plugins", "transformerlab/plugins", "api/transformerlab/plugins")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--app",
        metavar="DIR",
        type=Path,
        help="Transformer Lab 0.30's home folder, or a checkout of it. Default: $TFL_HOME_DIR, else ~/.transformerlab.",
    )
    where.add_argument(
        "--task", metavar="DIR", type=Path, help="Write a folder to upload as a task to Transformer Lab 0.40 instead."
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.task:
        target = arguments.task.expanduser()
        write_bundle(target, TASK_FILES)
        show(f"Wrote the task to {target}.\nIn the app, choose Tasks > New > Upload from your Computer, and pick it.")
    else:
        target = _find_store(arguments.app) / PLUGIN_ID
        write_bundle(target, CLASSIC_FILES)
        show(
            f"Copied the plugin to {target}.\n"
            "In the app, open Plugins > Plugin Script Store, and install or reinstall Diffusion LLM Evaluator."
        )


def _find_store(app: Path | None) -> Path:
    home = Path(app or os.environ.get("TFL_HOME_DIR") or "~/.transformerlab").expanduser()
    for store in _STORES:
        if (home / store).is_dir():
            return home / store
    raise UserError(
        f"{home} holds no Transformer Lab with a plugin store. Name the app's folder with --app DIR. "
        "Transformer Lab 0.40 has tasks in place of plugins: use --task DIR for it."
    )
