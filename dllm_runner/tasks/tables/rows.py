"""The rows of a CSV, TSV, JSON or JSON Lines file. Nothing is converted: `007`, `1.50` and `NA` stay text."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.tasks.tables.text_files import MAX_FILE_BYTES, read_text

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 50
_BETWEEN_RECORDS = re.compile(r"[\s,]*")

Cell = str | list["Cell"] | dict[str, "Cell"]


class Row(NamedTuple):
    place: str  # For messages: "questions.csv, row 7".
    cells: dict[str, Cell]  # By `column_name`.

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.place}: {problem}")


def read_table(path: Path, required: Mapping[str, str]) -> list[Row]:
    """Every row that holds something. `required` gives the columns to look for, each with the flag that renames it."""
    required = {column_name(name): flag for name, flag in required.items()}
    read = _read_delimited if path.suffix.lower() in (".csv", ".tsv") else _read_json
    rows = read(read_text(path), path, required)
    if not rows:
        raise UserError(f"{path} has no rows. Add at least one question.")
    return rows


def column_name(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def tidy(text: str) -> str:
    """A cell without the differences that nobody sees: padding, and how accents are stored."""
    return unicodedata.normalize("NFC", text.rstrip("\0").strip())


def _require(columns: list[str], required: Mapping[str, str], path: Path) -> None:
    for name, flag in required.items():
        if name not in columns:
            found = ", ".join(repr(column[:40]) for column in columns[:20] if column)
            raise UserError(
                f"{path} has no column {name!r}; it has {found}.{did_you_mean(name, columns)} "
                f"Name the column that in the header, or pass its name with {flag}."
            )


# CSV and TSV


def _read_delimited(text: str, path: Path, required: Mapping[str, str]) -> list[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    titles, delimiter, columns = _find_header(text, required)
    _require(columns, required, path)
    for name in filter(None, columns):
        if columns.count(name) > 1:
            raise UserError(f"{path}, row {titles + 1}: two columns are named {name!r}. Rename or delete one.")

    rows = []
    for place, cells in _split_rows(text, path, titles + 1, delimiter):
        while cells and not cells[-1]:
            cells.pop()
        if not cells or (len(cells) == len(columns) and list(map(column_name, cells)) == columns):
            continue  # A blank row, or the header again where two files were joined.
        if len(cells) > len(columns):
            raise UserError(
                f"{place}: {len(cells)} cells under {len(columns)} column names; the last is {cells[-1][:40]!r}. "
                f"Put quotes around text that holds {delimiter!r}, or name the extra column."
            )
        cells += [""] * (len(columns) - len(cells))
        rows.append(Row(place, {name: cell for name, cell in zip(columns, cells, strict=True) if name}))
    return rows


def _find_header(text: str, required: Mapping[str, str]) -> tuple[int, str, list[str]]:
    """The lines above the header, the delimiter and the column names, by the reading that has most required names."""
    readings = [
        (
            number,
            delimiter,
            list(map(column_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))),
        )
        for number, line in enumerate(islice(io.StringIO(text), _HEADER_SEARCH_LINES))
        for delimiter in _DELIMITERS
    ]
    # With none of the names anywhere, the first line of several cells is the likeliest header to show.
    titles, delimiter, columns = max(
        readings, key=lambda reading: (len(required.keys() & reading[2]), sum(map(bool, reading[2])) > 1)
    )
    while columns and not columns[-1]:
        columns.pop()
    return titles, delimiter, columns


def _split_rows(text: str, path: Path, skipped: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    lines = islice(io.StringIO(text), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    row = line = skipped + 1
    while True:
        # A spreadsheet counts rows and an editor lines. They differ after a cell with a line break.
        place = f"{path}, row {row}" + ("" if line == row else f" (line {line})")
        try:
            cells = next(reader, None)
        except csv.Error:
            raise UserError(
                f"{place}: a cell opens with a quote, but does not end with it. Put quotes around the whole cell, "
                'and double those inside: """Hello"" is a greeting".'
            ) from None
        if cells is None:
            return
        yield place, list(map(tidy, cells))
        row, line = row + 1, skipped + reader.line_num + 1


# JSON and JSON Lines


class _Object(list[tuple[str, Any]]):
    """A JSON object as its pairs, so that a repeated key shows."""


def _read_json(text: str, path: Path, required: Mapping[str, str]) -> list[Row]:
    records = list(_json_values(text, path))
    if len(records) == 1 and (items := _wrapped_records(records[0][1], required, path)) is not None:
        records = [(f"{path}, row {number}", item) for number, item in enumerate(items, start=1)]
    rows = []
    for place, record in records:
        if not isinstance(record, _Object):
            raise UserError(f'{place}: expected an object such as {{"question": "...", "answer": "..."}}.')
        if any((cells := _json_cells(record, place)).values()):
            rows.append(Row(place, cells))
    if rows:
        _require(list(dict.fromkeys(name for row in rows for name in row.cells)), required, path)
    return rows


def _json_values(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """One value after another, so JSON and JSON Lines read alike, whatever the suffix."""
    decoder = json.JSONDecoder(
        object_pairs_hook=_Object, parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
    )
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}), in the value that "
                f"starts on line {line}. Look for a missing quote or bracket, a comment, or a comma too many."
            ) from None
        except RecursionError:
            raise UserError(f"{path}, line {line}: the JSON is nested too deeply to be a table.") from None
        yield f"{path}, line {line}", value


def _wrapped_records(value: Any, required: Mapping[str, str], path: Path) -> list[Any] | None:
    """The records in `[...]` or `{"data": [...]}`; None when the value is itself a record."""
    if not isinstance(value, _Object):
        return value if isinstance(value, list) else None
    if any(column_name(key) in required for key, _ in value):
        return None
    lists = {key: item for key, item in value if type(item) is list and item and isinstance(item[0], _Object)}
    if len(lists) > 1:
        raise UserError(f"{path} holds several tables: {', '.join(map(repr, lists))}. Save each in its own file.")
    return next(iter(lists.values()), None)


def _json_cells(record: _Object, place: str) -> dict[str, Cell]:
    cells: dict[str, Cell] = {}
    for key, value in record:
        if (name := column_name(_json_text(key, place))) in cells:
            raise UserError(f"{place}: the key {name!r} appears twice. Rename or delete one.")
        cells[name] = _json_cell(value, place)
    return cells


def _json_cell(value: Any, place: str) -> Cell:
    if isinstance(value, _Object):
        return _json_cells(value, place)
    if isinstance(value, list):
        return [_json_cell(item, place) for item in value]
    if isinstance(value, bool):
        return json.dumps(value)
    return _json_text(value or "", place)


def _json_text(text: str, place: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{place}: {text[error.start]!a} is half of a character. Complete or delete it.") from None
    return tidy(text)
