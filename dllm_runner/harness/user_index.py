"""The index of someone's folder of tasks, which must never let a stock task run in place of theirs."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from lm_eval.tasks._index import Entry, Kind, TaskIndex

from dllm_runner.errors import UserError
from dllm_runner.harness.task_checks import check_readable

_NAME = re.compile(rb"""^(?:task|group):[ \t]*["']?([\w.+-]+)""", re.MULTILINE)


def index_folder(folder: Path, stock: Callable[[], Mapping[str, Entry]]) -> dict[str, Entry]:
    index: dict[str, Entry] = TaskIndex.build([folder])
    indexed = {entry.yaml_path for entry in index.values()}
    # lm-eval skips a file that it cannot read. Under its name, it is refused with the cause once it is asked for.
    for path in TaskIndex._iter_yaml_files(folder):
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
