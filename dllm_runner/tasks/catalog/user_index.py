"""The index of someone's folder of tasks, which must never let a stock task run in place of theirs."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from dllm_runner.errors import UserError
from dllm_runner.lm_eval_internals import Entry, Kind, TaskIndex, load_yaml, task_files
from dllm_runner.tasks.catalog.checks import check_readable

_NAME = re.compile(rb"""^(?:task|group):[ \t]*["']?([\w.+-]+)""", re.MULTILINE)


def index_folder(folder: Path, stock: Callable[[], Mapping[str, Entry]], *, recursive: bool = True) -> dict[str, Entry]:
    paths = task_files(folder) if recursive else sorted(folder.glob("*.yaml"))
    index: dict[str, Entry] = {}
    for path in paths:
        with suppress(Exception):  # As lm-eval does: not every YAML file is a task.
            TaskIndex.process_cfg(load_yaml(path, resolve_func=False), path, index)
    indexed = {entry.yaml_path for entry in index.values()}
    # A task's file that could not be read goes under its name, and is refused with the cause once it is asked for.
    for path in paths:
        if path not in indexed and (name := _name_if_broken(path)):
            index.setdefault(name, Entry(name, Kind.TASK, path))
    # A copy of one MMLU subject carries its tag, which would otherwise shrink to that subject.
    for name, entry in index.items():
        if entry.kind is Kind.TAG and (original := stock().get(name)) and original.tags & entry.tags:
            entry.tags |= original.tags
    return index


def _name_if_broken(path: Path) -> str | None:
    try:
        check_readable(path)
    except UserError:
        try:
            found = _NAME.search(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
        except OSError:
            found = None
        return found[1].decode() if found else path.stem
    return None
