"""Names for weights, tasks and scores, as the apps show them."""

import re

from dllm_runner.results import Results, Score
from dllm_runner.results.scores import metric_label
from dllm_runner.wording import short_name

BASE_NAME = "adaptor=none"  # The name of the base's run. A sweep over adaptors gives it the same name.
MARK_SYMBOLS = {"partial": "*", "approximate": "~", "upper bound": "≤", "lower bound": "≥", "as noted": "†"}

_LONG_PATH = re.compile(r"(?<![\w:/.~])(?:/[^\s/,;]+){2,}(?=(?:/[^\s/,;]+){2})")


def weights_label(model: str | None, adaptor: str | None) -> str:
    """Such as "LLaDA-8B + mine", or "LLaDA-8B, no adaptor"."""
    names = " + ".join(short_name(name) for name in (model, adaptor) if name)
    return names if adaptor else f"{names}, no adaptor"


def score_label(run: Results, score: Score, *, with_marks: bool = True) -> str:
    """Such as "piqa/acc at steps=4 (partial)". The score of an unfinished run always says so."""
    marks = [f"{run.status} run"] * (run.status != "complete") + list(score.marks) * with_marks
    setting = f" at {run.name}" if run.name else ""
    return f"{score.task}/{metric_label(score.metric)}{setting}" + (f" ({', '.join(marks)})" if marks else "")


def mark_symbols(score: Score) -> str:
    return "".join(MARK_SYMBOLS.get(mark, MARK_SYMBOLS["as noted"]) for mark in score.marks)


def with_short_paths(text: str) -> str:
    """Cuts each long absolute path to its last two parts, so that the rest of the text still fits on a row."""
    return _LONG_PATH.sub("…", text)
