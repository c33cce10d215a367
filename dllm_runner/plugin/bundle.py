"""The plugin as a folder: its own files, and a copy of this package."""

import json
import shutil
import tempfile
from pathlib import Path

from dllm_runner.errors import UserError

PLUGIN_ID = "dllm_evaluator"
PACKAGE = Path(__file__).resolve().parents[1]

# An index.json in an uploaded folder overwrites the current app's own record of the task.
CLASSIC_FILES = ("index.json", "main.py", "setup.sh", "info.md", "pyproject.toml")
TASK_FILES = ("task.yaml", "main.py", "setup.sh", "info.md", "pyproject.toml")

_IN_A_WHEEL = "plugin_files"


def plugin_files() -> Path:
    """Where main.py and the forms are: inside an installed wheel, or at the top of a checkout."""
    packaged = PACKAGE / "plugin" / _IN_A_WHEEL
    return packaged if packaged.is_dir() else PACKAGE.parent


def write_bundle(target: Path, files: tuple[str, ...]) -> None:
    """Makes `target` a clean copy of the plugin. An earlier copy is replaced only once the new one is whole."""
    target = target.resolve()
    _check_replaceable(target, files)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}-") as staging:
            fresh = Path(staging, "new")
            ignored = shutil.ignore_patterns("__pycache__", ".*", _IN_A_WHEEL)
            shutil.copytree(PACKAGE, fresh / PACKAGE.name, ignore=ignored)
            for name in files:
                shutil.copyfile(plugin_files() / name, fresh / name)
            if target.exists():
                target.rename(Path(staging, "old"))
            fresh.rename(target)
    except OSError as error:
        raise UserError(f"Cannot write the plugin to {target}: {error}. Check the folder's permissions.") from error


def _check_replaceable(target: Path, files: tuple[str, ...]) -> None:
    """Only an empty folder, an earlier copy or the stock plugin may go: never a checkout or someone's files."""
    if target.is_relative_to(PACKAGE) or PACKAGE.is_relative_to(target):
        raise UserError(f"{target} overlaps the code that is being copied. Name a folder outside it.")
    if not target.exists():
        return
    if target.is_dir():
        names = {path.name for path in target.iterdir()} - {"__pycache__", ".DS_Store"}
        is_earlier_copy = PACKAGE.name in names and names <= {*files, PACKAGE.name}
        if not names or is_earlier_copy or (names <= set(files) and _manifest_id(target) == PLUGIN_ID):
            return
    raise UserError(f"{target} holds other files, which would be lost. Move them away, or name another folder.")


def _manifest_id(folder: Path) -> str | None:
    try:
        return json.loads((folder / "index.json").read_bytes())["uniqueId"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
