"""`history_csv`: a row for each evaluation, in a table that grows to the right as new scores appear."""

import csv
import io
import json
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from dllm_runner.atomic import replacing
from dllm_runner.errors import UserError
from dllm_runner.report.csv_tables import as_cell
from dllm_runner.report.score_rows import score_rows

_REMEDY = "Mend it, or name another history_csv."


class _Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    delimiter: str = ","
    encoding: str = "utf-8"


def flat_scores(results: dict[str, Any], separator: str) -> dict[str, float]:
    """By names such as `piqa` for the primary metric, `piqa/acc_norm` and `gsm8k/exact_match/strict-match`."""
    scores = {}
    for row in score_rows(results):
        if row.score is not None:
            if row.metric == results["primary_metrics"].get(row.task):
                scores[row.task] = row.score
            scores[separator.join([row.task, *row.metric.removesuffix(",none").split(",")])] = row.score
    return scores


def check_history(path: Path) -> None:
    """Before the run, so that hours of work do not end at a file that cannot take their row."""
    with _locked(path) as file:
        _read(file)


def append_history(path: Path, results: dict[str, Any]) -> None:
    row = {
        "started": results["started"],
        "training_step": results["options"].get("training_step"),
        "model": results["model"]["name"],
        "adaptor": (results["adaptor"] or {}).get("name"),
        "status": results["status"],
        "partial": results["partial"],
        **{f"evaluation_{name}": score for name, score in flat_scores(results, "_").items()},
    }
    with _locked(path) as file:
        table = _read(file)
        names = [_name_of(title, row) for title in table.header]
        added = [name for name in row if name not in names]
        header = table.header + added
        with replacing(file, table.encoding) as stream:
            writer = csv.writer(stream, delimiter=table.delimiter)
            writer.writerow(header)
            writer.writerows(cells + [""] * (len(header) - len(cells)) for cells in table.rows)
            writer.writerow(as_cell(row.get(name)) for name in names + added)


def _name_of(title: str, names: Container[str]) -> str:
    """A column stays ours when someone retitles it as `Training Step`."""
    return title if title in names else "_".join(title.lower().split())


@contextmanager
def _locked(path: Path) -> Iterator[Path]:
    """Several runs may share one history."""
    file = path.expanduser().resolve()  # Replacing a link would cut it off from its file.
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_name(f".{file.name}.lock")):
            yield file
    except OSError as error:
        raise UserError(f"Cannot use {path} as the history: {error.strerror}. Name another history_csv.") from error


def _read(file: Path) -> _Table:
    """A spreadsheet may have saved it since, with its own encoding and delimiter, and those are kept."""
    data = file.read_bytes() if file.exists() else b""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
        first_line = next(iter(text.strip("\r\n").splitlines()), "")
        delimiter = max(",;\t", key=first_line.count)
        rows = [row for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True) if row]
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8, or name another history_csv.") from None
    except csv.Error as error:
        raise UserError(f"{file} is not a CSV file: {error}. {_REMEDY}") from None
    if not rows:
        return _Table([], [])
    if first_line.startswith(("{", "[")):
        raise UserError(f"{file} looks like JSON, not CSV. Name another history_csv.")
    for number, row in enumerate(rows, start=1):
        if len(row) > len(rows[0]):  # Its extra cells would come to stand under a new score's name.
            raise UserError(f"Row {number} of {file} has more cells than the header. {_REMEDY}")
        if "training_step" in row and "training_step" not in rows[0]:
            raise UserError(f"The header of {file} is in row {number}. Remove the rows above it.")
    return _Table(rows[0], rows[1:], delimiter, encoding)
