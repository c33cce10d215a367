"""What to say about one sample in a list: its question, its answer, and whether it was right."""

import json
from typing import Any

from dllm_runner.analysis.runs import Sample

LINE = 200


def question_of(sample: Sample) -> str:
    """The document's own part of the prompt, without the examples and markup around it."""
    prompt, doc = as_text(sample["prompt"]), sample.get("doc")
    fields = [text.strip() for text in doc.values() if isinstance(text, str)] if isinstance(doc, dict) else []
    asked = max((text for text in fields if text in prompt), key=len, default="")
    return _line(asked) if len(asked) > 12 else _line(prompt[-LINE:])


def answer_of(sample: Sample, metric: str) -> str:
    """What the model answered, as `metric` saw it."""
    options = sample.get("contexts") or sample.get("choices")
    if options and len(options) == 1:
        return f"log-likelihood {sample['replies'][0]}"
    if options:
        return _line(options[_chosen(sample, metric)][-LINE:])
    extracted = sample.get("extracted", {}).get(metric.partition(",")[2], sample["replies"])
    return _line(as_text(extracted))


def _chosen(sample: Sample, metric: str) -> int:
    likelihoods = [float("-inf" if value is None else value) for value in sample["replies"][: len(sample["choices"])]]
    if metric.startswith("acc_norm,") and "contexts" not in sample:  # Per character, as lm-eval does.
        lengths = (len(choice.removeprefix(" ")) or 1 for choice in sample["choices"])
        likelihoods = [value / length for value, length in zip(likelihoods, lengths, strict=True)]
    return likelihoods.index(max(likelihoods))


def is_right(sample: Sample, metric: str) -> bool | None:
    """None where the metric is not simply right or wrong."""
    value = sample["metrics"].get(metric)
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def as_text(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        return as_text(value[0])
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= LINE else line[: LINE - 1] + "…"
