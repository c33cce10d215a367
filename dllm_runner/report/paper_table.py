"""A paper's table, with runs as rows and tasks as columns. docs/tables.md describes it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.options import EIGHT_BITS
from dllm_runner.report.likeness import differ_only_in_seed, unlike_settings
from dllm_runner.report.pairing import TOO_FEW
from dllm_runner.report.ranking import AS_GOOD, gap_between, is_undecided, rank
from dllm_runner.report.run_sets import Runs, by_seed, open_runs
from dllm_runner.report.statistics import FEWEST_CHANGES, grouped, mean_interval
from dllm_runner.report.tables import BEST, WITHIN_NOISE, Figure, Table, render
from dllm_runner.results import Results, Scale
from dllm_runner.results.scores import metric_label, metric_name

_COSTS = {
    "passes_per_request": ("Passes", ".1f"),
    "tokens_per_forward": ("TPF", ".2f"),
    "seconds_per_request": ("Seconds", ".3g"),
}


@dataclass(frozen=True)
class Column:
    title: str
    task: str = ""  # Empty for the mean and the costs.
    metric: str = ""
    scale: Scale = Scale.NUMBER
    higher_wins: bool | None = None
    style: str = ""  # For a cost, the format of its numbers.

    def write(self, value: float) -> str:
        return format(value, self.style) if self.style else self.scale.figure(value)


@dataclass
class Entrant:
    """One row: a run, several runs that are averaged, or a recipe's published scores."""

    name: str
    cells: dict[Column, Figure] = field(default_factory=dict)
    runs: dict[Column, list[Results]] = field(default_factory=dict)  # Empty in a published row.


class PublishedScore(NamedTuple):
    task: str
    metric: str | None  # With or without its filter.
    figure: float
    as_in_recipe: bool  # If false, the figure is on the scale of results.json.
    caveat: str | None


@dataclass
class PaperTable:
    columns: list[Column]
    rows: list[Entrant]
    legend: list[str]  # Sentences that say what the columns hold.

    def render(self, form: str, *, intervals: bool = True) -> str:
        """`form` is text, markdown, latex or csv."""

        def cell(figure: Figure | None, column: Column) -> Figure | None:
            return figure and replace(figure, write=column.write, interval=figure.interval if intervals else None)

        table = Table(
            ["run" if form == "csv" else "Run", *(column.title for column in self.columns)],
            [[row.name, *(cell(row.cells.get(column), column) for column in self.columns)] for row in self.rows],
            legend=" ".join(self.legend),
            rows_below_rule=sum(bool(row.cells) and not row.runs for row in self.rows),
        )
        return render(table, form)


def build_table(
    runs: Runs,
    *,
    names: Sequence[str] = (),
    tasks: Sequence[str] = (),
    mean: bool = False,
    cost: bool = False,
    published: Mapping[str, Sequence[PublishedScore]] | None = None,
) -> PaperTable:
    """`published` is by recipe, and replaces the published scores that the runs recorded."""
    opened = [_led_by_published(run, chain.from_iterable((published or {}).values())) for run in open_runs(runs)]
    columns = _choose_columns(opened, tasks)
    rows = [_row(name, members, columns) for name, members in _name_rows(opened, names).items()]
    undecided = []
    for column in columns:
        scored = [row for row in rows if column in row.cells]
        _note_unlike_settings(column, scored)
        if is_undecided(_mark_the_best(column, scored)):
            undecided.append(column.title)
    for recipe, scores in (_recorded_published(opened) if published is None else published).items():
        if cells := dict(_published_cells(scores, columns, opened)):
            rows.append(Entrant(f"Published ({recipe})", cells))
        elif published:
            raise UserError(f"The recipe {recipe} has no published score for these tasks and metrics. Name another.")
    if published is None:
        _note_deviations(rows)
    metrics = (f"{c.title}: {metric_label(c.metric)}{' (%)' * (c.scale is Scale.SHARE)}" for c in columns)
    table = PaperTable(list(columns), rows, [f"{'; '.join(metrics)}."])
    if undecided:
        table.legend.append(f"In {', '.join(undecided)}, the documents are too few to tell which row is best.")
    if mean:
        _add_mean(table, columns, opened)
    if cost:
        _add_costs(table)
    return table


def recipe_titles(names: Sequence[str]) -> dict[str, str]:
    """Shortens each recipe's path to the file's stem, unless two recipes would then look alike."""
    short = {name: Path(name).name.removesuffix(".yaml") for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in names}


def _choose_columns(runs: Sequence[Results], wanted: Sequence[str]) -> list[Column]:
    """Each of `wanted` is TASK or TASK:METRIC, and may end in =TITLE. By default, each headline task is a column."""
    words = [part.strip() for word in wanted for part in ([word] if ":" in word or "=" in word else word.split(","))]
    if words:
        columns = [_asked_column(runs, word) for word in words]
    else:
        columns = [column for task in _headline_tasks(runs) for column in _headline_columns(runs, task)]
    if not columns:
        raise UserError(f"{', '.join(run.name for run in runs)}: no task has a score. Finish a run first.")
    columns = list(dict.fromkeys(columns))
    titles = Counter(column.title for column in columns)
    return [replace(c, title=f"{c.title} ({metric_label(c.metric)})") if titles[c.title] > 1 else c for c in columns]


def _headline_tasks(runs: Sequence[Results]) -> list[str]:
    return list(dict.fromkeys(task.name for run in runs for task in run.headline_tasks))


def _headline_columns(runs: Sequence[Results], task: str) -> list[Column]:
    """One column, for a metric that every run has. If there is none, each run's own headline gets a column."""
    offered = [own for run in runs if (own := _finite_metrics(run, task))]
    common = [metric for own in offered for metric in own if all(metric in other for other in offered)]
    return [_column(runs, task, metric) for metric in common[:1] or [own[0] for own in offered]]


def _asked_column(runs: Sequence[Results], word: str) -> Column:
    name, _, title = word.partition("=")
    task, _, wanted = name.partition(":")
    metrics = list(dict.fromkeys(metric for run in runs for metric in _finite_metrics(run, task)))
    if not metrics:
        known = _headline_tasks(runs)
        hint = did_you_mean(task, known) or f" They have {', '.join(known) or 'none'}."
        raise UserError(f"No run has a score for {task!r}.{hint}")
    matching = [metric for metric in metrics if wanted in (metric, *metric.split(","))]
    if wanted and not matching:
        raise UserError(f"{task} has no metric {wanted!r}. Choose from: {'; '.join(metrics)}.")
    column = _column(runs, task, matching[0]) if wanted else _headline_columns(runs, task)[0]
    return replace(column, title=title or task)


def _finite_metrics(run: Results, task: str) -> list[str]:
    return [score.metric for score in run.task(task).scores if score.value is not None]


def _column(runs: Sequence[Results], task: str, metric: str) -> Column:
    having = [run.tasks[task] for run in runs if run.task(task).value(metric) is not None]
    scale = Scale.common(own.score(metric).scale for own in having)
    return Column(task, task, metric, scale, having[0].higher_wins(metric))


def _name_rows(runs: Sequence[Results], names: Sequence[str]) -> dict[str, list[Results]]:
    """`names` has one name for each row, or one for each run. Runs of the same name share a row."""
    rows = by_seed(runs)
    if not names:
        return rows
    if len(names) == 1 < len(rows):
        names = [name.strip() for name in names[0].split(",")]
    if len(names) not in (len(runs), len(rows)):
        either = f", or one for each of the {len(runs)} runs" * (len(runs) > len(rows))
        raise UserError(
            f"--names has {len(names)}, and needs one for each of the {len(rows)} rows ({'; '.join(rows)}){either}."
        )
    members = [[run] for run in runs] if len(names) == len(runs) else rows.values()
    return grouped((name, run) for name, group in zip(names, members, strict=True) for run in group)


def _row(name: str, runs: list[Results], columns: list[Column]) -> Entrant:
    row = Entrant(name)
    for column in columns:
        if having := [run for run in runs if run.task(column.task).value(column.metric) is not None]:
            values = [run.tasks[column.task].values[column.metric] for run in having]
            interval = having[0].tasks[column.task].score(column.metric).interval if len(having) == 1 else None
            row.cells[column] = Figure(values, interval, notes=list(_caveats(having, column)))
            row.runs[column] = having
    return row


def _caveats(runs: list[Results], column: Column) -> Iterator[str]:
    scores = [run.tasks[column.task].score(column.metric) for run in runs]
    marks = dict.fromkeys(mark for score in scores for mark in score.marks)
    if "partial" in marks:
        counts = " or ".join(f"{count:,}" for count in sorted({score.documents for score in scores}))
        yield f"Partial: {counts} of {runs[0].tasks[column.task].total_documents:,} documents."
    if "approximate" in marks:
        samplers = "".join(f", with the {mark}" for mark in marks if mark.startswith("sampler "))
        in_8_bits = any(run.model.get("dtype") in EIGHT_BITS for run in runs)
        yield f"Approximate{', in 8 bits' if in_8_bits else ' decoding'}{samplers}."
    yield from (f"{mark.capitalize()}, not an exact value." for mark in marks if mark.endswith("bound"))
    if len(runs) > 1 and not differ_only_in_seed(runs):
        yield "A mean over runs that do not differ in the seed option alone."


def _note_unlike_settings(column: Column, rows: list[Entrant]) -> None:
    """Gives a footnote to each score whose settings or documents differ from those of the column's first row."""
    first, *rest = rows
    for row in rest:
        # Each run is held against the most similar run of the first row, since a seed may draw its own documents.
        found = (
            min((unlike_settings(reference, run, column.task) for reference in first.runs[column]), key=len)
            for run in row.runs[column]
        )
        if phrases := dict.fromkeys(chain.from_iterable(found)):
            row.cells[column].notes.append(f"Unlike {first.name}: {'; '.join(phrases)}.")


def _mark_the_best(column: Column, rows: list[Entrant]) -> list[str]:
    """Also marks the scores within its noise. Returns each row's verdict, or nothing if the column has no ranking."""
    if len(rows) < 2 or column.higher_wins is None:
        return []
    verdicts = [standing.verdict for standing in rank([row.runs[column] for row in rows], column.task, column.metric)]
    best = rows[verdicts.index(BEST)]
    for row, verdict in zip(rows, verdicts, strict=True):
        row.cells[column].standing = _standing(row.cells[column], best.cells[column], verdict in (*AS_GOOD, TOO_FEW))
    return verdicts


def _standing(cell: Figure, best: Figure, is_as_good: bool) -> str:
    return BEST if abs(cell.value - best.value) < 1e-12 else WITHIN_NOISE if is_as_good else ""


def _recorded_published(runs: Sequence[Results]) -> dict[str, list[PublishedScore]]:
    """By recipe, the published scores that the runs were set against."""
    recipes = [run.recipe for run in runs if run.recipe]
    titles = recipe_titles([recipe["name"] for recipe in recipes])
    return grouped(
        (
            titles[recipe["name"]],
            PublishedScore(task, score["metric"], score["published"], False, score.get("other_version")),
        )
        for recipe in recipes
        for task, score in recipe["scores"].items()
    )


def _led_by_published(run: Results, scores: Iterable[PublishedScore]) -> Results:
    """Makes a recipe's metrics the run's headlines, so that the columns can hold the published scores."""
    return run.led_by({score.task: key for score in scores if (key := _published_key(run, score))})


def _published_key(run: Results, score: PublishedScore) -> str | None:
    """The key of the run's score that matches a published one. A metric without a filter means the task's own."""
    keys = run.task(score.task).values
    return next((key for key in keys if "," in key and score.metric in (key, metric_name(key))), None)


def _published_cells(
    scores: Sequence[PublishedScore], columns: list[Column], runs: list[Results]
) -> Iterator[tuple[Column, Figure]]:
    for column in columns:
        run = next(run for run in runs if column.metric in run.task(column.task).values)
        for score in scores:
            if score.task == column.task and _published_key(run, score) == column.metric:
                ours = run.tasks[column.task].score(column.metric)
                value = ours.from_published(score.figure) if score.as_in_recipe else score.figure
                notes = [f"The published score was {score.caveat}."] if score.caveat else []
                yield column, Figure([value], notes=notes)


def _note_deviations(rows: list[Entrant]) -> None:
    """Says why a score may not compare with the published one beneath it."""
    for row in rows:
        for column, runs in row.runs.items():
            entries = filter(None, (run.tasks[column.task].published for run in runs))
            if deviations := dict.fromkeys(text for entry in entries for text in entry.get("deviations", ())):
                row.cells[column].notes.append(f"Unlike its recipe: {' '.join(deviations)}")


def _add_mean(table: PaperTable, columns: list[Column], runs: list[Results]) -> None:
    parts = [column for column in columns if column.scale is Scale.SHARE and column.higher_wins is not False]
    if not parts:
        raise UserError("--mean averages percentages where higher is better, and this table has none. Leave it out.")
    mean = Column("Mean", scale=Scale.SHARE)
    table.columns.append(mean)
    averaged = "the tasks" if parts == columns else ", ".join(column.title for column in parts)
    table.legend.append(f"Mean: of {averaged}, each weighing the same, in rows that have them all.")
    independent = _are_independent(parts, runs)
    full_rows = [row for row in table.rows if all(column in row.cells for column in parts)]
    for row in full_rows:
        cells = [row.cells[column] for column in parts]
        notes = dict.fromkeys(note for part in cells for note in part.notes)
        cell = row.cells[mean] = Figure([fmean(part.value for part in cells)], notes=list(notes))
        if row.runs and all(row.runs[column] == row.runs[parts[0]] for column in parts):
            cell.values = list(map(fmean, zip(*(part.values for part in cells), strict=True)))
        intervals = [part.interval for part in cells if part.interval]
        if independent and len(intervals) == len(cells):
            cell.interval = mean_interval([part.value for part in cells], intervals)
    if len(ranked := [row for row in full_rows if row.runs]) > 1:
        best = max(ranked, key=lambda row: row.cells[mean].value)
        for row in ranked:
            is_as_good = independent and _mean_is_within_noise(best, row, parts)
            row.cells[mean].standing = _standing(row.cells[mean], best.cells[mean], is_as_good)


def _are_independent(columns: list[Column], runs: list[Results]) -> bool:
    """Whether no two columns rest on the same documents, as a suite's summary and its tasks do."""
    subtasks = [{task.name for run in runs for task in run.task(column.task).subtasks} for column in columns]
    return len(set().union(*subtasks)) == sum(map(len, subtasks))


def _mean_is_within_noise(best: Entrant, row: Entrant, columns: list[Column]) -> bool:
    changes = [gap_between(best.runs[column], row.runs[column], column.task, column.metric) for column in columns]
    if sum(FEWEST_CHANGES if change.changed is None else change.changed for change in changes) < FEWEST_CHANGES:
        return True
    gaps = [change.other - change.baseline for change in changes]
    intervals = [change.interval or (gap, gap) for change, gap in zip(changes, gaps, strict=True)]
    return mean_interval(gaps, intervals).high >= 0


def _add_costs(table: PaperTable) -> None:
    """A row gets a cost only if it has one for every task that any row has one for, so that the means compare."""
    for key, (title, style) in _COSTS.items():
        by_row = [dict(_task_costs(row, key)) for row in table.rows]
        if measured := set().union(*by_row):
            table.columns.append(column := Column(title, style=style))
            for row, costs in zip(table.rows, by_row, strict=True):
                if costs.keys() == measured:
                    row.cells[column] = Figure([fmean(costs.values())])
    table.legend.append(
        "Passes and seconds are per request, and TPF is reply tokens per pass. Each is a mean over tasks."
        if table.columns[-1].style
        else "No row has a recorded cost."
    )


def _task_costs(row: Entrant, key: str) -> Iterator[tuple[str, float]]:
    """For each task where all the row's runs recorded this cost, its mean over the runs."""
    for column, runs in row.runs.items():
        costs = [(run.tasks[column.task].mean_cost or {}).get(key) for run in runs]
        if all(costs):
            yield column.task, fmean(filter(None, costs))
