"""Makes an editable copy of a built-in task or group, with the same files in the same layout."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.lm_eval_internals import BUILTIN_TASKS, Entry, Kind, load_yaml
from dllm_runner.tasks.catalog.index import build_index
from dllm_runner.tasks.catalog.yaml_keys import read_keys


def copy_task(name: str, folder: Path, include_path: Sequence[str] = ()) -> list[Path]:
    """Copies every file that defines `name`, and returns the copies, with the task's own file first.

    If a copy exists and has been edited, nothing is written.
    """
    index = build_index(include_path)
    if name not in index:
        raise UserError(f"There is no task {name!r}.{did_you_mean(name, index)} `dllm-eval tasks` lists them.")
    sources = list(dict.fromkeys(file for path in _task_files(name, index) for file in _needed_files(path)))
    # An include can name a file in another folder, as in ../default/_template_yaml.
    root = os.path.commonpath([source.parent for source in sources])
    copies = {folder / source.relative_to(root): source.read_bytes() for source in sources}
    try:
        for copy, content in copies.items():
            if copy.exists() and copy.read_bytes() != content:
                raise UserError(f"{copy} exists and differs, so nothing was copied. Choose another folder.")
        for copy, content in copies.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
    except OSError as error:
        raise UserError(
            f"Cannot write to {error.filename or folder}: {error.strerror}. Choose another folder."
        ) from error
    return list(copies)


def _task_files(member: str | dict[str, Any], index: Mapping[str, Entry]) -> Iterator[Path]:
    """The file of a task, or those of a group or tag and all its members. A member may be defined in its group."""
    config = member if isinstance(member, dict) else {"task": member}
    name = config.get("group") or config["task"]
    if entry := index.get(name):
        if entry.yaml_path:
            yield entry.yaml_path
        config = (
            {"task": sorted(entry.tags)} if entry.kind is Kind.TAG else load_yaml(entry.yaml_path, resolve_func=False)
        )
    if isinstance(config.get("task"), list):
        for child in config["task"]:
            yield from _task_files(child, index)


def _needed_files(path: Path) -> Iterator[Path]:
    yield path.resolve()
    for key in read_keys(path):
        yield key.path
        if key.name == "dataset_kwargs":
            beside = (path.parent / text for text in key.texts() if not Path(text).is_absolute())
            yield from (file.resolve() for file in beside if file.is_file())
        for _, module, _ in key.functions():
            if module.is_file():  # Otherwise it is an installed module, which the copy finds too.
                yield module.resolve()
                if b"__file__" in module.read_bytes():
                    yield from _neighbours(module.resolve())


def _neighbours(module: Path) -> Iterator[Path]:
    """The files that a module may open relative to `__file__`: the prompts, tables and modules of its benchmark."""
    folder = next((parent for parent in module.parents if parent.parent == BUILTIN_TASKS), module.parent)
    for file in sorted(folder.rglob("*")):
        if file.is_file() and file.suffix not in (".yaml", ".pyc"):
            yield file
