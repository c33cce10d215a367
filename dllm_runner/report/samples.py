"""What to say about one sample in a list: its question, its answer, and whether it was right."""

import json
import re
from typing import Any

from dllm_runner.results import Sample

LINE = 200  # The most characters of a text that a list shows.


def question_of(sample: Sample) -> str:
    """The document's own part of the prompt, without the examples and markup around it."""
    prompt, doc = as_text(sample["prompt"]), sample.get("doc")
    named = doc if isinstance(doc, dict) else {}
    fields = [text.strip() for text in named.values() if isinstance(text, str)]
    asked = max((text for text in fields if text in prompt), key=len, default="")
    # A short field may be in the prompt by chance, as an answer's letter is.
    is_named = any(name.lower() == "question" and str(text).strip() == asked for name, text in named.items())
    return asked if len(asked) > 12 or (asked and is_named) else prompt[-LINE:]


def answer_of(sample: Sample, metric: str) -> str:
    """What the model answered, as `metric` saw it."""
    options = sample.get("contexts") or sample.get("choices")
    if options and len(options) == 1:
        return f"log-likelihood {sample['replies'][0]}"
    if options:
        return one_line(options[_chosen(sample, metric)][-LINE:])
    extracted = sample.get("extracted", {}).get(metric.partition(",")[2], sample["replies"])
    return one_line(as_text(extracted))


def reply_of(sample: Sample, metric: str) -> str:
    """All that the model wrote, or the whole of the choice that it took."""
    if len(sample.get("choices", ())) > 1:
        return _choice_text(sample, _chosen(sample, metric))
    replies = list(map(as_text, sample["replies"]))
    if "choices" in sample or len(replies) == 1:
        return answer_of(sample, metric) if "choices" in sample else replies[0]
    return "\n\n".join(f"[Reply {number}]\n{reply}" for number, reply in enumerate(replies, start=1))


def target_of(sample: Sample) -> str:
    """The target as text. Where it is only the index of a choice, this is the text of that choice."""
    return " | ".join(_choice_text(sample, index) for index in right_choices(sample)) or as_text(sample["target"])


def right_choices(sample: Sample) -> list[int]:
    """The indices of the right choices. The list is empty where the sample does not tell."""
    choices, target = [choice.strip() for choice in sample.get("choices", ())], sample["target"]
    if len(choices) < 2:
        return []
    # lm-eval's own logs, whose samples have no keys, hold numbers as text.
    if isinstance(target, str) and "keys" not in sample and re.fullmatch(r"\d+|\[\d+(, \d+)*\]", target):
        target = json.loads(target)
    targets = [
        own.strip() if isinstance(own, str) else own for own in (target if isinstance(target, list) else [target])
    ]
    named = [index for index, choice in enumerate(choices) if index in targets or choice in targets]
    scores = [value for key, value in sample["metrics"].items() if key.startswith("acc,")]
    taken = next(iter(sample.get("extracted", {}).values()), None)
    if not scores or not isinstance(taken, int):
        return named if len(named) < len(choices) else []
    if 0 < len(named) < len(choices) and scores[0] == (taken in named):
        return named
    # In WinoGrande the contexts differ and the target is their common ending. The score tells if the choice was right.
    return [taken] if scores[0] == 1 else [1 - taken] if scores[0] == 0 and len(choices) == 2 else []


def _choice_text(sample: Sample, index: int) -> str:
    return ((sample["contexts"][index][-LINE:] if "contexts" in sample else "") + sample["choices"][index]).strip()


def _chosen(sample: Sample, metric: str) -> int:
    likelihoods = [float("-inf" if value is None else value) for value in sample["replies"][: len(sample["choices"])]]
    if metric.startswith("acc_norm,") and "contexts" not in sample:  # lm-eval divides by the length.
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


def one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= LINE else line[: LINE - 1] + "…"
