"""Task names, and the files that define them."""

import json
import logging
import os
from collections import ChainMap, UserDict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import lm_eval
import xxhash

from dllm_runner.atomic import replacing
from dllm_runner.errors import UserError
from dllm_runner.lm_eval_internals import BUILTIN_TASKS, Entry, Kind, TaskIndex
from dllm_runner.tasks.catalog.user_index import index_folder

OWN_TASKS = Path(__file__).parents[1] / "shipped"


def build_index(include_path: Sequence[str] = ()) -> ChainMap[str, Entry]:
    """The user's tasks over ours over lm-eval's. The last are not looked at until a name is missing from the others."""
    folders = [Path(folder).expanduser() for folder in include_path]
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"include_path names {folder}, which is not a folder. Check the path.")
    layers = [index_folder(folder.resolve(), builtin_index) for folder in reversed(folders)]
    return ChainMap({}, *layers, _own_index(), _LazyBuiltinIndex())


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
    """lm-eval has over 14,000 task files and parses them all to find one, so the result is kept on disk."""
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
    """Changes with the release, and when a task file or folder is added or removed."""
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
