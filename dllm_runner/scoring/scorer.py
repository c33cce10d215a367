"""Scores one document with each of its task's pipelines, and builds its line of samples.jsonl."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance

from dllm_runner.options import Options
from dllm_runner.results.answers import Answer
from dllm_runner.scoring import letters  # noqa: F401  Registers `final_letter`, also for users of DiffusionLM.
from dllm_runner.scoring.documents import Document, PreparedTask
from dllm_runner.scoring.protocol import Responses, WrittenReply
from dllm_runner.scoring.reading import conclusion_of


@dataclass(frozen=True, slots=True)
class ScoredDocument:
    document: Document
    answers: list[Answer]
    values: dict[tuple[str, str], Any]  # Keyed by (metric, pipeline), as lm-eval aggregates them.
    sample: dict[str, Any]  # Its line in samples.jsonl.


def lm_eval_response(kind: str, answer: Answer) -> Any:
    """An answer in the form that lm-eval expects for a request type."""
    if kind == "generate_until":
        return answer.text
    return answer.loglikelihood if kind == "loglikelihood_rolling" else (answer.loglikelihood, bool(answer.is_greedy))


def score_document(prepared: PreparedTask, document: Document, answers: list[Answer]) -> ScoredDocument:
    """`answers` is ordered by request, and within each request by repeat."""
    task, instances, first = prepared.task, document.instances, document.instances[0]
    remaining = iter(answers)
    by_request = [
        [_response(instance, answer, prepared.options) for answer in islice(remaining, instance.repeats)]
        for instance in instances
    ]
    responses = Responses(document.doc_id, first.doc, by_request, document.scored_tokens)
    scores = {name: pipeline(responses) for name, pipeline in prepared.scorer.pipelines.items()}
    values = {(metric, name): value for name, score in scores.items() for metric, value in score.metrics.items()}

    sample = {
        "task": document.task,
        "doc_id": document.doc_id,
        "doc": first.doc,
        "prompt": first.args[0],
        "target": task.doc_to_target(first.doc),
        "replies": [answer.loglikelihood if answer.text is None else answer.text for answer in answers],
        "extracted": {name: score.extracted for name, score in scores.items()},
        "metrics": {f"{metric},{name}": value for (metric, name), value in values.items()},
        "finish_reasons": [answer.finish_reason for answer in answers],
        "keys": [label.key for label in document.requests],
    }
    if document.scored_tokens:
        sample["scored_tokens"] = document.scored_tokens
    if document.truncated:
        sample["truncated"] = True
    if scored := [instance for instance in instances if instance.request_type == "loglikelihood"]:
        sample["choices"] = [instance.args[1] for instance in scored]
        if len({instance.args[0] for instance in scored}) > 1:
            sample["contexts"] = [instance.args[0] for instance in scored]
    if task.OUTPUT_TYPE == "multiple_choice":
        # For mutual information, each choice is also scored without a context. Those requests are left out here.
        likelihoods = [
            repeats[0][0]
            for instance, repeats in zip(instances, by_request, strict=True)
            if instance.args[0] or not first.args[0]
        ]
        sample["extracted"] = dict.fromkeys(scores, int(np.argmax(likelihoods)))
    if details := {key: value for score in scores.values() for key, value in score.details.items()}:
        sample["details"] = details
    return ScoredDocument(document, answers, values, as_json(sample))


def _response(instance: Instance, answer: Answer, options: Options) -> Any:
    if instance.request_type != "generate_until":
        return lm_eval_response(instance.request_type, answer)
    text, prompt = answer.text or "", instance.args[0]
    conclusion = conclusion_of(text, answer.finish_reason, prompt, options.think_end_token, options.until or ())
    is_whole_program = answer.is_whole_program and conclusion == text  # With thinking before it, it is a reply.
    return WrittenReply(text, conclusion, answer.finish_reason == "length", is_whole_program)


def as_json(value: Any) -> Any:
    """Converts a value to strict JSON: infinities and NaN become None, and objects of other types become text."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    return [as_json(item) for item in value] if isinstance(value, list | tuple | set) else str(value)
