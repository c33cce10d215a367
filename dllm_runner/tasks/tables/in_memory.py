"""Tables that a program passes as `tasks`: a DataFrame, a Dataset or a list of rows.

Each is saved as a JSON file, and is from then on a table like any other. So a run that has a folder can be resumed,
repeated from its recipe and scored again.
"""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd
import xxhash

from dllm_runner.atomic import replacing
from dllm_runner.errors import UserError
from dllm_runner.options.declaring import AS_LOSS
from dllm_runner.tasks.tables.cells import as_cell

_FOLDER = "tables"  # In the run folder. Each table has a subfolder that is named by its digest, so none is overwritten.
_UNNAMED = "rows"
_NAME = re.compile(r"\w[\w.-]*")
_SAVED = re.compile(rf"/{_FOLDER}/[0-9a-f]{{16}}/([^/]+)\.json\Z")


@contextmanager
def saved_as_files(tasks: Any, output: Any = None) -> Iterator[Any]:
    """Yields `tasks` with a file's path in place of each table. Without `output`, the files go when the block ends."""
    entries = list(_entries(tasks))
    if not any(name for name, _ in entries):
        yield tasks
        return
    if (names := [name for name, _ in entries if name]) and len(set(names)) < len(names):
        raise UserError('Several tables need a name each. Pass them as a dict, such as tasks={"easy": a, "hard": b}.')
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(output or scratch).expanduser().absolute() / _FOLDER
        yield [_save(entry, name, folder) if name else entry for name, entry in entries]


def in_users_terms(message: str, path: Path) -> str:
    """A message about a table. If the table came from memory, the message names it instead of our copy."""
    saved = _SAVED.search(path.as_posix())
    return message.replace(str(path), f"The table {saved[1]!r}") if saved else message


def _entries(tasks: Any) -> Iterator[tuple[str | None, Any]]:
    """Each table with its name, and each other entry with None."""
    if _is_table(tasks):
        yield _UNNAMED, tasks
    elif isinstance(tasks, Mapping):
        for name, table in tasks.items():
            if not (_NAME.fullmatch(str(name).removesuffix(AS_LOSS)) and _is_table(table)):
                raise UserError(
                    f"tasks[{name!r}]: a dict of tasks maps names of letters, digits and _ to tables. "
                    "A table is a DataFrame, a Dataset or a list with a dict for each row."
                )
            yield str(name), table
    elif isinstance(tasks, list | tuple):
        for entry in tasks:
            yield from _entries(entry) if _is_table(entry) or isinstance(entry, Mapping) else [(None, entry)]


def _is_table(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(row, Mapping) for row in value) and not _names_tables(value[0])
    return isinstance(value, pd.DataFrame | datasets.Dataset)


def _names_tables(value: Mapping[Any, Any]) -> bool:
    """Tells {"name": frame} from a row. A list of dicts under a key is a row's chat, and not a table."""
    return any(isinstance(cell, pd.DataFrame | datasets.Dataset) for cell in value.values())


def _save(table: Any, name: str, folder: Path) -> str:
    """Returns the entry of `tasks` that names the file."""
    stem = name.removesuffix(AS_LOSS)
    rows = [{str(column): cell for column, cell in row.items()} for row in _rows(table, stem)]
    text = json.dumps(rows, indent=1, default=_as_json)
    path = folder / xxhash.xxh3_64_hexdigest(text.encode()) / f"{stem}.json"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to {folder.parent}: {error.strerror}. Choose another output.") from None
    with replacing(path) as file:
        file.write(text)
    return f"{path}{name.removeprefix(stem)}"


def _rows(table: Any, name: str) -> list[Mapping[Any, Any]]:
    if isinstance(table, datasets.Dataset):
        return list(table.with_format(None))
    if not isinstance(table, pd.DataFrame):
        return list(table)
    table = table.reset_index(drop=not any(table.index.names), allow_duplicates=True)
    if len(twice := table.columns[table.columns.duplicated()]):
        raise UserError(f"The table {name!r} has two columns named {twice[0]!r}. Rename or delete one.")
    # The arrays keep their own types, so a float32 of 0.1 is not widened to 0.10000000149.
    columns = [table[column].array for column in table.columns]
    return [dict(zip(table.columns, row, strict=True)) for row in zip(*columns, strict=True)]


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return list(value)
    return bool(value) if isinstance(value, np.bool_) else as_cell(value)
