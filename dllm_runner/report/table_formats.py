"""A table of scores as text, Markdown, LaTeX or CSV."""

import csv
import io
from collections.abc import Callable, Iterator
from string import ascii_lowercase
from typing import Any, NamedTuple

from rich.cells import cell_len

from dllm_runner.report import latex
from dllm_runner.report.csv_tables import as_cell
from dllm_runner.report.layout import markdown_escaped
from dllm_runner.report.plain_text import printable
from dllm_runner.report.score_table import BEST, WITHIN_NOISE, Cell, ScoreTable
from dllm_runner.report.table_axes import Column


class _Markup(NamedTuple):
    """How a format writes each part of a cell. The patterns are for `%`."""

    escape: Callable[[str], str]
    best: str
    within_noise: str
    deviation: str
    interval: str
    footnote: str
    best_in_words: str
    missing: str = "-"
    minus: str = "-"


_TEXT = _Markup(printable, "%s*", "%s†", " ± %s", " (%s, %s)", " [%s]", "*")
_MARKDOWN = _Markup(markdown_escaped, "**%s**", "%s†", " ± %s", " (%s, %s)", " <sup>%s</sup>", "Bold")
_LATEX = _Markup(
    latex.escaped,
    r"\textbf{%s}",
    r"%s$^\dagger$",
    r" $\pm$ %s",
    r" {\scriptsize(%s, %s)}",
    r"\textsuperscript{\,%s}",
    "Bold",
    missing="--",
    minus="$-$",
)
_LATEX_WIDTH = 80  # Characters that fit across a page. A wider table has its intervals beneath its scores.


def as_text(table: ScoreTable, intervals: bool = True) -> str:
    grid, notes = _written(table, _TEXT, intervals)
    widths = [max(map(cell_len, column)) for column in zip(*grid, strict=True)]
    grid.insert(1, ["─" * width for width in widths])
    lines = (
        "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        for row in grid
    )
    return "\n".join([*map(str.rstrip, lines), "", *notes]) + "\n"


def as_markdown(table: ScoreTable, intervals: bool = True) -> str:
    grid, notes = _written(table, _MARKDOWN, intervals)
    grid.insert(1, ["---"] * len(grid[0]))
    return "\n\n".join(["\n".join(f"| {' | '.join(row)} |" for row in grid), *notes]) + "\n"


def as_latex(table: ScoreTable, intervals: bool = True) -> str:
    is_wide = cell_len(as_text(table, intervals).splitlines()[1]) > _LATEX_WIDTH
    (head, *grid), notes = _written(table, _LATEX, intervals, stacked=is_wide)
    header, *body = (" & ".join(row) + r" \\" for row in (head, *grid))
    if published := sum(bool(row.cells) and not row.runs for row in table.rows):
        body.insert(-published, r"\midrule")
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table}[htbp]",
        r"\centering\small",
        rf"\begin{{tabular}}{{l{'c' * len(table.columns)}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
        r"\par\smallskip\raggedright\footnotesize",
        *(rf"{note}\par" for note in notes),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def as_csv(table: ScoreTable, intervals: bool = True) -> str:
    """The figures as they are printed, each in a column of its own. A column that would be empty is left out."""
    fields: list[tuple[str, list[Any]]] = [("run", [as_cell(row.name) for row in table.rows])]
    for column in table.columns:
        cells = [_parts(row.cells[column], column, intervals) if column in row.cells else {} for row in table.rows]
        for part in ("", "low", "high", "deviation", "runs", "standing", "notes"):
            if not part or any(cell.get(part) for cell in cells):
                fields.append((f"{column.title} {part}".strip(), [cell.get(part) for cell in cells]))
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        zip(*([as_cell(title), *own] for title, own in fields), strict=True)
    )
    return text.getvalue()


FORMATS = {"text": as_text, "markdown": as_markdown, "latex": as_latex, "csv": as_csv}


def _parts(cell: Cell, column: Column, intervals: bool) -> dict[str, str]:
    parts = {"": column.figure(cell.value), "standing": cell.standing, "notes": " ".join(cell.notes)}
    if cell.deviation is not None:
        parts |= {"deviation": column.figure(cell.deviation), "runs": str(len(cell.values))}
    elif intervals and cell.interval:
        parts |= {"low": column.figure(cell.interval.low), "high": column.figure(cell.interval.high)}
    return parts


def _written(
    table: ScoreTable, markup: _Markup, intervals: bool, *, stacked: bool = False
) -> tuple[list[list[str]], list[str]]:
    """The header and rows, and the lines beneath them. Stacked, a row's intervals have a row of their own."""
    cells = [row.cells[column] for row in table.rows for column in table.columns if column in row.cells]
    letters = {note: _letters(n) for n, note in enumerate(dict.fromkeys(n for cell in cells for n in cell.notes))}

    def written(cell: Cell | None, column: Column) -> tuple[str, str]:
        if cell is None:
            return markup.missing, ""
        parts = {name: text.replace("-", markup.minus) for name, text in _parts(cell, column, intervals).items()}
        text = {BEST: markup.best, WITHIN_NOISE: markup.within_noise}.get(cell.standing, "%s") % parts[""]
        text += markup.deviation % parts["deviation"] if "deviation" in parts else ""
        interval = markup.interval % (parts["low"], parts["high"]) if "low" in parts else ""
        footnote = markup.footnote % ",".join(sorted(letters[note] for note in cell.notes)) if cell.notes else ""
        return (text + footnote, interval.strip()) if stacked else (text + interval + footnote, "")

    grid = [["Run", *(markup.escape(column.title) for column in table.columns)]]
    for row in table.rows:
        figures, beneath = zip(*(written(row.cells.get(column), column) for column in table.columns), strict=True)
        grid.append([markup.escape(row.name), *figures])
        if any(beneath):
            grid.append(["", *beneath])
    key = " ".join(_key(cells, markup, intervals))
    footnotes = [f"{(markup.footnote % letter).strip()} {markup.escape(note)}" for note, letter in letters.items()]
    return grid, [markup.escape(" ".join(table.legend)), *([key] if key else []), *footnotes]


def _key(cells: list[Cell], markup: _Markup, intervals: bool) -> Iterator[str]:
    if any(cell.standing == BEST for cell in cells):
        yield f"{markup.best_in_words}: the best."
    if any(cell.standing == WITHIN_NOISE for cell in cells):
        yield f"{markup.within_noise % ''}: within its noise."
    if intervals and any(cell.interval for cell in cells):
        yield markup.escape("In parentheses: the 95% interval over documents.")
    if counts := sorted({len(cell.values) for cell in cells} - {1}):
        yield markup.escape(f"±: the standard deviation over {' or '.join(map(str, counts))} seeds.")


def _letters(number: int) -> str:
    """a to z, then aa."""
    return (_letters(number // 26 - 1) if number >= 26 else "") + ascii_lowercase[number % 26]
