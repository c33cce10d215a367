"""The list of a folder's runs: a table that sorts by any score, and links to each run's own report."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from dllm_runner.report.layout import Element, Paragraph, write_page
from dllm_runner.report.paper_columns import choose_columns
from dllm_runner.report.paper_grid import Column
from dllm_runner.report.run_page import weights_title, write_report
from dllm_runner.report.tables import PageCell, Table
from dllm_runner.results import Results
from dllm_runner.results.folder import REPORT
from dllm_runner.results.scores import metric_label

PAGE = "runs.html"


def write_run_list(folder: Path, runs: Sequence[Results], unreadable: Sequence[str], path: Path) -> None:
    """`unreadable` has a sentence for each run in the folder that could not be opened."""
    warnings = (Paragraph(sentence, warning=True) for sentence in unreadable)
    title = f"{len(runs):,} run{'s' * (len(runs) != 1)} in {folder.resolve().name}"
    write_page(path, title, [*warnings, *run_list(runs, path)], scripts=("sorting.js",))


def run_list(runs: Sequence[Results], page: Path) -> Iterator[Element]:
    """The table for the page at this path. A run that has no report.html, such as one of lm-eval's, gets one."""
    columns = choose_columns(runs, ()) if any(run.scored_tasks for run in runs) else []
    facts = {
        "Weights": [weights_title(*run.weights) for run in runs],
        "Started": [(run.started or "")[:16].replace("T", " ") for run in runs],
        "Status": [run.status for run in runs],
    }
    if all("model" in run.varied for run in runs):  # Each run's name has its model.
        del facts["Weights"]
    facts = {title: texts for title, texts in facts.items() if len(set(texts)) > 1}
    rows = [
        [
            PageCell(run.name, link=_link(run, page)),
            *(_score_cell(run, column) for column in columns),
            *(texts[index] for texts in facts.values()),
        ]
        for index, run in enumerate(runs)
    ]
    metrics = "".join(f" {column.title}: {metric_label(column.metric)}." for column in columns)
    yield Paragraph(f"Click a heading to sort. Under each score is its 95% interval.{metrics}")
    titles = ["Run", *(column.title for column in columns), *facts]
    yield Table(titles, rows, numeric=range(1, len(columns) + 1), sortable=True)


def _link(run: Results, page: Path) -> str:
    # lm-eval may keep several runs in one folder, each in a file of its own.
    report = run.folder / (REPORT if run.is_ours else f"report_{run.file.stem}.html")
    if not report.exists():
        write_report(run.file, report)
    return "./" + quote(os.fsencode(Path(os.path.relpath(report, page.resolve().parent)).as_posix()))


def _score_cell(run: Results, column: Column) -> PageCell:
    score = run.task(column.task).score(column.metric) if column.metric in run.task(column.task).values else None
    if score is None or score.value is None:
        return PageCell("")
    marks = [mark for mark in score.marks if not mark.startswith("sampler ")]
    note = ", ".join(filter(None, [column.scale.scores(score.interval), *marks]))
    rank = score.value if column.higher_wins is False else -score.value
    return PageCell(column.scale.score(score.value), note=note, rank=rank)
