"""The majority among a document's answers. The right answer has no say in it."""

from collections.abc import Sequence
from typing import Any

from dllm_runner.scoring.answer_finding import answer_sections, find_answer, last_box
from dllm_runner.scoring.maths import final_answer, is_equivalent, is_maths

_NO_ANSWER = ("", "[invalid]")  # The second is what lm-eval's filters give.


def majority(answers: Sequence[Any]) -> int:
    """The index of the first answer of the commonest kind. A tie goes to the earliest, and a blank has no vote."""
    kinds: dict[str, list[int]] = {}
    for index, text in enumerate(map(_as_text, answers)):
        if text not in _NO_ANSWER:
            kind = text if text in kinds else next((known for known in kinds if _agree(text, known)), text)
            kinds.setdefault(kind, []).append(index)
    return max(kinds.values(), key=len, default=[0])[0]


def stated_answer(reply: str) -> str:
    """For a task that finds the answer inside its metric, where a vote cannot see it."""
    section = answer_sections(reply)[0]
    if section is not reply and not last_box(section) and not any(map(str.isalpha, section)):
        return "".join(section.split())  # A grid or a formula, which may take several lines.
    if announced := find_answer(reply, str.strip, lambda _: ""):
        return final_answer(announced) or announced
    return final_answer(reply) or section


def _as_text(answer: Any) -> str:
    if isinstance(answer, list | tuple):
        return " ".join(map(_as_text, answer))
    return "" if answer is None else " ".join(str(answer).split()).removesuffix(".")


def _agree(first: str, second: str) -> bool:
    return first.casefold() == second.casefold() or (
        is_maths(first) and is_maths(second) and is_equivalent(first, second)
    )
