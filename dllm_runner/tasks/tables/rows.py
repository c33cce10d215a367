"""The rows of a table, from any of its formats."""

import csv
import io
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from dllm_runner.errors import UserError, did_you_mean, explain
from dllm_runner.tasks.tables.cells import Row, as_cell, as_cells, column_name, tidy
from dllm_runner.tasks.tables.shapes import STAND_INS, frame_records
from dllm_runner.tasks.tables.text_files import read_json, read_text

_HEADER_SEARCH_LINES = 50
_SPARE_COLUMNS = 32  # To the right of the header, so that a row which is too long shows.

Warn = Callable[[str], None]
Required = Mapping[str, str]  # The columns to look for, each with the flag that renames it.


def read_table(path: Path, required: Required, warn: Warn) -> list[Row]:
    """Every row that holds something."""
    read = _READERS.get(table_format(path), _read_json)
    rows = [row for row in read(path, required, warn) if any(row.cells.values())]
    if not rows:
        raise UserError(f"{path} has no rows. Add at least one question.")
    return rows


def table_format(path: Path) -> str:
    """The suffix, or the one before `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def require_columns(columns: list[str], required: Required, path: Path) -> None:
    for name, flag in required.items():
        if name not in columns:
            found = ", ".join(repr(column[:40]) for column in columns[:20] if column)
            raise UserError(
                f"{path} has no column {name!r}; it has {found}.{did_you_mean(name, columns)} "
                f"Name the column that in the header, or pass its name with {flag}."
            )


def _read_json(path: Path, required: Required, warn: Warn) -> list[Row]:
    # pandas would turn 1.50 into 1.5.
    decoder = json.JSONDecoder(
        object_pairs_hook=as_cells, parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
    )
    records = list(read_json(path, decoder))
    if len(records) == 1 and isinstance(whole := records[0][1], dict) and (items := _items(whole, required, path)):
        records = [(f"{path}, item {number}", item) for number, item in enumerate(items, start=1)]
    for place, record in records:
        if not isinstance(record, dict):
            raise UserError(f'{place}: expected an object such as {{"question": "...", "answer": "..."}}.')
    return [Row(*record) for record in records]


def _items(whole: dict[str, Any], required: Required, path: Path) -> list[Any] | None:
    """The records in a file's one object; None when that is itself a record."""
    if (records := frame_records(whole, required)) or whole.keys() & {*required, *STAND_INS}:
        return records
    lists = [key for key, item in whole.items() if item and isinstance(item, list) and isinstance(item[0], dict)]
    return whole[key] if (key := _only_table(lists, path)) else None  # {"data": [...]}


def _read_parquet(path: Path, required: Required, warn: Warn) -> list[Row]:
    try:
        frame = pd.read_parquet(path, dtype_backend="pyarrow")  # Whole numbers stay whole beside a missing one.
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read {path} as Parquet ({explain(error)}). Check the path, or export it again."
        ) from error
    records = frame.reset_index(drop=not any(frame.index.names)).to_dict("records")
    return [Row(f"{path}, row {number}", as_cells(record.items())) for number, record in enumerate(records, start=1)]


def _read_workbook(path: Path, required: Required, warn: Warn) -> list[Row]:
    try:
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except Exception as error:  # openpyxl lets those of zipfile and of its XML parser through.
        raise UserError(
            f"Cannot read {path} as a workbook ({explain(error)}). Check the path, or save it again."
        ) from error
    grids = {
        name: [[str(as_cell(value)) for value in row] for row in sheet.to_numpy()] for name, sheet in sheets.items()
    }
    headers = [(name, number) for name, grid in grids.items() for number in range(len(grid))[:_HEADER_SEARCH_LINES]]
    if not headers:
        return []
    fits = {(name, number): _header_fit(grids[name][number], required) for name, number in headers}
    name, titles = max(fits, key=fits.__getitem__)
    _only_table(list(dict.fromkeys(name for (name, _), fit in fits.items() if fit[0] == len(required) > 0)), path)
    return _under_header(grids[name][titles:], titles, path, required, warn)


def _read_delimited(path: Path, required: Required, warn: Warn) -> list[Row]:
    lines = read_text(path).split("\n")
    csv.field_size_limit(2**31 - 1)
    # Line by line, since a title above the header may open a quote and never close it.
    headers = {
        (number, delimiter): next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        for number, line in enumerate(lines[:_HEADER_SEARCH_LINES])
        for delimiter in ",;\t|"
    }
    titles, delimiter = max(headers, key=lambda reading: _header_fit(headers[reading], required))
    body, names = "\n".join(lines[titles:]), range(len(headers[titles, delimiter]) + _SPARE_COLUMNS)
    # The C engine takes "Hello" is what? for one cell, and drops its quotes.
    parse = partial(pd.read_csv, engine="python", sep=delimiter, names=names, index_col=False, skipinitialspace=True)
    try:
        frame = parse(io.StringIO(body), dtype=object, na_filter=False, skip_blank_lines=False)
    except pd.errors.ParserError:
        row = titles + 1
        with suppress(csv.Error):  # pandas does not say where.
            for _ in csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True):
                row += 1
        raise UserError(
            f"{path}, row {row}: a cell opens with a quote, but does not end with it. Put quotes around the whole "
            'cell, and double those inside: """Hello"" is a greeting".'
        ) from None
    grid = [[tidy(cell) if cell else "" for cell in row] for row in frame.to_numpy().tolist()]
    merged = [number for number, row in enumerate(grid) if any("\t" in cell and "\n" in cell for cell in row)]
    if delimiter == "\t" and merged:
        warn(
            f"{path}, row {titles + merged[0] + 1}: a quoted cell holds a tab and a line break, which is how a stray "
            f"quote merges two rows ({len(merged)} such in all). If so, quote the whole cell and double that quote."
        )
    return _under_header(grid, titles, path, required, warn) if grid else []


def _header_fit(cells: Sequence[str], required: Required) -> tuple[int, bool, bool]:
    """With none of the names anywhere, the first line of several cells is the likeliest header to show."""
    names = set(map(column_name, cells))
    return len(names & required.keys()), not STAND_INS.isdisjoint(names), sum(map(bool, cells)) > 1


def _under_header(grid: list[list[str]], titles: int, path: Path, required: Required, warn: Warn) -> list[Row]:
    """`grid` starts with the header, which has `titles` lines above it."""
    for cells in grid:
        while cells and not cells[-1]:
            cells.pop()
    columns = list(map(column_name, grid[0]))
    if STAND_INS.isdisjoint(columns):
        require_columns(columns, required, path)
    if twice := [name for name in columns if name and columns.count(name) > 1]:
        raise UserError(f"{path}, row {titles + 1}: two columns are named {twice[0]!r}. Rename or delete one.")

    rows, breaks = [], 0
    for number, cells in enumerate(grid, start=titles + 1):
        # A spreadsheet counts rows and an editor lines. They differ after a cell with a line break.
        place = f"{path}, row {number}" + (f" (line {number + breaks})" if breaks else "")
        breaks += sum(cell.count("\n") for cell in cells)
        if len(cells) > len(columns):
            raise UserError(
                f"{place}: {len(cells)} cells under {len(columns)} column names; the last is {cells[-1][:40]!r}. "
                "Put quotes around text that holds the separator, or name the extra column."
            )
        if list(map(column_name, cells)) != columns:  # The header comes again where two files were joined.
            cells += [""] * (len(columns) - len(cells))
            rows.append(Row(place, {name: cell for name, cell in zip(columns, cells, strict=True) if name}))
    for position in (position for position, name in enumerate(columns) if not name):
        cells = [row[position] for row in grid[1:] if row[position:] and row[position]]
        if cells and not (position == 0 and all(map(str.isdecimal, cells))):  # That is pandas' row numbers.
            warn(f"{path}: column {position + 1} has no name, and is left out. It starts with {cells[0][:40]!r}.")
    return rows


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
