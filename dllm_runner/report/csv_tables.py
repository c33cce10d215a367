"""Scores and samples for spreadsheets. The data frames are made of the same rows."""

import csv
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from dllm_runner.analysis.scores import metrics_of
from dllm_runner.atomic import replacing
from dllm_runner.report.score_rows import ScoreRow, score_rows

SCORE_COLUMNS = ("task", "metric", "score", "stderr", "documents", "notes", "scale", "aggregation", "low", "high")
SAMPLE_COLUMNS = ("task", "doc_id", "metric", "score", "target", "extracted", "reply", "prompt")
_LONGEST_CELL = 32_000  # Excel's limit is 32,767. samples.jsonl has the whole text.


def write_scores_csv(path: Path, results: dict[str, Any]) -> None:
    write_csv(path, SCORE_COLUMNS, map(score_record, score_rows(results)))


def score_record(row: ScoreRow) -> tuple[Any, ...]:
    figures = row.score, row.stderr, row.documents
    return (
        row.task,
        row.metric,
        *figures,
        ", ".join(row.notes),
        row.scale,
        row.aggregation,
        *(row.interval or (None, None)),
    )


def write_samples_csv(path: Path, results: dict[str, Any], samples: Iterable[dict[str, Any]]) -> None:
    write_csv(path, SAMPLE_COLUMNS, (sample_row(results, sample) for sample in samples))


def sample_row(results: dict[str, Any], sample: dict[str, Any]) -> tuple[Any, ...]:
    metric = next(iter(metrics_of(results, sample["task"])), "")
    replies = sample["replies"]
    return (
        *(sample["task"], sample["doc_id"], metric, sample["metrics"].get(metric), sample["target"]),
        sample["extracted"].get(metric.rpartition(",")[2]),
        replies[0] if len(replies) == 1 else replies,
        sample["prompt"],
    )


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with replacing(path) as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([as_cell(value) for value in row] for row in rows)


def as_cell(value: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    if value is None or isinstance(value, int | float):
        return value
    text = (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:_LONGEST_CELL]
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return ("'" if is_formula else "") + text.replace("\0", "\ufffd")
