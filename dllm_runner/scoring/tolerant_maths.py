"""Adds `exact_match,tolerant` to tasks on GSM8K and MATH, beside their own metrics."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm_eval.api.task import Task

from dllm_runner.lm_eval_internals import filters_of
from dllm_runner.scoring.filters import TOLERANT, build_filter
from dllm_runner.scoring.maths import final_answer, is_equivalent, last_box

_DATA_SETS = {"gsm8k", "gsm8k-platinum", "hendrycks_math", "MATH-500", "MATH-lighteval"}
_METRIC = "exact_match"


class _FinalAnswer(str):
    """lm-eval does not tell `process_results` which filter made its input."""


def add_tolerant_metric(task: Task) -> None:
    applies = (
        Path(task.config.dataset_path or "").name in _DATA_SETS
        and task.OUTPUT_TYPE == "generate_until"
        and _METRIC in task.aggregation()
        and all(ensemble.name != TOLERANT for ensemble in filters_of(task))
        and all(map(_right_answer, task.task_docs))  # A task may have rewritten the documents.
    )
    if not applies:
        return
    own_results = task.process_results

    def process_results(doc: Mapping[str, Any], results: list[Any]) -> dict[str, Any]:
        if isinstance(results[0], _FinalAnswer):
            return {_METRIC: float(is_equivalent(results[0], _right_answer(doc)))}
        return own_results(doc, results)

    task.process_results = process_results
    filters_of(task).append(build_filter(TOLERANT, lambda replies, _doc: _FinalAnswer(final_answer(replies[0]))))


def _right_answer(doc: Mapping[str, Any]) -> str:
    _, marker, number = str(doc.get("answer", "")).rpartition("####")
    return number.strip() if marker else last_box(doc.get("solution") or "")
