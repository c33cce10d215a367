"""`history_csv`: a row for each evaluation, in a table that grows to the right as new scores appear."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from dllm_runner.atomic import replacing
from dllm_runner.errors import UserError
from dllm_runner.report.csv_tables import as_cell
from dllm_runner.report.score_rows import score_rows
from dllm_runner.user_files import SavedText, decode_as_saved

_STEP = "training_step"  # In a row, it shows that a title stands above the header.


class _Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    delimiter: str
    saved: SavedText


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
        # A column stays ours when someone retitles it as `Training Step`.
        names = [title if title in row else "_".join(title.lower().split()) for title in table.header]
        added = [name for name in row if name not in names]
        header = table.header + added
        with replacing(file, table.saved.encoding) as stream:
            stream.write("\ufeff" if table.saved.has_byte_order_mark else "")
            writer = csv.writer(stream, delimiter=table.delimiter)
            writer.writerow(header)
            writer.writerows(cells + [""] * (len(header) - len(cells)) for cells in table.rows)
            writer.writerow(as_cell(row.get(name)) for name in names + added)


@contextmanager
def _locked(path: Path) -> Iterator[Path]:
    """Several runs may share one history."""
    file = path.expanduser().resolve()  # Replacing a link would cut it off from its file.
    try:
        with FileLock(file.with_name(f".{file.name}.lock")):
            yield file
    except OSError as error:
        raise UserError(f"Cannot use {path} as the history: {error.strerror}. Name another history_csv.") from error


def _read(file: Path) -> _Table:
    """A spreadsheet may have saved it since, with its own encoding and delimiter, and those are kept."""
    saved = decode_as_saved(file.read_bytes() if file.exists() else b"", str(file))
    text = saved.text.lstrip("\r\n")
    try:
        delimiter = max(",;\t", key=text.partition("\n")[0].count)
        lines = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
        header, *rows = list(filter(None, lines)) or [[]]
        if text.startswith(("{", "[")) or any(
            len(row) > len(header) or _STEP in set(row) - set(header) for row in rows
        ):
            raise csv.Error("its first line is no header for its rows")
    except csv.Error as error:
        raise UserError(f"{file} is not a CSV table: {error}. Mend it, or name another history_csv.") from None
    return _Table(header, rows, delimiter, saved)
