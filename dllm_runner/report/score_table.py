"""A paper's table: runs as rows and tasks as columns, before it takes any format."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean, stdev

from dllm_runner.analysis.costs import cost_of
from dllm_runner.analysis.likeness import unlike_settings
from dllm_runner.analysis.pairing import TOO_FEW, Side, load_metrics
from dllm_runner.analysis.ranking import AS_GOOD, gap_between, is_undecided, rank
from dllm_runner.analysis.run_sets import Runs, differ_only_in_seed, open_runs
from dllm_runner.analysis.runs import Run
from dllm_runner.analysis.scales import Scale
from dllm_runner.analysis.scores import metric_label, read_score, subtasks_of
from dllm_runner.analysis.statistics import FEWEST_CHANGES, Interval, mean_interval
from dllm_runner.errors import UserError
from dllm_runner.options import EIGHT_BITS
from dllm_runner.report.frames import scores_frame
from dllm_runner.report.table_axes import (
    Column,
    PublishedScore,
    choose_columns,
    led_by_published,
    name_rows,
    published_in,
    published_key,
)

BEST, WITHIN_NOISE = "best", "within noise"

_COSTS = {
    "passes_per_request": ("Passes", ".1f"),
    "tokens_per_forward": ("TPF", ".2f"),
    "seconds_per_request": ("Seconds", ".3g"),
}


@dataclass
class Cell:
    values: list[float]  # One for each run.
    interval: Interval | None = None
    standing: str = ""  # BEST, WITHIN_NOISE or neither.
    notes: list[str] = field(default_factory=list)

    @property
    def value(self) -> float:
        return fmean(self.values)

    @property
    def deviation(self) -> float | None:
        return stdev(self.values) if len(self.values) > 1 else None


@dataclass
class Row:
    name: str
    cells: dict[Column, Cell] = field(default_factory=dict)
    runs: dict[Column, list[Run]] = field(default_factory=dict)  # Empty in a published row.


@dataclass
class ScoreTable:
    columns: list[Column]
    rows: list[Row]
    legend: list[str]  # What the columns hold.


def build_table(
    runs: Runs,
    *,
    names: Sequence[str] = (),
    tasks: Sequence[str] = (),
    mean: bool = False,
    cost: bool = False,
    published: Mapping[str, Sequence[PublishedScore]] | None = None,
) -> ScoreTable:
    """`published` is by recipe, and replaces the published scores that the runs recorded."""
    opened = [led_by_published(run, chain.from_iterable((published or {}).values())) for run in open_runs(runs)]
    columns = choose_columns(opened, tasks)
    sides = {run.name: load_metrics(run) for run in opened}
    rows = list(_rows(opened, names, columns))
    undecided = []
    for column in columns:
        if _compare(column, [row for row in rows if column in row.cells], sides):
            undecided.append(column.title)
    for recipe, scores in (published_in(opened) if published is None else published).items():
        if cells := dict(_published_cells(scores, columns, opened)):
            rows.append(Row(f"Published ({recipe})", cells))
        elif published:
            raise UserError(f"The recipe {recipe} has no published score for these tasks and metrics. Name another.")
    if published is None:
        _note_deviations(rows)
    table = ScoreTable(list(columns), rows, [_metrics_sentence(columns)])
    if undecided:
        table.legend.append(f"In {', '.join(undecided)}, the documents are too few to tell which row is best.")
    if mean:
        _add_mean(table, columns, sides)
    if cost:
        _add_costs(table, columns)
    return table


def _rows(runs: list[Run], names: Sequence[str], columns: list[Column]) -> Iterator[Row]:
    frame = scores_frame(runs).dropna(subset="value")
    scores = {(score.run, score.task, score.metric): score for score in frame.itertuples()}
    for name, members in name_rows(runs, names).items():
        row = Row(name)
        for column in columns:
            if own := [run for run in members if (run.name, column.task, column.metric) in scores]:
                found = [scores[run.name, column.task, column.metric] for run in own]
                has_interval = len(found) == 1 and found[0].low <= found[0].high  # False for NaN.
                interval = Interval(found[0].low, found[0].high) if has_interval else None
                row.cells[column] = Cell([score.value for score in found], interval, notes=list(_notes(own, column)))
                row.runs[column] = own
        yield row


def _notes(runs: list[Run], column: Column) -> Iterator[str]:
    scores = [read_score(run.results, column.task, column.metric) for run in runs]
    marks = dict.fromkeys(mark for score in scores for mark in score.marks)
    if "partial" in marks:
        sizes = runs[0].results["n-samples"]
        total = sum(sizes.get(task, {}).get("original", 0) for task in subtasks_of(runs[0].results, column.task))
        counts = sorted({score.documents for score in scores})
        yield f"Partial: {' or '.join(f'{count:,}' for count in counts)} of {total:,} documents."
    if "approximate" in marks:
        samplers = "".join(f", with the {mark}" for mark in marks if mark.startswith("sampler "))
        in_8_bits = any(run.results.get("model", {}).get("dtype") in EIGHT_BITS for run in runs)
        yield f"Approximate{', in 8 bits' if in_8_bits else ' decoding'}{samplers}."
    yield from (f"{mark.capitalize()}, not an exact value." for mark in marks if mark.endswith("bound"))
    if len(runs) > 1 and not differ_only_in_seed(runs):
        yield "A mean over runs that do not differ in the seed option alone."


def _compare(column: Column, rows: list[Row], sides: Mapping[str, Side]) -> bool:
    """Notes what is unlike the column's first row, and marks the best. Returns whether that is too early to tell."""
    references = _sides(rows[0], column, sides)
    for row in rows[1:]:
        # Each run is held against the nearest of the first row's, since a seed may draw its own documents.
        found = (
            min((unlike_settings(reference, side, column.task) for reference in references), key=len)
            for side in _sides(row, column, sides)
        )
        if phrases := dict.fromkeys(phrase for own in found for phrase in own):
            row.cells[column].notes.append(f"Unlike {rows[0].name}: {'; '.join(phrases)}.")
    if len(rows) > 1 and column.higher_wins is not None:
        standings = rank([_sides(row, column, sides) for row in rows], column.task, column.metric)
        best = next(row for row, standing in zip(rows, standings, strict=True) if standing.verdict == BEST)
        for row, standing in zip(rows, standings, strict=True):
            as_good = standing.verdict in (*AS_GOOD, TOO_FEW)
            row.cells[column].standing = _standing(row.cells[column], best.cells[column], as_good)
        return is_undecided([standing.verdict for standing in standings])
    return False


def _sides(row: Row, column: Column, sides: Mapping[str, Side]) -> list[Side]:
    return [sides[run.name] for run in row.runs[column]]


def _standing(cell: Cell, best: Cell, as_good: bool) -> str:
    return BEST if abs(cell.value - best.value) < 1e-12 else WITHIN_NOISE if as_good else ""


def _published_cells(
    scores: Sequence[PublishedScore], columns: list[Column], runs: list[Run]
) -> Iterator[tuple[Column, Cell]]:
    for column in columns:
        results = next(run.results for run in runs if column.metric in run.results["results"].get(column.task, ()))
        for score in scores:
            if score.task == column.task and published_key(results, score) == column.metric:
                ours = read_score(results, column.task, column.metric)
                value = ours.from_published(score.figure) if score.as_in_recipe else score.figure
                yield column, Cell([value], notes=[f"The published score was {score.caveat}."] if score.caveat else [])


def _note_deviations(rows: list[Row]) -> None:
    """Says why a score may not compare with the published one beneath it."""
    for row in rows:
        for column, runs in row.runs.items():
            entries = ((run.results.get("recipe") or {}).get("scores", {}).get(column.task, {}) for run in runs)
            if deviations := dict.fromkeys(text for entry in entries for text in entry.get("deviations", ())):
                row.cells[column].notes.append(f"Unlike its recipe: {' '.join(deviations)}")


def _metrics_sentence(columns: list[Column]) -> str:
    def described(column: Column) -> str:
        return f"{column.title}: {metric_label(column.metric)}{' (%)' * (column.scale is Scale.SHARE)}"

    return f"{'; '.join(map(described, columns))}."


def _add_mean(table: ScoreTable, columns: list[Column], sides: Mapping[str, Side]) -> None:
    parts = [column for column in columns if column.scale is Scale.SHARE and column.higher_wins is not False]
    if not parts:
        raise UserError("--mean averages percentages where higher is better, and this table has none. Leave it out.")
    mean = Column("Mean", scale=Scale.SHARE)
    table.columns.append(mean)
    averaged = "the tasks" if parts == columns else ", ".join(column.title for column in parts)
    table.legend.append(f"Mean: of {averaged}, each weighing the same, in rows that have them all.")
    independent = _are_independent(parts, sides)
    whole = [row for row in table.rows if all(column in row.cells for column in parts)]
    for row in whole:
        cells = [row.cells[column] for column in parts]
        cell = Cell([fmean(part.value for part in cells)], notes=list(dict.fromkeys(n for c in cells for n in c.notes)))
        if row.runs and all(row.runs[column] == row.runs[parts[0]] for column in parts):
            cell.values = list(map(fmean, zip(*(part.values for part in cells), strict=True)))
        intervals = [part.interval for part in cells if part.interval]
        if independent and len(intervals) == len(cells):
            cell.interval = mean_interval([part.value for part in cells], intervals)
        row.cells[mean] = cell
    if len(ranked := [row for row in whole if row.runs]) > 1:
        best = max(ranked, key=lambda row: row.cells[mean].value)
        for row in ranked:
            as_good = independent and _mean_is_within_noise(best, row, parts, sides)
            row.cells[mean].standing = _standing(row.cells[mean], best.cells[mean], as_good)


def _are_independent(columns: list[Column], sides: Mapping[str, Side]) -> bool:
    """Whether no two columns are of the same documents, as a suite's summary and its tasks are."""
    tasks = [
        task
        for column in columns
        for task in {task for side in sides.values() for task in subtasks_of(side.results, column.task)}
    ]
    return len(set(tasks)) == len(tasks)


def _mean_is_within_noise(best: Row, row: Row, columns: list[Column], sides: Mapping[str, Side]) -> bool:
    changes = [gap_between(_sides(best, c, sides), _sides(row, c, sides), c.task, c.metric) for c in columns]
    if sum(FEWEST_CHANGES if change.changed is None else change.changed for change in changes) < FEWEST_CHANGES:
        return True
    gaps = [change.other - change.baseline for change in changes]
    intervals = [change.interval or (gap, gap) for change, gap in zip(changes, gaps, strict=True)]
    return mean_interval(gaps, intervals).high >= 0


def _add_costs(table: ScoreTable, columns: list[Column]) -> None:
    tasks = {column.task: column for column in columns}
    for key, (title, style) in _COSTS.items():
        by_row = [
            {
                task: [(cost_of(run.results, task) or {}).get(key) for run in row.runs.get(column, ())]
                for task, column in tasks.items()
            }
            for row in table.rows
        ]
        known = [
            {task: fmean(filter(None, own)) for task, own in costs.items() if own and all(own)} for costs in by_row
        ]
        measured = set().union(*known)
        if measured:
            table.columns.append(column := Column(title, style=style))
            for row, costs in zip(table.rows, known, strict=True):
                if costs.keys() == measured:
                    row.cells[column] = Cell([fmean(costs.values())])
    table.legend.append(
        "Passes and seconds are per request, and TPF is reply tokens per pass. Each is a mean over tasks."
        if table.columns[-1].style
        else "No row has a recorded cost."
    )
