"""Counts a task's empty, cut-off and unreadable replies, and warns when they are common."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from dllm_runner.scoring.headline import SANITIZED, TOLERANT
from dllm_runner.scoring.judge import MISSING_VERDICT
from dllm_runner.scoring.reading import conclusion_of

_NOTHING = ([""], [None], ["[invalid]"])
_FIRST_LOOK = 20  # Replies.
_COMMON = 0.25
_ADVICE = {
    "empty": (
        "are empty. The model ends at once: try --confidence-eos-eot-inf or a smaller --block-length, and check "
        "--apply-chat-template and --until."
    ),
    "cut_off": "reached the longest reply, and may be cut off. Try a larger --max-new-tokens.",
    "unextractable": (
        "hold no answer in the form that the task looks for. Read some in samples.jsonl; --num-fewshot shows the "
        "model the form."
    ),
}
_STILL_THINKING = "end before their thinking does, and so hold no answer. Try a larger --max-new-tokens."
# By finish reason: the ways in which a server holds back a reply. Even one is worth a warning.
_WITHHELD = {
    "filtered": "were ended by the server's content filter",
    "refused": "were refused by the model",
    "null": "had no content, as when a model uses up --max-new-tokens on thinking that the server hides",
}


class Diagnosis:
    def __init__(self, task_name: str, is_finished: Callable[[str], bool], think_end_token: str | None = None) -> None:
        """`is_finished` tells a reply that only ran on after its answer from one that was cut off."""
        self._task_name, self._is_finished, self._think_end_token = task_name, is_finished, think_end_token
        self._counts: Counter[str] = Counter()
        self._warnings: dict[str, str] = {}  # The first of each kind.
        self._reported = 0

    @property
    def counts(self) -> dict[str, int]:
        withheld = (name for name in _WITHHELD if self._counts[name])
        return {name: self._counts[name] for name in ("replies", *_ADVICE, *withheld)}

    def add(self, sample: dict[str, Any], filter_name: str) -> None:
        # A filter keeps either a value for each reply, or one for them all.
        extracted = (sample["extracted"].get(name, []) for name in (filter_name, SANITIZED, TOLERANT))
        extracts = [values if isinstance(values, list) else [values] for values in extracted]
        for index, (reply, reason) in enumerate(zip(sample["replies"], sample["finish_reasons"], strict=True)):
            if reason in _WITHHELD:
                self._counts.update(("replies", reason))
            elif isinstance(reply, str):
                text = conclusion_of(reply, reason, sample.get("prompt", ""), self._think_end_token, ()).strip()
                found_nothing = any(values[index : index + 1] in _NOTHING for values in extracts)
                self._counts["replies"] += 1
                self._counts["empty"] += not reply.strip()
                self._counts["cut_off"] += reason == "length" and not self._is_finished(reply)
                self._counts["unextractable"] += bool(text) and found_nothing
                self._counts["thinking"] += bool(reply.strip()) and not text
        if MISSING_VERDICT in (verdicts := sample.get("details", {}).get("verdicts", [])):
            reason = sample["details"]["reasons"][verdicts.index(MISSING_VERDICT)][:200]
            advice = "some judgements failed, and are left out of the score. Resuming the run asks for them again."
            self.note("unjudged", f"{advice} The first: {reason}")

    def note(self, kind: str, warning: str | None) -> None:
        if warning:
            self._warnings.setdefault(kind, warning)

    def new_warnings(self, *, finished: bool) -> list[str]:
        replies = self._counts["replies"]
        for kind, advice in (_ADVICE | {"thinking": _STILL_THINKING}).items():
            if self._counts[kind] > _COMMON * replies and (finished or replies >= _FIRST_LOOK):
                self.note(kind, f"{self._counts[kind]} of the first {replies} replies {advice}")
        for kind, what in _WITHHELD.items():
            if finished and self._counts[kind]:
                self.note(kind, f"{self._counts[kind]} of {replies} replies {what}. They are scored as they came.")
        new, self._reported = list(self._warnings.values())[self._reported :], len(self._warnings)
        return [f"{self._task_name}: {warning}" for warning in new]
