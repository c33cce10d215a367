"""A table's rows and cells, and the limits on its size. Nothing is converted: `007`, `1.50` and `NA` stay text."""

import json
import unicodedata
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from dllm_runner.errors import UserError
from dllm_runner.user_files import MIB, MOST_DEPTH, TOO_DEEP

CellValue = str | list["CellValue"] | dict[str, "CellValue"]
MOST_BYTES = 256 * MIB
MOST_ROWS = 2**20  # As many as a spreadsheet has.
MOST_CELLS = 2**24


class TableRow(NamedTuple):
    place: str  # For messages: "questions.csv, row 7".
    cells: dict[str, CellValue]  # Keyed by the normalised `column_name`.

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.place}: {problem}")

    def text(self, column: str) -> str:
        """A cell that has to hold some text."""
        cell = self.cells.get(column)
        if not cell:
            raise self.error(f"{column!r} is empty or missing. Fill it in, or delete the row.")
        if not isinstance(cell, str):
            raise self.error(f"{column!r} must be text, not a list or an object.")
        return cell


def as_text(cell: CellValue) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)


def column_name(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def tidy(text: str) -> str:
    """Removes invisible differences from a cell: strips white space, and composes accents."""
    return unicodedata.normalize("NFC", text.strip())


def as_cell(value: Any, depth: int = 0) -> CellValue:
    if depth > MOST_DEPTH:
        raise UserError(TOO_DEEP)
    if isinstance(value, dict):
        return as_cells(value.items(), depth)
    if isinstance(value, list):
        return [as_cell(item, depth + 1) for item in value]
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return tidy(value if isinstance(value, str) else "" if pd.isna(value) else str(value))


def as_cells(pairs: Iterable[tuple[Any, Any]], depth: int = 0) -> dict[str, CellValue]:
    return {name: as_cell(value, depth + 1) for name, value in by_column_name(pairs).items()}


def by_column_name(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    values = {}
    for key, value in pairs:
        if (name := column_name(str(key))) in values:
            raise UserError(f"the key {name!r} appears twice, once with {value!r:.40}. Rename or delete one.")
        values[name] = value
    return values


def check_size(path: Path, *, size: int = 0, rows: int = 0, cells: int = 0) -> None:
    """Refuses a table that is past a limit. `size` is in bytes, after unpacking.

    Each reader calls this as it goes, since a file of a few kilobytes can unpack to any size.
    """
    if size > MOST_BYTES:
        limit = f"{MOST_BYTES // MIB} MiB, packed or unpacked"
    elif rows > MOST_ROWS:
        limit = f"{MOST_ROWS:,} rows"
    elif cells > MOST_CELLS:
        limit = f"{MOST_CELLS:,} cells, empty ones included"
    else:
        return
    raise UserError(
        f"{path} is over the limit of {limit}. Split it, or delete the rows and columns that are not needed."
    )
