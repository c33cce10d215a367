"""Scores and samples as pandas frames. docs/tables.md describes their columns."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from dllm_runner.analysis.run_sets import Runs, open_runs, seed_of
from dllm_runner.analysis.runs import Results, Run
from dllm_runner.analysis.scores import headline_tasks, metrics_of
from dllm_runner.report.csv_tables import SAMPLE_COLUMNS, SCORE_COLUMNS, sample_row, score_record
from dllm_runner.report.score_rows import score_rows

_FIGURES = dict.fromkeys(("value", "stderr", "low", "high"), "float64")


def load_scores(runs: Runs) -> pd.DataFrame:
    """A row for each run, task and metric, on the scale of results.json. A task's headline metric comes first.

    `runs` is a run folder, a folder of them, a list of either, or a mapping from names to run folders.
    """
    return scores_frame(open_runs(runs))


def load_samples(runs: Runs) -> pd.DataFrame:
    """A row for each run and document, with its headline metric as `value`, and a column for every metric."""
    rows = [
        {"run": run.name} | dict(zip(SAMPLE_COLUMNS, sample_row(run.results, sample), strict=True)) | sample["metrics"]
        for run in open_runs(runs)
        for sample in run.samples()
    ]
    frame = pd.DataFrame(rows) if rows else pd.DataFrame(columns=["run", *SAMPLE_COLUMNS])
    return frame.rename(columns={"score": "value"})


def scores_frame(runs: Iterable[Run]) -> pd.DataFrame:
    rows = []
    for run in runs:
        totals, about = headline_tasks(run.results), _about(run.results)
        for row in score_rows(run.results):
            primary = row.metric == metrics_of(run.results, row.task)[0]
            rows.append((run.name, *score_record(row), primary, row.task in totals, *about))
    frame = pd.DataFrame(rows, columns=["run", *SCORE_COLUMNS, "primary", "headline", "model", "adaptor", "seed"])
    frame = frame.rename(columns={"score": "value"}).astype(_FIGURES | {"documents": "Int64", "seed": "Int64"})
    first = ["run", "task", "metric", *_FIGURES]
    return frame[[*first, *frame.columns.drop(first)]]


def _about(results: Results) -> list[Any]:
    return [*((results.get(part) or {}).get("name") for part in ("model", "adaptor")), seed_of(results)]
