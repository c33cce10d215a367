"""Counts a task's empty, cut-off and unreadable replies, and warns when they are common."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from dllm_runner.results.headline import SANITIZED, TOLERANT
from dllm_runner.scoring.judge import MISSING_VERDICT
from dllm_runner.scoring.reading import conclusion_of
from dllm_runner.wording import advice, flag, run_again

_NOTHING = ([""], [None], ["[invalid]"])
_FIRST_LOOK = 20  # The number of replies after which a warning may come.
_COMMON = 0.25  # Above this share of the replies, there is a warning.
_ALWAYS_COUNTED = ("replies", "empty", "cut_off", "unextractable")
_WITHHELD = ("filtered", "refused", "null")  # The finish reasons of a reply that a server held back.


class Diagnosis:
    def __init__(self, task_name: str, is_finished: Callable[[str], bool], think_end_token: str | None = None) -> None:
        """`is_finished` says whether a reply that filled its canvas had completed its answer by then."""
        self._task_name, self._is_finished, self._think_end_token = task_name, is_finished, think_end_token
        self._counts: Counter[str] = Counter()
        self._warnings: dict[str, str] = {}  # The first warning of each kind.
        self._reported = 0

    @property
    def counts(self) -> dict[str, int]:
        withheld = (name for name in _WITHHELD if self._counts[name])
        return {name: self._counts[name] for name in (*_ALWAYS_COUNTED, *withheld)}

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
            warning = f"some judgements failed, and are left out of the score. To ask for them again, {run_again()}."
            self.note("unjudged", f"{warning} The first: {reason}")

    def note(self, kind: str, warning: str | None) -> None:
        if warning:
            self._warnings.setdefault(kind, warning)

    def new_warnings(self, *, finished: bool) -> list[str]:
        replies = self._counts["replies"]
        for kind, count in self._counts.items():
            if kind in _WITHHELD:
                if finished:  # Even one such reply is worth a warning.
                    self.note(kind, f"{count} of {replies} replies {_describe(kind)} They are scored as they came.")
            elif kind != "replies" and count > _COMMON * replies and (finished or replies >= _FIRST_LOOK):
                self.note(kind, f"{count} of the first {replies} replies {_describe(kind)}")
        new, self._reported = list(self._warnings.values())[self._reported :], len(self._warnings)
        return [f"{self._task_name}: {warning}" for warning in new]


def _describe(kind: str) -> str:
    """What is wrong with such replies, and what to try."""
    length = flag("max_new_tokens")
    samples = advice("samples.jsonl", app="report.html")
    return {
        "empty": (
            f"are empty. The model ends at once: try {flag('confidence_eos_eot_inf', True)} or a smaller "
            f"{flag('block_length')}, and check {flag('apply_chat_template')} and {flag('until')}."
        ),
        "cut_off": f"reached the longest reply, and may be cut off. Try a larger {length}.",
        "unextractable": (
            f"hold no answer in the form that the task looks for. Read some in {samples}; {flag('num_fewshot')} shows "
            "the model the form."
        ),
        "thinking": f"end before their thinking does, and so hold no answer. Try a larger {length}.",
        "filtered": "were ended by the server's content filter.",
        "refused": "were refused by the model.",
        "null": f"had no content, as when a model uses up {length} on thinking that the server hides.",
    }[kind]
