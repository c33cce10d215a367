"""The cost columns of a paper's table: each task's passes and rates, and its speed-up over plain decoding."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from dllm_runner.options import names_with
from dllm_runner.options.declaring import Trait
from dllm_runner.report.likeness import has_same_model, unlike_work
from dllm_runner.report.paper_grid import Column, PaperRow, PaperTable
from dllm_runner.report.speed import time_caveats, timing_sentences, unlike_conditions
from dllm_runner.report.tables import ScoreCell
from dllm_runner.results import Results, TaskResults

_SPEED_UP = "Speed-up"
# By key of `TaskResults.mean_cost`: the column's title, the format of its numbers, and what they are divided by.
_MEASURES = {
    "passes_per_request": ("Passes", ".1f", 1),
    "tokens_per_forward": ("TPF", ".2f", 1),
    "tokens_per_second": ("Tokens/s", ".1f", 1),
    "seconds_per_request": ("Seconds", ".3g", 1),
    "latency": ("Latency", ".3g", 1),
    "in_flight": ("In flight", ".1f", 1),
    "peak_bytes": ("Peak GiB", ".2f", 2**30),
}
_MEANINGS = {
    "Passes": "forward passes per request",
    "TPF": "reply tokens per pass",
    "Tokens/s": "reply tokens per second",
    "Seconds": "the time per request",
    "Latency": "the seconds that a request takes",
    _SPEED_UP: "how many times as fast as the same model's plain decoding, by Tokens/s or else by Seconds",
}
# The settings by which a method departs from plain decoding. Two runs that differ only in these do the same work.
_METHOD = {*names_with(Trait.APPROXIMATE | Trait.PARALLELISM), "sampler_args", "sampler_digest", "mode", "dtype"}


def add_costs(table: PaperTable, columns: Sequence[Column]) -> None:
    """Puts each task's costs after its first column among `columns`."""
    first = {column.task: column for column in reversed(columns)}
    rows = {column: [row for row in table.rows if _mean_cost(row, column)] for column in reversed(first.values())}
    timings = timing_sentences(task for column in rows for row in rows[column] for task in _tasks(row, column))
    lacks_plain = False
    for column, timed in rows.items():
        added = _add_measures(column, timed, notes_timing=len(timings) > 1)
        plain = [_plain_row(row, timed, column) for row in timed]
        lacks_plain |= len(timed) > 1 and None in plain
        if any(own not in (None, row) for row, own in zip(timed, plain, strict=True)):
            added.append(_add_speed_ups(column, timed, plain))
        after = table.columns.index(column) + 1
        table.columns[after:after] = added

    shown = {column.title for column in table.columns if column.cost_of and not column.csv_only}
    meanings = [f"{title}: {meaning}" for title, meaning in _MEANINGS.items() if title in shown]
    table.legend.append(f"{'; '.join(meanings)}." if meanings else "No row has a recorded cost.")
    if lacks_plain:
        table.legend.append("A model with no run of plain decoding in our engine has no speed-up.")
    table.legend += timings if len(timings) == 1 else []


def _tasks(row: PaperRow, column: Column) -> list[TaskResults]:
    return [run.tasks[column.task] for run in row.runs.get(column, ())]


def _mean_cost(row: PaperRow, column: Column) -> dict[str, float]:
    """The measures that all the row's runs recorded, each as its mean over those runs."""
    costs: list[Mapping[str, Any]] = [task.mean_cost or {} for task in _tasks(row, column)]
    known = (key for key in _MEASURES if costs and all(cost.get(key) is not None for cost in costs))
    return {key: fmean(cost[key] for cost in costs) for key in known}


def _add_measures(column: Column, rows: list[PaperRow], *, notes_timing: bool) -> list[Column]:
    """A printed table has one measure of time, and also the latency if requests went one at a time. CSV has all."""
    costs = [_mean_cost(row, column) for row in rows]
    rate = _rate_key(costs)
    tasks = (own for row in rows for task in _tasks(row, column) for own in task.subtasks)
    batch_sizes = {timing and timing["batch_size"] for task in tasks for timing in task.timings}
    is_one_at_a_time = batch_sizes == {1} and rate == "tokens_per_second"
    printed = {"passes_per_request", "tokens_per_forward", rate, *["latency"] * is_one_at_a_time}
    added = []
    for key, (title, style, divisor) in _MEASURES.items():
        if having := [(row, cost[key]) for row, cost in zip(rows, costs, strict=True) if key in cost]:
            added.append(Column(title, cost_of=column.title, style=style, csv_only=key not in printed))
            for row, value in having:
                notes = timing_sentences(_tasks(row, column)) if notes_timing and key == rate else []
                row.cells[added[-1]] = ScoreCell([value / divisor], notes=notes)
    return sorted(added, key=lambda own: own.title == "Latency")


def _rate_key(costs: Sequence[Mapping[str, float]]) -> str:
    """Likelihoods have no reply tokens, and some backends do not count theirs."""
    return "tokens_per_second" if all("tokens_per_second" in cost for cost in costs) else "seconds_per_request"


def _add_speed_ups(column: Column, rows: list[PaperRow], plain_rows: list[PaperRow | None]) -> Column:
    speed_up = Column(_SPEED_UP, cost_of=column.title, style=".2f", unit="\N{MULTIPLICATION SIGN}")
    key = _rate_key([_mean_cost(row, column) for row in rows])
    for row, plain in zip(rows, plain_rows, strict=True):
        if plain is None:
            continue
        after, before = (_mean_cost(own, column)[key] for own in (row, plain))
        if key == "seconds_per_request":  # Fewer seconds are faster.
            after, before = before, after
        if before:
            notes = [] if plain is row else _speed_up_notes(row, plain, column)
            row.cells[speed_up] = ScoreCell([after / before], notes=notes)
    return speed_up


def _speed_up_notes(row: PaperRow, plain: PaperRow, column: Column) -> list[str]:
    caveats = time_caveats({"plain decoding": _tasks(plain, column), "this run": _tasks(row, column)})
    caveats += [f"this run had {phrase}" for phrase in _unlike(plain.runs[column][0], row.runs[column][0], column.task)]
    return [f"Not a like-for-like speed-up: {'; '.join(caveats)}."] if caveats else []


def _plain_row(row: PaperRow, rows: list[PaperRow], column: Column) -> PaperRow | None:
    """The row that a speed-up is measured against: the one of the same model that decodes exactly, and is most alike.

    Among equally alike rows it is the one with the most steps, since a recipe's plain decoding may have fewer steps
    than tokens.
    """
    run = row.runs[column][0]

    def distance(other: PaperRow) -> tuple[Any, ...]:
        reference = other.runs[column][0]
        settings = [task.settings for task in reference.tasks[column.task].subtasks]
        conditions = unlike_conditions(_tasks(other, column), _tasks(row, column))
        steps = sum(own.get("steps") or 0 for own in settings)
        return len(_unlike(reference, run, column.task)), -steps, len(conditions), other is not row

    alike = (other for other in rows if has_same_model(other.runs[column][0], run))
    return min((other for other in alike if all(map(_is_plain, _tasks(other, column)))), key=distance, default=None)


def _unlike(plain: Results, run: Results, task: str) -> list[str]:
    return unlike_work(plain, run, task, ignored=_METHOD)


def _is_plain(task: TaskResults) -> bool:
    """How a backend decodes is unknown, so its run never counts as plain decoding."""
    return not task.run.model.get("backend") and all(
        own.settings.get("exact", True) and own.settings.get("mode") in (None, "diffusion") for own in task.subtasks
    )
