"""The one table model, and how a table is written as text, Markdown, LaTeX and CSV. A page has its own template."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from statistics import fmean, stdev
from string import ascii_lowercase
from typing import Any, NamedTuple

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from dllm_runner.atomic import replacing
from dllm_runner.report import latex
from dllm_runner.report.plain_text import printable
from dllm_runner.results.scores import Interval

BEST, WITHIN_NOISE = "best", "within noise"

Columns = Mapping[str, Callable[[Any], Any]]  # By title, the function that gives a record's cell.

_LONGEST_CSV_CELL = 32_000  # Excel's limit is 32,767 characters. samples.jsonl has the whole text.
_LATEX_WIDTH = 80  # The characters that fit across a page. A wider table has its intervals beneath its scores.
_WIDEST_LATEX = 96  # The characters that fit with narrow gaps. A table that is wider still is split into parts.


@dataclass
class ScoreCell:
    """A score as a cell of a paper's table. Each format has its own way to mark the best, and to add footnotes."""

    values: list[float]  # One for each run. The cell shows their mean.
    interval: Interval | None = None
    standing: str = ""  # BEST, WITHIN_NOISE or neither.
    notes: list[str] = field(default_factory=list)
    write: Callable[[float], str] = str

    @property
    def value(self) -> float:
        return fmean(self.values)

    def parts(self) -> dict[str, str]:
        """Its texts, by the suffix of their column in a CSV file."""
        parts = {"": self.write(self.value), "standing": self.standing, "notes": " ".join(self.notes)}
        if len(self.values) > 1:
            parts |= {"deviation": self.write(stdev(self.values)), "runs": str(len(self.values))}
        elif self.interval:
            parts |= {"low": self.write(self.interval.low), "high": self.write(self.interval.high)}
        return parts


class PageCell(NamedTuple):
    """A cell of a table on a page, with more than text."""

    text: str
    link: str = ""
    note: str = ""  # Goes beneath the text, in small print.
    rank: float | None = None  # What a sortable table sorts the cell by, with the lowest first.


@dataclass(frozen=True)
class Texts:
    """Whole texts with their line breaks, each under a label. A page has them side by side, and folded."""

    title: str
    texts: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]  # A cell is text, a ScoreCell or None. For CSV it may be any JSON value.
    title: str = ""
    numeric: Sequence[int] = ()  # The columns to align to the right.
    folded: bool = False  # For a long or secondary table, which a page shows folded and other formats leave out.
    log_lines: Sequence[str] = ()  # A log may wrap its lines, so it shows these instead of the table.
    texts: Sequence[Texts] = ()  # What a folded table holds below its rows.
    legend: str = ""  # Goes beneath the table, with the key to its marks and its footnotes.
    rules: Sequence[int] = ()  # The rows that start a group. LaTeX has a rule above each, and text an empty line.
    labels: int = 1  # How many of the first columns name the rows. Each part of a split table repeats them.
    details: Sequence[int] = ()  # The columns that belong with the column on their left, as a task's costs do.
    sortable: bool = False  # On a page.

    @classmethod
    def of(cls, records: Iterable[Any], columns: Columns, **style: Any) -> "Table":
        """A table with a row for each record."""
        return cls(list(columns), [[cell(record) for cell in columns.values()] for record in records], **style)


def render(table: Table, form: str, width: int | None = None) -> str:
    """`form` is text, markdown, latex or csv. Text that is wider than `width` is split into several tables."""
    if form == "text":
        return _as_text(table, width)
    return {"markdown": as_markdown, "latex": _as_latex, "csv": _as_csv}[form](table)


def write_csv(path: Path, table: Table) -> None:
    with replacing(path) as file:
        csv.writer(file).writerows(_csv_rows(table))


def csv_cell(value: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    if value is None or isinstance(value, int | float):
        return value
    text = (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:_LONGEST_CSV_CELL]
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return ("'" if is_formula else "") + text.replace("\0", "\ufffd")


def markdown_escaped(text: str) -> str:
    # An underscore inside a word, as in arc_easy, is no markup.
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", printable(text))


class _Markup(NamedTuple):
    """How a format writes text, and each part of a ScoreCell. The patterns are for the `%` operator."""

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


def for_rich(table: Table, *, with_margin: bool, part: Sequence[int] = ()) -> rich.table.Table:
    """The rows for rich to lay out, which wraps them to fit a terminal. `part` chooses some of the columns."""
    (header, *rows), _ = _written(table, _TEXT)
    part = part or range(len(header))
    grid = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=with_margin, pad_edge=False, collapse_padding=True)
    for index in part:
        grid.add_column(Text(header[index]), justify="right" if index in table.numeric else "left", overflow="fold")
    for number, row in enumerate(rows):
        if number in table.rules:
            grid.add_row()
        grid.add_row(*(Text(row[index]) for index in part))
    return grid


def _as_text(table: Table, width: int | None = None) -> str:
    text = io.StringIO()
    console = Console(file=text, width=10**6, force_terminal=False, force_jupyter=False)
    grid, notes = _written(table, _TEXT)
    for part in _parts(table, grid, width or console.width):
        console.print(for_rich(table, with_margin=False, part=part), "")
    return "\n".join([*map(str.rstrip, text.getvalue().splitlines()), *notes]) + "\n"


def _column_groups(table: Table) -> list[list[int]]:
    """After the labels: each column, together with its details."""
    groups: list[list[int]] = []
    for index in range(table.labels, len(table.columns)):
        if index not in table.details:
            groups.append([])
        groups[-1].append(index)
    return groups


def _parts(table: Table, grid: list[list[str]], width: int) -> list[list[int]]:
    """Splits the columns into parts that fit in `width` characters. `grid` has the cells as plain text."""
    widths = [2 + max(map(cell_len, column)) for column in zip(*grid, strict=True)]
    labels = list(range(table.labels))
    parts = [labels]
    for group in _column_groups(table):
        if parts[-1] != labels and sum(widths[index] for index in parts[-1] + group) > width:
            parts.append(labels)
        parts[-1] = parts[-1] + group
    return parts


def as_markdown(table: Table, escape: Callable[[str], str] = markdown_escaped) -> str:
    """`escape` is for a dialect of Markdown that has other escapes than GitHub's."""
    grid, notes = _written(table, _MARKDOWN._replace(escape=escape))
    grid.insert(1, ["--:" if index in table.numeric else "---" for index in range(len(table.columns))])
    return "\n\n".join(["\n".join(f"| {' | '.join(row)} |" for row in grid), *notes]) + "\n"


def _as_latex(table: Table) -> str:
    is_wide = cell_len(_as_text(table).splitlines()[1]) > _LATEX_WIDTH
    grid, notes = _written(table, _LATEX, stacked=is_wide)
    narrow = _TEXT._replace(interval="%s,%s", footnote="%s")  # About as wide as LaTeX's small print for these.
    parts = _parts(table, _written(table, narrow, stacked=is_wide)[0], _WIDEST_LATEX)
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table}[htbp]",
        r"\centering\small" + r"\setlength{\tabcolsep}{4pt}" * is_wide,
        "\n\\par\\medskip\n".join("\n".join(_tabular(table, grid, part, stacked=is_wide)) for part in parts),
        r"\par\smallskip\raggedright\footnotesize",
        *(rf"{note}\par" for note in notes),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _tabular(table: Table, grid: list[list[str]], part: list[int], *, stacked: bool) -> Iterator[str]:
    """The lines of one part. A column with details gets its title above them all."""
    header, *body = grid
    yield rf"\begin{{tabular}}{{{'l' * table.labels}{'c' * (len(part) - table.labels)}}}"
    yield r"\toprule"
    groups = [group for group in _column_groups(table) if group[0] in part]
    if spans := [group for group in groups if len(group) > 1]:
        titles = (rf"\multicolumn{{{len(g)}}}{{c}}{{{header[g[0]]}}}" if g in spans else "" for g in groups)
        yield " & ".join([*[""] * table.labels, *titles]) + r" \\"
        yield "".join(rf"\cmidrule(lr){{{part.index(g[0]) + 1}-{part.index(g[-1]) + 1}}}" for g in spans)
        header = ["Score" if any(g[0] == index for g in spans) else title for index, title in enumerate(header)]
    yield " & ".join(header[index] for index in part) + r" \\"
    lines = iter(body)
    for number, row in enumerate(table.rows):
        if number in (0, *table.rules):
            yield r"\midrule"
        for line in islice(lines, 1 + (stacked and _has_intervals(row))):
            if any(cells := [line[index] for index in part]):
                yield " & ".join(cells) + r" \\"
    yield r"\bottomrule"
    yield r"\end{tabular}"


def _has_intervals(row: Sequence[Any]) -> bool:
    return any(isinstance(cell, ScoreCell) and "low" in cell.parts() for cell in row)


def _as_csv(table: Table) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(_csv_rows(table))
    return text.getvalue()


def _csv_rows(table: Table) -> Iterator[tuple[Any, ...]]:
    """Each part of a ScoreCell gets a column of its own, unless that column would be empty."""
    columns = []
    for title, *cells in zip(table.columns, *table.rows, strict=True):
        if not any(isinstance(cell, ScoreCell) for cell in cells):
            columns.append(list(map(csv_cell, [title, *cells])))
            continue
        parts: list[dict[str, str]] = [cell.parts() if cell else {} for cell in cells]
        for name in ("", "low", "high", "deviation", "runs", "standing", "notes"):
            if any(texts := [own.get(name) for own in parts]):
                columns.append([csv_cell(f"{title} {name}".strip()), *texts])
    return zip(*columns, strict=True)


def _written(table: Table, markup: _Markup, *, stacked: bool = False) -> tuple[list[list[str]], list[str]]:
    """The header and the rows in a format's markup, and the lines beneath them.

    With `stacked`, the intervals of a row get a row of their own.
    """
    scores = [cell for cell in chain.from_iterable(table.rows) if isinstance(cell, ScoreCell)]
    notes = dict.fromkeys(note for score in scores for note in score.notes)
    letters = {note: _footnote_letters(number) for number, note in enumerate(notes)}

    def written(cell: ScoreCell | str | None) -> tuple[str, str]:
        if not isinstance(cell, ScoreCell):
            return markup.missing if cell is None else markup.escape(cell), ""
        parts = {name: markup.escape(text).replace("-", markup.minus) for name, text in cell.parts().items()}
        text = {BEST: markup.best, WITHIN_NOISE: markup.within_noise}.get(cell.standing, "%s") % parts[""]
        text += markup.deviation % parts["deviation"] if "deviation" in parts else ""
        interval = markup.interval % (parts["low"], parts["high"]) if "low" in parts else ""
        footnote = markup.footnote % ",".join(sorted(letters[note] for note in cell.notes)) if cell.notes else ""
        return (text + footnote, interval.strip()) if stacked else (text + interval + footnote, "")

    grid = []
    for row in (table.columns, *table.rows):
        cells, beneath = zip(*map(written, row), strict=True)
        grid += [list(cells), list(beneath)] if stacked and _has_intervals(row) else [list(cells)]
    footnotes = [f"{(markup.footnote % letter).strip()} {markup.escape(note)}" for note, letter in letters.items()]
    return grid, list(filter(None, [markup.escape(table.legend), " ".join(_key(scores, markup)), *footnotes]))


def _key(scores: list[ScoreCell], markup: _Markup) -> Iterator[str]:
    """Explains the marks that the table uses."""
    if any(score.standing == BEST for score in scores):
        yield f"{markup.best_in_words}: the best."
    if any(score.standing == WITHIN_NOISE for score in scores):
        yield f"{markup.within_noise % ''}: within its noise."
    if any(score.interval for score in scores):
        yield markup.escape("In parentheses: the 95% interval over documents.")
    if counts := sorted({len(score.values) for score in scores} - {1}):
        yield markup.escape(f"±: the standard deviation over {' or '.join(map(str, counts))} seeds.")


def _footnote_letters(number: int) -> str:
    """From a to z, and then aa, ab and so on."""
    return (_footnote_letters(number // 26 - 1) if number >= 26 else "") + ascii_lowercase[number % 26]
