"""Scores and samples as pandas frames. docs/tables.md describes their columns."""

import pandas as pd

from dllm_runner.report.run_sets import Runs, open_runs
from dllm_runner.report.run_tables import CSV_COLUMNS, samples_table
from dllm_runner.report.tables import Table

_FIGURES = dict.fromkeys(("value", "stderr", "low", "high"), "float64")


def load_scores(runs: Runs) -> pd.DataFrame:
    """A row for each run, task and metric, on the scale of results.json. A task's headline metric comes first.

    `runs` is a run folder, a folder of them, a list of either, or a mapping from names to run folders.
    """
    rows = []
    for run in open_runs(runs):
        scores, headlines = run.scores(), {task.name for task in run.headline_tasks}
        for score, cells in zip(scores, Table.of(scores, CSV_COLUMNS).rows, strict=True):
            rows.append((run.name, *cells, score.is_primary, score.task in headlines, *run.weights, run.seed))
    frame = pd.DataFrame(rows, columns=["run", *CSV_COLUMNS, "primary", "headline", "model", "adaptor", "seed"])
    frame = frame.rename(columns={"score": "value"}).astype(_FIGURES | {"documents": "Int64", "seed": "Int64"})
    first = ["run", "task", "metric", *_FIGURES]
    return frame[[*first, *frame.columns.drop(first)]]


def load_samples(runs: Runs) -> pd.DataFrame:
    """A row for each run and document: its headline metric as `value`, the document's own columns, and every metric."""
    rows = []
    for run in open_runs(runs):
        table = samples_table(run, samples := list(run.samples()), with_documents=True)
        for sample, cells in zip(samples, table.rows, strict=True):
            rows.append({"run": run.name} | dict(zip(table.columns, cells, strict=True)) | sample["metrics"])
    frame = pd.DataFrame(rows) if rows else pd.DataFrame(columns=["run", *table.columns])
    return frame.rename(columns={"score": "value"})
