"""Scoring one document, by the task's own filters and metrics."""

import math
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from dllm_runner.answers import Answer
from dllm_runner.lm_eval_internals import filters_of
from dllm_runner.scoring import filters  # noqa: F401  Registers `final_letter`, also for users of DiffusionLM.
from dllm_runner.scoring.documents import Document, PreparedTask
from dllm_runner.scoring.reading import conclusion_of


@dataclass(frozen=True, slots=True)
class ScoredDocument:
    document: Document
    answers: list[Answer]
    values: dict[tuple[str, str], Any]  # By metric and filter, as lm-eval aggregates them.
    sample: dict[str, Any]  # Its line in samples.jsonl.


def lm_eval_response(kind: str, answer: Answer) -> Any:
    """An answer in the form that lm-eval expects for a request type."""
    if kind == "generate_until":
        return answer.text
    return answer.loglikelihood if kind == "loglikelihood_rolling" else (answer.loglikelihood, bool(answer.is_greedy))


def score_document(prepared: PreparedTask, document: Document, answers: list[Answer]) -> ScoredDocument:
    """`answers` has each instance's repeats in a row."""
    task, remaining = prepared.task, iter(answers)
    instances = [copy(instance) for instance in document.instances]
    for instance in instances:
        own = [next(remaining) for _ in range(instance.repeats)]
        instance.resps = [lm_eval_response(instance.request_type, answer) for answer in own]
        instance.filtered_resps = {}
        if instance.request_type == "generate_until":
            context = instance.args[0], prepared.options.think_end_token, prepared.options.until or ()
            conclusions = (conclusion_of(answer.text or "", answer.finish_reason, *context) for answer in own)
            instance.resps = list(map(prepared.scorer.text_to_score, own, conclusions))
    for ensemble in filters_of(task):
        ensemble.apply(instances)

    first = instances[0]
    values: dict[tuple[str, str], Any] = {}
    for name in first.filtered_resps:
        metrics = task.process_results(first.doc, [instance.filtered_resps[name] for instance in instances])
        values |= {(metric, name): value for metric, value in metrics.items()}

    replies = [answer.loglikelihood if answer.text is None else answer.text for answer in answers]
    sample = {
        "task": document.task,
        "doc_id": document.doc_id,
        "doc": first.doc,
        "prompt": first.args[0],
        "target": task.doc_to_target(first.doc),
        "replies": replies,
        "extracted": first.filtered_resps,
        "metrics": {f"{metric},{name}": value for (metric, name), value in values.items()},
        "finish_reasons": [answer.finish_reason for answer in answers],
        "keys": [label.key for label in document.requests],
    }
    if document.truncated:
        sample["truncated"] = True
    if scored := [instance for instance in instances if instance.request_type == "loglikelihood"]:
        sample["choices"] = [instance.args[1] for instance in scored]
        if len({instance.args[0] for instance in scored}) > 1:
            sample["contexts"] = [instance.args[0] for instance in scored]
    if task.OUTPUT_TYPE == "multiple_choice":
        choices = [instance for instance in instances if instance.args[0] or not first.args[0]]  # Not the baselines.
        likeliest = int(np.argmax([instance.resps[0][0] for instance in choices]))
        sample["extracted"] = dict.fromkeys(first.filtered_resps, likeliest)
    texts = (reply for instance in instances for reply in instance.resps)
    as_scored = [text if isinstance(text, str) else reply for text, reply in zip(texts, replies, strict=True)]
    if details := prepared.scorer.sample_details(document.doc_id, first.doc, as_scored):
        sample["details"] = details
    return ScoredDocument(document, answers, values, as_json(sample))


def as_json(value: Any) -> Any:
    """Only what strict JSON can hold: numbers that are not finite become None, and strange objects become text."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    return [as_json(item) for item in value] if isinstance(value, list | tuple | set) else str(value)
