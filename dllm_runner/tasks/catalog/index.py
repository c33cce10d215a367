"""Maps task names to the files that define them."""

import json
import logging
import os
import re
from collections import ChainMap, UserDict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import lm_eval
import xxhash

from dllm_runner.atomic import replacing
from dllm_runner.errors import UserError
from dllm_runner.lm_eval_internals import BUILTIN_TASKS, Entry, Kind, TaskIndex, load_yaml, task_files
from dllm_runner.tasks.catalog.checks import check_readable
from dllm_runner.user_files import check_yaml_size, read_yaml_bytes

OWN_TASKS = Path(__file__).resolve().parents[1] / "shipped"
_NAME = re.compile(rb"""^(?:\xef\xbb\xbf)?(?:task|group):[ \t]*["']?([\w.+-]+)""", re.MULTILINE)


def build_index(include_path: Sequence[str] = ()) -> ChainMap[str, Entry]:
    """The user's tasks take precedence over ours, and ours over lm-eval's. lm-eval's index is loaded only if needed."""
    folders = [Path(folder).expanduser() for folder in include_path]
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"include_path names {folder}, which is not a folder. Check the path.")
    layers = [index_folder(folder.resolve()) for folder in reversed(folders)]
    return ChainMap({}, *layers, _own_index(), _LazyBuiltinIndex())


def index_folder(folder: Path, *, recursive: bool = True) -> dict[str, Entry]:
    """The tasks in a user's folder. A broken file is indexed too, so that no built-in task runs in its place."""
    index: dict[str, Entry] = {}
    for path in task_files(folder) if recursive else sorted(folder.glob("*.yaml")):
        try:
            check_yaml_size(read_yaml_bytes(path))
            TaskIndex.process_cfg(load_yaml(path, resolve_func=False), path, index)
        except Exception:  # Not every YAML file is a task. One that cannot be read is refused once it is asked for.
            try:
                check_readable(path)
            except UserError:
                found = _NAME.search(path.read_bytes()) if os.access(path, os.R_OK) else None
                name = found[1].decode() if found else path.stem
                index.setdefault(name, Entry(name, Kind.TASK, path))
    # A copy of one MMLU subject names its tag. Without this, the tag would then stand for that subject alone.
    for name, entry in index.items():
        if entry.kind is Kind.TAG and (original := builtin_index().get(name)) and original.tags & entry.tags:
            entry.tags |= original.tags
    return index


@cache
def _own_index() -> dict[str, Entry]:
    return TaskIndex.build([OWN_TASKS])


class _LazyBuiltinIndex(UserDict[str, Entry]):
    def __init__(self) -> None:
        pass

    @property
    def data(self) -> dict[str, Entry]:  # type: ignore[override]
        return builtin_index()


@cache
def builtin_index() -> dict[str, Entry]:
    """The index of lm-eval's tasks. It is cached on disk, since building it means parsing over 14,000 files."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = home / "dllm-eval" / f"tasks-{_builtin_digest()}.json"
    try:
        rows = json.loads(path.read_bytes())
    except (OSError, ValueError):
        rows = _scan_builtin_tasks()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                json.dump(rows, file)
        except (OSError, UserError) as error:
            logging.getLogger(__name__).warning(
                "The task index was not cached, so the next start is slow too: %s", error
            )
    return {
        name: Entry(name, Kind[kind], BUILTIN_TASKS / file if file else None, tags=set(tags))
        for name, kind, file, tags in rows
    }


def _builtin_digest() -> str:
    """A digest that changes with lm-eval's version, and when a task file or folder is added or removed."""
    listing = sorted(
        (os.path.relpath(folder, BUILTIN_TASKS), sorted(files)) for folder, _, files in os.walk(BUILTIN_TASKS)
    )
    listing = [(folder, files) for folder, files in listing if "__pycache__" not in folder]
    return xxhash.xxh3_64_hexdigest(json.dumps([lm_eval.__version__, listing]).encode())


def _scan_builtin_tasks() -> list[list[Any]]:
    return [
        [name, entry.kind.name, entry.yaml_path and str(entry.yaml_path.relative_to(BUILTIN_TASKS)), sorted(entry.tags)]
        for name, entry in TaskIndex.build([BUILTIN_TASKS]).items()
    ]
