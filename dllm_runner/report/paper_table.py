"""A paper's table, with runs as rows and tasks as columns. docs/tables.md describes it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from dllm_runner.errors import UserError
from dllm_runner.options import EIGHT_BITS
from dllm_runner.report.likeness import differ_only_in_seed, model_identity, unlike_settings
from dllm_runner.report.pairing import TOO_FEW
from dllm_runner.report.paper_columns import choose_columns
from dllm_runner.report.paper_costs import add_costs
from dllm_runner.report.paper_grid import Column, PaperRow, PaperTable
from dllm_runner.report.ranking import AS_GOOD, gap_between, is_undecided, rank
from dllm_runner.report.run_sets import Runs, by_seed, natural_order, open_runs
from dllm_runner.report.statistics import FEWEST_CHANGES, grouped, mean_interval
from dllm_runner.report.subsets import NO_VALUE, find_column, split
from dllm_runner.report.tables import BEST, WITHIN_NOISE, ScoreCell
from dllm_runner.report.tradeoff import short_label
from dllm_runner.results import Results, Scale
from dllm_runner.results.scores import metric_label, metric_name
from dllm_runner.wording import some_of

MOST_SUBSETS = 100

NamedRuns = list[tuple[str, list[Results]]]  # For each row, its name and its runs.


class PublishedScore(NamedTuple):
    task: str
    metric: str | None  # With or without its filter.
    figure: float
    as_in_recipe: bool  # If false, the figure is on the scale of results.json.
    caveat: str | None


def build_table(
    runs: Runs,
    *,
    names: Sequence[str] = (),
    tasks: Sequence[str] = (),
    mean: bool = False,
    cost: bool = False,
    by: str | None = None,
    published: Mapping[str, Sequence[PublishedScore]] | None = None,
) -> PaperTable:
    """`by` is a column of the documents. `published` is by recipe, and replaces the scores that the runs recorded."""
    opened = [_led_by_published(run, chain.from_iterable((published or {}).values())) for run in open_runs(runs)]
    columns = choose_columns(opened, tasks)
    rows = [
        _row(name, model, members, columns)
        for model, named in _by_model(_name_rows(opened, names)).items()
        for name, members in named
    ]
    metrics = (f"{c.title}: {metric_label(c.metric)}{' (%)' * (c.scale is Scale.SHARE)}" for c in columns)
    table = PaperTable(list(columns), rows, [f"{'; '.join(metrics)}."])
    for column in columns:
        _note_unlike_settings(column, [row for row in rows if column in row.cells], names_tell_settings=not names)
    if by:
        _add_subsets(table, by)
    _mark_the_best_of_each_group(table)
    for recipe, scores in (_recorded_published(opened) if published is None else published).items():
        if cells := dict(_published_cells(scores, columns, opened)):
            rows.append(PaperRow(f"Published ({recipe})", cells=cells))
        elif published:
            raise UserError(f"The recipe {recipe} has no published score for these tasks and metrics. Name another.")
    if published is None:
        _note_deviations(rows)
    if mean:
        _add_mean(table, columns, opened)
    if cost:
        add_costs(table, columns)
    return table


def recipe_titles(names: Sequence[str]) -> dict[str, str]:
    """Shortens each recipe's path to the file's stem, unless two recipes would then look alike."""
    short = {name: Path(name).name.removesuffix(".yaml") for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in names}


def _name_rows(runs: Sequence[Results], names: Sequence[str]) -> NamedRuns:
    """`names` has one name for each run, for each row, or for each row of one model. Runs of one name share a row.

    The models of a sweep never share a row, so that each can have a row called "Ours".
    """
    rows = list(by_seed(runs).items())
    if not names:
        return [(short_label(name) if members[0].varied else name, members) for name, members in rows]
    if len(names) == 1 < len(rows):
        names = [name.strip() for name in names[0].split(",")]
    models = _by_model(rows)
    if len(models) > 1 and {len(own) for own in models.values()} == {len(names)}:
        return [(name, members) for own in models.values() for name, (_, members) in zip(names, own, strict=True)]
    if len(names) not in (len(runs), len(rows)):
        listed = "; ".join(name for name, _ in rows)
        either = f", or one for each of the {len(runs)} runs" * (len(runs) > len(rows))
        either += ", or one for each row of one model" * (len(models) > 1)
        raise UserError(f"--names has {len(names)}, and needs one for each of the {len(rows)} rows ({listed}){either}.")
    members = [[run] for run in runs] if len(names) == len(runs) else [own for _, own in rows]
    pairs = (((name, run.varied.get("model")), run) for name, own in zip(names, members, strict=True) for run in own)
    return [(name, own) for (name, _), own in grouped(pairs).items()]


def _by_model(rows: NamedRuns) -> dict[str, NamedRuns]:
    """Groups the rows under their models' names, if at least two models have several rows.

    Otherwise the table compares models, and all its rows are one group without a name.
    """
    groups = list(grouped((frozenset(map(model_identity, runs)), (name, runs)) for name, runs in rows).values())
    if sum(len(group) > 1 for group in groups) < 2:
        return {"": rows}
    firsts = [group[0][1][0] for group in groups]
    titles = [run.varied.get("model") or Path(run.weights[0]).name for run in firsts]
    if len(set(titles)) < len(titles):
        titles = [run.weights[0] for run in firsts]
    counts = Counter(titles)  # A checkpoint that was overwritten between two runs is two models of one name.
    titles = [title if counts[title] == 1 else f"{title} ({number})" for number, title in enumerate(titles, start=1)]
    return dict(zip(titles, groups, strict=True))


def _row(name: str, model: str, runs: list[Results], columns: list[Column]) -> PaperRow:
    row = PaperRow((name.replace(f"model={model}", "").strip() or "plain") if model else name, model)
    for column in columns:
        if having := [run for run in runs if run.task(column.task).value(column.metric) is not None]:
            _fill(row, column, having).notes += _caveats(having, column)
    return row


def _fill(row: PaperRow, column: Column, runs: list[Results]) -> ScoreCell:
    values = [run.tasks[column.task].values[column.metric] for run in runs]
    interval = runs[0].tasks[column.task].score(column.metric).interval if len(runs) == 1 else None
    row.cells[column], row.runs[column] = ScoreCell(values, interval), runs
    return row.cells[column]


def _add_subsets(table: PaperTable, by: str) -> None:
    """After each task's column, adds one for each value that its documents have in the column `by`."""
    columns = list(table.columns)
    names = find_column((run.tasks[c.task] for row in table.rows for c in row.runs for run in row.runs[c]), by)
    unsplit = []
    for column in columns:
        subsets = [_subsets(row.runs.get(column, []), column, names) for row in table.rows]
        values = sorted(set().union(*subsets), key=lambda value: (value == NO_VALUE, natural_order(value), value))
        if len(values) > MOST_SUBSETS:
            raise UserError(
                f"In {column.task}, {by} has {len(values):,} values, and a table takes {MOST_SUBSETS}. "
                "Choose a column that puts the documents into a few groups."
            )
        sizes = []
        for position, value in enumerate(values, start=table.columns.index(column) + 1):
            title = f"{f'{column.title} ' * (len(columns) > 1)}{by}={value}"
            table.columns.insert(position, subset := replace(column, title=title))
            having = [(row, own[value]) for row, own in zip(table.rows, subsets, strict=True) if value in own]
            for row, runs in having:
                _fill(row, subset, runs)
            counts = sorted({run.tasks[column.task].scored_documents for _, runs in having for run in runs})
            sizes.append(f"{value}: {counts[0]:,}" + f" to {counts[-1]:,}" * (len(counts) > 1))
        if sizes:
            table.legend.append(f"Documents of {column.title} by {by}, {'; '.join(sizes)}.")
        else:
            unsplit.append(column.title)
    cause = f"its documents lack {by}, or its score is no mean over documents, as BLEU and F1 are not"
    if len(unsplit) == len(columns):
        raise UserError(f"Cannot split {some_of(unsplit)}: {cause}. Choose another metric with --tasks TASK:METRIC.")
    if unsplit:
        table.legend.append(f"Not split: {', '.join(unsplit)}. For each, {cause}.")


def _subsets(runs: list[Results], column: Column, names: set[str]) -> dict[str, list[Results]]:
    """By the value that the documents have under `names`, each run's results on those documents."""
    return grouped(item for run in runs for item in split(run.tasks[column.task], column.metric, names).items())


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


def _note_unlike_settings(column: Column, rows: list[PaperRow], *, names_tell_settings: bool) -> None:
    """Gives a footnote to each score whose settings or documents differ from those of its group's first row.

    A group's first row is held against the table's first row. What a sweep varied needs no footnote while the rows
    have the names that the sweep gave them.
    """
    for row in rows[1:]:
        first = next(other for other in rows if other.model == row.model)
        first = rows[0] if first is row else first
        told = _varied_settings([*first.runs[column], *row.runs[column]]) if names_tell_settings else set()
        # Each run is held against the most similar run of the first row, since a seed may draw its own documents.
        found = (
            min((unlike_settings(reference, run, column.task, told) for reference in first.runs[column]), key=len)
            for run in row.runs[column]
        )
        if phrases := dict.fromkeys(chain.from_iterable(found)):
            name = first.name if first.model == row.model else first.full_name
            row.cells[column].notes.append(f"Unlike {name}: {'; '.join(phrases)}.")


def _varied_settings(runs: Iterable[Results]) -> set[str]:
    names = {name.partition(".")[0] for run in runs for name in run.varied}
    return names | ({"sampler_args", "sampler_digest"} if "sampler" in names else set())


def _groups(rows: Iterable[PaperRow]) -> list[list[PaperRow]]:
    return list(grouped((row.model, row) for row in rows).values())


def _mark_the_best_of_each_group(table: PaperTable) -> None:
    undecided = []
    for column in table.columns:
        groups = _groups(row for row in table.rows if column in row.cells)
        open_groups = [group[0].model for group in groups if is_undecided(_mark_the_best(column, group))]
        if open_groups:
            undecided.append(column.title + f" (for {some_of(open_groups)})" * (len(open_groups) < len(groups)))
    if any(row.model for row in table.rows):
        table.legend.append("Each model's rows are ranked among themselves.")
    if undecided:
        table.legend.append(f"In {', '.join(undecided)}, the documents are too few to tell which row is best.")


def _mark_the_best(column: Column, rows: list[PaperRow]) -> list[str]:
    """Also marks the scores within its noise. Returns each row's verdict, or nothing if the column has no ranking."""
    if len(rows) < 2 or column.higher_wins is None:
        return []
    verdicts = [standing.verdict for standing in rank([row.runs[column] for row in rows], column.task, column.metric)]
    best = rows[verdicts.index(BEST)]
    for row, verdict in zip(rows, verdicts, strict=True):
        row.cells[column].standing = _standing(row.cells[column], best.cells[column], verdict in (*AS_GOOD, TOO_FEW))
    return verdicts


def _standing(cell: ScoreCell, best: ScoreCell, is_as_good: bool) -> str:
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
) -> Iterator[tuple[Column, ScoreCell]]:
    for column in columns:
        run = next(run for run in runs if column.metric in run.task(column.task).values)
        for score in scores:
            if score.task == column.task and _published_key(run, score) == column.metric:
                ours = run.tasks[column.task].score(column.metric)
                value = ours.from_published(score.figure) if score.as_in_recipe else score.figure
                notes = [f"The published score was {score.caveat}."] if score.caveat else []
                yield column, ScoreCell([value], notes=notes)


def _note_deviations(rows: list[PaperRow]) -> None:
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
        cell = row.cells[mean] = ScoreCell([fmean(part.value for part in cells)], notes=list(notes))
        if row.runs and all(row.runs[column] == row.runs[parts[0]] for column in parts):
            cell.values = list(map(fmean, zip(*(part.values for part in cells), strict=True)))
        intervals = [part.interval for part in cells if part.interval]
        if independent and len(intervals) == len(cells):
            cell.interval = mean_interval([part.value for part in cells], intervals)
    for ranked in (group for group in _groups(row for row in full_rows if row.runs) if len(group) > 1):
        best = max(ranked, key=lambda row: row.cells[mean].value)
        for row in ranked:
            is_as_good = independent and _mean_is_within_noise(best, row, parts)
            row.cells[mean].standing = _standing(row.cells[mean], best.cells[mean], is_as_good)


def _are_independent(columns: list[Column], runs: list[Results]) -> bool:
    """Whether no two columns rest on the same documents, as a suite's summary and its tasks do."""
    subtasks = [{task.name for run in runs for task in run.task(column.task).subtasks} for column in columns]
    return len(set().union(*subtasks)) == sum(map(len, subtasks))


def _mean_is_within_noise(best: PaperRow, row: PaperRow, columns: list[Column]) -> bool:
    changes = [gap_between(best.runs[column], row.runs[column], column.task, column.metric) for column in columns]
    if sum(FEWEST_CHANGES if change.changed is None else change.changed for change in changes) < FEWEST_CHANGES:
        return True
    gaps = [change.other - change.baseline for change in changes]
    intervals = [change.interval or (gap, gap) for change, gap in zip(changes, gaps, strict=True)]
    return mean_interval(gaps, intervals).high >= 0
