"""The plugin as a folder: its own files, and a copy of this package."""

import shutil
from pathlib import Path

from dllm_runner.errors import UserError

PLUGIN_ID = "dllm_evaluator"
PACKAGE = Path(__file__).resolve().parents[1]

# An index.json in an uploaded folder overwrites 0.40's own record of the task.
CLASSIC_FILES = ("index.json", "main.py", "setup.sh", "info.md", "pyproject.toml")
TASK_FILES = ("task.yaml", "main.py", "setup.sh", "info.md", "pyproject.toml")

_IN_A_WHEEL = "plugin_files"


def plugin_files() -> Path:
    """Where main.py and the forms are: inside an installed wheel, or at the top of a checkout."""
    packaged = PACKAGE / "plugin" / _IN_A_WHEEL
    return packaged if packaged.is_dir() else PACKAGE.parent


def write_bundle(target: Path, files: tuple[str, ...]) -> None:
    """Makes `target` a clean copy of the plugin."""
    target = target.resolve()
    _check_replaceable(target, files)
    try:
        if target.exists():
            shutil.rmtree(target)
        shutil.copytree(PACKAGE, target / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__", ".*", _IN_A_WHEEL))
        for name in files:
            shutil.copyfile(plugin_files() / name, target / name)
    except OSError as error:
        raise UserError(f"Cannot write the plugin to {target}: {error}. Check the folder's permissions.") from error


def _check_replaceable(target: Path, files: tuple[str, ...]) -> None:
    """Only an empty folder, an earlier copy or the built-in plugin may be replaced, and never someone's files."""
    if target.is_relative_to(PACKAGE) or PACKAGE.is_relative_to(target):
        raise UserError(f"{target} overlaps the code that is being copied. Name a folder outside it.")
    names = {path.name for path in target.glob("*")} - {"__pycache__", ".DS_Store"}
    is_plugin = PACKAGE.name in names or (target.name == PLUGIN_ID and "index.json" in names)
    if names and not (is_plugin and names <= {*files, PACKAGE.name}):
        raise UserError(f"{target} holds other files, which would be lost. Move them away, or name another folder.")
