"""Counting the replies that went wrong before any metric saw them, and saying what would help."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

_FIRST_LOOK = 20  # Replies.
_COMMON = 0.25
_ADVICE = {
    "empty": (
        "are empty. The model ends at once: try --confidence-eos-eot-inf or a smaller --block-length, and check "
        "--apply-chat-template and --until."
    ),
    "cut_off": "filled the canvas and may be cut off. Try a larger --max-new-tokens.",
    "unextractable": (
        "hold no answer in the form that the task looks for. Read some in samples.jsonl; --num-fewshot shows the "
        "model the form."
    ),
}


class Diagnosis:
    def __init__(self, task_name: str) -> None:
        self._task_name = task_name
        self._counts: Counter[str] = Counter()
        self._warned: set[str] = set()

    @property
    def counts(self) -> dict[str, int]:
        return {name: self._counts[name] for name in ("replies", *_ADVICE)}

    def add(self, sample: dict[str, Any], filter_name: str) -> None:
        extracted = sample["extracted"].get(filter_name)
        # A filter keeps either a value for each reply, or one for them all.
        extracts = extracted if isinstance(extracted, list) else [extracted]
        for index, (reply, reason) in enumerate(zip(sample["replies"], sample["finish_reasons"], strict=True)):
            if isinstance(reply, str):
                self._counts["replies"] += 1
                self._counts["empty"] += not reply.strip()
                self._counts["cut_off"] += reason == "length"
                self._counts["unextractable"] += bool(reply.strip()) and extracts[index : index + 1] in (
                    [""], [None], ["[invalid]"],
                )  # fmt: skip

    def new_warnings(self, *, finished: bool) -> Iterator[str]:
        replies = self._counts["replies"]
        for kind, advice in _ADVICE.items():
            common = self._counts[kind] > _COMMON * replies and (finished or replies >= _FIRST_LOOK)
            if common and kind not in self._warned:
                self._warned.add(kind)
                yield f"{self._task_name}: {self._counts[kind]} of the first {replies} replies {advice}"
