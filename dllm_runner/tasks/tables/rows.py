"""Reads the rows of a table in any of the supported file formats."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from operator import eq
from pathlib import Path
from typing import Any

import pandas as pd
from pyarrow import ArrowException, DictionaryArray, parquet

from dllm_runner.errors import UserError, did_you_mean, explain
from dllm_runner.tasks.tables.cells import (
    MOST_BYTES,
    MOST_ROWS,
    TableRow,
    as_cell,
    as_cells,
    by_column_name,
    check_size,
    column_name,
    tidy,
)
from dllm_runner.tasks.tables.choices import may_hold_choices
from dllm_runner.tasks.tables.shapes import STAND_INS, frame_records
from dllm_runner.tasks.tables.text_files import read_json, read_text
from dllm_runner.tasks.tables.workbooks import Sheet, open_sheets

_HEADER_SEARCH_LINES = 50
_HEADER_SEARCH_CHARACTERS = 2**20  # Of each such line.

Warn = Callable[[str], None]
Required = Mapping[str, str]  # The columns to look for, each with the flag that renames it.


class MissingColumnError(UserError):
    """A table lacks a column that was asked for."""


def read_table(path: Path, required: Required, warn: Warn) -> list[TableRow]:
    """The table's rows, without the empty ones."""
    read = _READERS.get(table_format(path), _read_json)
    try:
        rows = [row for row in read(path, required, warn) if any(row.cells.values())]
    except MemoryError:
        raise UserError(
            f"{path} does not fit in memory. Split it, or delete the columns that are not needed."
        ) from None
    if not rows:
        raise UserError(f"{path} has no rows. Add at least one.")
    # A document gets every column, also those that only other rows have.
    check_size(path, rows=len(rows), cells=len(rows) * len({name for row in rows for name in row.cells}))
    return rows


def table_format(path: Path) -> str:
    """The suffix, or the one before `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def require_columns(columns: list[str], required: Required, path: Path) -> None:
    for name, flag in required.items():
        if name not in columns:
            found = ", ".join(repr(column[:40]) for column in columns[:20] if column)
            raise MissingColumnError(
                f"{path} has no column {name!r}; it has {found}.{did_you_mean(name, columns)} "
                f"Rename the column in the header, or pass its name with {flag}."
            )


def _read_json(path: Path, required: Required, warn: Warn) -> list[TableRow]:
    # pandas would turn 1.50 into 1.5.
    decoder = json.JSONDecoder(
        object_pairs_hook=by_column_name, parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
    )
    records = [(place, as_cell(value)) for place, value in islice(read_json(path, decoder), MOST_ROWS + 1)]
    check_size(path, rows=len(records))
    if len(records) == 1 and isinstance(whole := records[0][1], dict) and (items := _items(whole, required, path)):
        records = [(f"{path}, item {number}", item) for number, item in enumerate(items, start=1)]
    rows = []
    for place, record in records:
        if not isinstance(record, dict):
            raise UserError(f'{place}: expected an object such as {{"question": "...", "answer": "..."}}.')
        rows.append(TableRow(place, record))
    return rows


def _items(whole: dict[str, Any], required: Required, path: Path) -> list[Any] | None:
    """The records inside a file that holds one JSON object. None if that object is itself the only record."""
    if (records := frame_records(whole, required)) or whole.keys() & {*required, *STAND_INS}:
        return records
    lists = [key for key, item in whole.items() if item and isinstance(item, list) and isinstance(item[0], dict)]
    return whole[key] if (key := _only_table(lists, path)) else None  # {"data": [...]}


def _read_parquet(path: Path, required: Required, warn: Warn) -> list[TableRow]:
    try:
        _check_parquet_size(path)
        frame = pd.read_parquet(path, dtype_backend="pyarrow")  # Whole numbers stay whole beside a missing one.
    except (UserError, MemoryError):
        raise
    except (OSError, ValueError, ArrowException) as error:
        raise UserError(
            f"Cannot read {path} as Parquet ({explain(error)}). Check the path, or export it again."
        ) from error
    records = frame.reset_index(drop=not any(frame.index.names)).to_dict("records")
    return [
        TableRow(f"{path}, row {number}", as_cells(record.items())) for number, record in enumerate(records, start=1)
    ]


def _check_parquet_size(path: Path) -> None:
    """Checks the size that the file states, and then measures it, since a repeated value is stated only once."""
    with parquet.ParquetFile(path) as file:
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        stated = sum(group.total_byte_size for group in groups)
        values = sum(group.column(number).num_values for group in groups for number in range(group.num_columns))
        check_size(path, size=stated, rows=file.metadata.num_rows, cells=values)
        size = 0
        # One value can be as large as `stated`, so a batch has few enough rows to stay well under the limit.
        for batch in file.iter_batches(batch_size=max(MOST_BYTES // 8 // (stated + 1), 8)):
            for column in batch.columns:
                size += (column.dictionary_decode() if isinstance(column, DictionaryArray) else column).nbytes
            check_size(path, size=size)


def _read_workbook(path: Path, required: Required, warn: Warn) -> list[TableRow]:
    with open_sheets(path) as sheets:
        fits = {
            (name, number): _header_fit([cell.text for cell in cells], required)
            for name, sheet in sheets.items()
            for number, cells in enumerate(islice(sheet.rows(), _HEADER_SEARCH_LINES))
            if any(cell.text for cell in cells)
        }
        if not fits:
            return []
        name, titles = max(fits, key=fits.__getitem__)
        _only_table(list(dict.fromkeys(name for (name, _), fit in fits.items() if fit[0] == len(required) > 0)), path)
        return _under_header(_sheet_grid(sheets[name], titles, path, required), titles, path, required, warn)


def _sheet_grid(sheet: Sheet, titles: int, path: Path, required: Required) -> Iterator[list[str]]:
    """The cells' texts, from the header down. A doubtful cell is refused only if its column can affect a score."""
    rows = islice(sheet.rows(), titles, None)
    columns = [column_name(cell.text) for cell in next(rows)]
    yield list(columns)
    scored = [
        (position, name)
        for position, name in enumerate(columns)
        if not required or name in required or name in STAND_INS or may_hold_choices(name)
    ]
    for number, cells in enumerate(rows, start=titles + 2):
        for position, name in scored if cells else ():
            if position < len(cells) and (doubt := cells[position].doubt):
                raise UserError(f"{path}, row {number}: the cell under {name!r} {doubt}")
        yield [cell.text for cell in cells]


def _read_delimited(path: Path, required: Required, warn: Warn) -> list[TableRow]:
    lines = (found[0] for found in re.finditer(r".*\n|.+", read_text(path)))
    first_lines = list(islice(lines, _HEADER_SEARCH_LINES))
    csv.field_size_limit(MOST_BYTES)
    # Line by line, since a title above the header may open a quote and never close it.
    fits = {
        (number, delimiter): _header_fit(
            next(csv.reader([line[:_HEADER_SEARCH_CHARACTERS]], delimiter=delimiter, skipinitialspace=True)), required
        )
        for number, line in enumerate(first_lines)
        for delimiter in ",;\t|"
        if line.strip()
    }
    if not fits:
        return []
    titles, delimiter = max(fits, key=fits.__getitem__)
    grid = _delimited_grid(chain(first_lines[titles:], lines), delimiter, titles, path, warn)
    return _under_header(grid, titles, path, required, warn)


def _delimited_grid(lines: Iterable[str], delimiter: str, titles: int, path: Path, warn: Warn) -> Iterator[list[str]]:
    number, merged = titles, []
    try:
        for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
            number += 1
            check_size(path, cells=len(cells))
            cells = list(map(tidy, cells))
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                merged.append(number)
            yield cells
    except csv.Error:
        raise UserError(
            f"{path}, row {number + 1}: a cell opens with a quote, but does not end with it. Put quotes around the "
            'whole cell, and double those inside: """Hello"" is a greeting".'
        ) from None
    if merged:
        warn(
            f"{path}, row {merged[0]}: a quoted cell holds a tab and a line break, which is how a stray quote "
            f"merges two rows ({len(merged)} such in all). If so, quote the whole cell and double that quote."
        )


def _header_fit(cells: Sequence[str], required: Required) -> tuple[int, bool, bool]:
    """A sort key for how likely a line is to be the header.

    If no line has a required name, the first line with several cells wins, so the error can show its columns.
    """
    names = set(map(column_name, cells))
    return len(names & required.keys()), not STAND_INS.isdisjoint(names), sum(map(bool, cells)) > 1


def _under_header(grid: Iterator[list[str]], titles: int, path: Path, required: Required, warn: Warn) -> list[TableRow]:
    """Turns a grid of cells into rows. `grid` starts with the header, and `titles` is the number of lines above it."""
    columns = list(map(column_name, _without_empty_end(next(grid))))
    if STAND_INS.isdisjoint(columns):
        require_columns(columns, required, path)
    if twice := [name for name, count in Counter(columns).items() if name and count > 1]:
        raise UserError(f"{path}, row {titles + 1}: two columns are named {twice[0]!r}. Rename or delete one.")

    rows, breaks, characters, cell_count = [], 0, 0, 0
    unnamed: dict[int, list[str]] = {position: [] for position, name in enumerate(columns) if not name}
    for number, cells in enumerate(grid, start=titles + 2):
        text = "".join(cells)
        characters += len(text)
        cell_count += max(len(cells), len(columns) if text else 0)
        check_size(path, size=characters, rows=number, cells=cell_count)
        if not text:
            continue
        # A spreadsheet counts rows and an editor lines. They differ after a cell with a line break.
        place = f"{path}, row {number}" + (f" (line {number + breaks})" if breaks else "")
        breaks += text.count("\n")
        if len(cells := _without_empty_end(cells)) > len(columns):
            raise UserError(
                f"{place}: {len(cells)} cells under {len(columns)} column names; the last is {cells[-1][:40]!r}. "
                "Delete the extra cell, or name its column. In a CSV, put quotes around text that holds the separator."
            )
        if len(cells) == len(columns) and all(map(eq, map(column_name, cells), columns)):
            continue  # The header comes again where two files were joined.
        cells += [""] * (len(columns) - len(cells))
        rows.append(TableRow(place, {name: cell for name, cell in zip(columns, cells, strict=True) if name}))
        for position, left_out in unnamed.items():
            if cells[position]:
                left_out.append(cells[position])
    for position, cells in unnamed.items():
        # An unnamed first column of numbers is pandas' index.
        if cells and not (position == 0 and all(map(str.isdecimal, cells))):
            warn(f"{path}: column {position + 1} has no name, and is left out. It starts with {cells[0][:40]!r}.")
    return rows


def _without_empty_end(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _only_table(names: Sequence[str], path: Path) -> str | None:
    if len(names) > 1:
        raise UserError(f"{path} holds several tables: {', '.join(map(repr, names))}. Save each in its own file.")
    return next(iter(names), None)


_READERS = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".xlsx": _read_workbook,
    ".parquet": _read_parquet,
}
SUFFIXES = tuple(_READERS)
