"""Adds `exact_match,tolerant` beside a task's own metrics: on GSM8K, MATH, AIME, and where its metadata asks."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lm_eval.api.task import Task

from dllm_runner.errors import UserError
from dllm_runner.lm_eval_internals import filters_of
from dllm_runner.scoring.answer_finding import last_box
from dllm_runner.scoring.filters import TOLERANT, build_filter
from dllm_runner.scoring.maths import final_answer, is_equivalent
from dllm_runner.scoring.sections import fill_in
from dllm_runner.scoring.short_answers import Reading, read_answer

Doc = Mapping[str, Any]

_MATHS_DATA = {"gsm8k", "gsm8k-platinum", "hendrycks_math", "MATH-500", "MATH-lighteval"}
_AIME_ANSWERS = {"AIME_2024": "Answer", "aime25": "answer", "aime-1983-2024": "Answer"}  # The column, by data set.
_METRIC = "exact_match"


class _FinalAnswer(str):
    """lm-eval does not tell `process_results` which filter made its input."""

    is_right: bool


def add_tolerant_metric(task: Task) -> None:
    if any(ensemble.name == TOLERANT for ensemble in filters_of(task)):
        return
    read: Callable[[str, Doc], Reading]
    matches_text = task.OUTPUT_TYPE == "generate_until" and _METRIC in task.aggregation()
    if (column := (task.config.metadata or {}).get(TOLERANT)) is not None:
        if not (matches_text and isinstance(column, str)):
            raise UserError(f"metadata.{TOLERANT} names the column of answers in a generative task with {_METRIC}.")
        read = partial(_read_short_answer, column)
        read("", task.task_docs[0])  # A misspelt column shows before the model loads.
    elif matches_text and (column := _AIME_ANSWERS.get(_data_name(task))) and column in task.features:
        read = partial(_read_maths, lambda doc: str(doc[column]))
    elif matches_text and _is_on_maths_data(task):
        read = partial(_read_maths, _right_answer)
    else:
        return
    own_results = task.process_results

    def extract(replies: list[str], doc: Doc) -> _FinalAnswer:
        reading = read(replies[0], doc)
        answer = _FinalAnswer(reading.answer)
        answer.is_right = reading.is_right
        return answer

    def process_results(doc: Doc, results: list[Any]) -> dict[str, Any]:
        if isinstance(results[0], _FinalAnswer):
            return {_METRIC: float(results[0].is_right)}
        return own_results(doc, results)

    task.process_results = process_results
    filters_of(task).append(build_filter(TOLERANT, extract))


def _read_short_answer(column: str, reply: str, doc: Doc) -> Reading:
    accepted = doc[column] if isinstance(doc.get(column), list) else [fill_in(column, doc)]
    return read_answer(reply, list(map(str, accepted)))


def _read_maths(right_answer: Callable[[Doc], str], reply: str, doc: Doc) -> Reading:
    answer = final_answer(reply)
    return Reading(answer, is_equivalent(answer, right_answer(doc)))


def _data_name(task: Task) -> str:
    return Path(task.config.dataset_path or "").name


def _is_on_maths_data(task: Task) -> bool:
    """A task may also have rewritten the documents, and left no answer that we know how to find."""
    return _data_name(task) in _MATHS_DATA and all(map(_right_answer, task.task_docs))


def _right_answer(doc: Doc) -> str:
    _, marker, number = str(doc.get("answer", "")).rpartition("####")
    return number.strip() if marker else last_box(doc.get("solution") or "")
