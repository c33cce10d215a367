"""The majority among a document's answers, by their normal forms. The right answer has no say in which wins."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from dllm_runner.scoring.answer_finding import answer_sections, find_answer, last_box
from dllm_runner.scoring.maths import final_answer
from dllm_runner.scoring.normal_values import normal_value
from dllm_runner.scoring.short_answers import answer_words, normalised

_NO_ANSWER = ("", "[invalid]")  # The second is what lm-eval's filters give.


def majority(answers: Sequence[Any], question: str | None = None) -> list[int]:
    """The indexes of the answers with the commonest normal form. A tie goes to the earliest, and a blank has no vote.

    With the `question`, an answer may be a sentence, and votes for the words in it that answer the question.
    """
    texts = list(map(_as_text, answers))
    distinct = [text for text in dict.fromkeys(texts) if text not in _NO_ANSWER]
    forms: dict[str, Hashable] = {text: value for text in distinct if (value := normal_value(text)) is not None}
    worded = [text for text in distinct if text not in forms]
    forms |= zip(worded, map(normalised, worded) if question is None else answer_words(worded, question), strict=True)
    voters = defaultdict(list)
    for index, text in enumerate(texts):
        if text in forms:
            voters[forms[text]].append(index)
    return max(voters.values(), key=len, default=[0])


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
