"""`history_csv`: a row for each run, in a table that gains columns as new scores appear."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from dllm_runner.atomic import replacing
from dllm_runner.errors import UserError
from dllm_runner.report.tables import csv_cell
from dllm_runner.results import Results, Score, TaskResults
from dllm_runner.user_files import SavedText, decode_as_saved

_STEP = "training_step"  # If a row holds this word, that row is the header, and a title stands above it.


class _Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    delimiter: str
    saved: SavedText

    def position(self, name: str) -> int | None:
        """The index of one of our columns. It is found under a tidied title too, such as `Training Step`."""
        titles = (title if title == name else "_".join(title.lower().split()) for title in self.header)
        return next((position for position, title in enumerate(titles) if title == name), None)

    def cells(self, name: str) -> list[float | str]:
        """A column's cells, with numbers parsed. A spreadsheet may spell one number in several ways."""
        position = self.position(name)
        return ["" if position is None else _number_or_text(row[position]) for row in self.rows]


def score_name(score: Score, separator: str) -> str:
    """A score's name in a tracker, such as `piqa/acc_norm` or `gsm8k/exact_match/strict-match`."""
    return separator.join([score.task, *score.metric.removesuffix(",none").split(",")])


def check_history(path: Path) -> None:
    """Called before the run, so that hours of work do not end at a file that cannot take their row."""
    with _locked(path) as file:
        _read(file)


def history_warnings(path: Path, results: Results) -> Iterator[str]:
    """Warns of each task whose own column will not get its headline, because earlier rows hold another metric."""
    with _locked(path) as file:
        table = _read(file)
    for task in results.scored_tasks:
        if (score := _continuing_score(table, task)) != task.headline:
            holds = (
                f"keeps {score.metric}, as in its earlier rows"
                if score
                else "stays empty, since its earlier rows hold an unknown metric"
            )
            yield (
                f"In {path}, the column evaluation_{task.name} {holds}. This run's headline is in "
                f"{_column(task.headline)}. To start a column for the headline, rename the old one."
            )


def append_history(path: Path, results: Results) -> None:
    model, adaptor = results.weights
    row = {"started": results.started, _STEP: results.options.get(_STEP), "model": model, "adaptor": adaptor}
    row |= {"status": results.status, "partial": results.partial}
    with _locked(path) as file:
        table = _read(file)
        for score in results.scores():
            if score.is_primary and (continuing := _continuing_score(table, results.tasks[score.task])):
                row[f"evaluation_{score.task}"] = continuing.value
            row[_column(score)] = score.value
        for name, value in row.items():
            if table.position(name) is None and (value is not None or not name.startswith("evaluation_")):
                table.header.append(name)
        cells = {table.position(name): csv_cell(value) for name, value in row.items()}
        with replacing(file, table.saved.encoding) as stream:
            stream.write("\ufeff" if table.saved.has_byte_order_mark else "")
            writer = csv.writer(stream, delimiter=table.delimiter)
            writer.writerow(table.header)
            writer.writerows(_padded(table.rows, len(table.header)))
            writer.writerow(map(cells.get, range(len(table.header))))


def _column(score: Score) -> str:
    return f"evaluation_{score_name(score, '_')}"


def _continuing_score(table: _Table, task: TaskResults) -> Score | None:
    """The score for the column that is named after the task alone, which must mean the same in every row.

    A headline can change, with a release or with `primary_metric`. Each metric also has a column of its own, so the
    earlier rows show which one the task's column repeats. Returns None if they repeat none of this run's metrics.
    """
    earlier = table.cells(f"evaluation_{task.name}")
    for score in task.scores:  # The headline comes first.
        if all(held == own for held, own in zip(earlier, table.cells(_column(score)), strict=True) if held != ""):
            return score
    return None


def _number_or_text(cell: str) -> float | str:
    try:
        return float(cell)
    except ValueError:
        return cell.strip()


def _padded(rows: list[list[str]], length: int) -> list[list[str]]:
    return [row + [""] * (length - len(row)) for row in rows]


@contextmanager
def _locked(path: Path) -> Iterator[Path]:
    """Locks the history, since several runs may share one."""
    file = path.expanduser().resolve()  # Replacing a link would cut it off from its file.
    try:
        with FileLock(file.with_name(f".{file.name}.lock")):
            yield file
    except OSError as error:
        raise UserError(f"Cannot use {path} as the history: {error.strerror}. Name another history_csv.") from error


def _read(file: Path) -> _Table:
    """A spreadsheet may have saved the file with another encoding and delimiter, and those are kept."""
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
    return _Table(header, _padded(rows, len(header)), delimiter, saved)
