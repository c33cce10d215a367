"""Checks a reply against a short right answer, which may be a choice's letter, a value or a few words."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from dllm_runner.scoring.answer_finding import find_answer, sentences, without_markup
from dllm_runner.scoring.letters import final_letter
from dllm_runner.scoring.maths import final_answer, is_equivalent, possible_values

_OPENER = re.compile(r"(?:let me|let's|sure|okay|hmm|(?:good|great) question)\b", re.IGNORECASE)
_CONCLUSION = re.compile(r"(?:so|therefore|thus|hence|actually|wait|no, it)\b", re.IGNORECASE)
_LINK = r"(?:\b(?:is|are|was|were|be|it's|that's|called|by|in|at)|:) "
_THEREFORE = r"(?:so|therefore|thus|hence|actually),? "
_LEAD_IN = rf"(?:.*{_LINK}|{_THEREFORE})?"
_BEFORE_WORDS = re.compile(rf"\A(?:{_THEREFORE})?(?:(?:the|an?) |(?:it|this|that|they)\Z)?")
_REASON = re.compile(r",? (?:because|since|which|who)\b|, (?:the|an?) | \(")
_VERDICT = re.compile(r"(yes|no|true|false)[,.!;:] (?!(?:or|yes|no|true|false)\b)")
_SEQUEL = r"(?:,? (?:is|are|was|were|because|since|which|who)\b.*|, (?:the|an?) [^,]*| \([^()]*\))?"
_DOUBT = re.compile(r"\b(?:or|either|neither|not|never|maybe|perhaps|also|and it)\b|n't\b")


class CheckedAnswer(NamedTuple):
    answer: str  # As the reply states it. Empty when it states none.
    is_right: bool


def states_answer(reply: str, accepted: Sequence[str]) -> bool:
    return read_answer(reply, accepted).is_right


def read_answer(reply: str, accepted: Sequence[str], question: str = "") -> CheckedAnswer:
    """The reply's answer, and whether it equals one of the `accepted` answers.

    An accepted answer affects the reading only by its kind, which decides whether a letter, a value or words are
    sought.
    """
    checked = [_read_as(reply, answer.strip(), question) for answer in accepted]
    return max(checked, key=lambda one: (one.is_right, bool(one.answer)), default=CheckedAnswer("", False))


def answer_words(statements: Sequence[str], question: str) -> list[str]:
    """The part of each statement that answers the question: "oxygen" for "The gas is oxygen" and "Oxygen is the gas".

    A part that is the whole of another statement is preferred. Next comes the part with the fewest of the question's
    words, and then the last part. The right answer is never consulted.
    """
    asked = set(re.findall(r"\w+", question.casefold()))
    parts = [_parts(normalised(statement)) for statement in statements]
    given_alone = {own[0] for own in parts if len(own) == 1}

    def merit(part: str) -> tuple[bool, float]:
        words = re.findall(r"\w+", part)
        return part in given_alone, sum(word not in asked for word in words) / max(len(words), 1)

    return [max(reversed(own), key=merit) for own in parts]


def _parts(statement: str) -> list[str]:
    """Splits a statement at "is" and similar words, and drops articles and a closing reason.

    A statement that hedges or denies, as with "or" and "not", stays whole.
    """
    if verdict := _VERDICT.match(statement):
        return [verdict[1]]
    clause = _REASON.split(statement, maxsplit=1)[0]
    parts = (_BEFORE_WORDS.sub("", part.strip(), count=1) for part in re.split(_LINK, clause))
    return [statement] if _DOUBT.search(clause) else list(filter(None, parts)) or [statement]


def _read_as(reply: str, right: str, question: str) -> CheckedAnswer:
    if reply.strip().casefold() == right.casefold():
        return CheckedAnswer(reply.strip(), True)
    if re.fullmatch(r"\(?[A-J]\)?", right):
        letter = final_letter(reply)
        return CheckedAnswer(letter, letter == right.strip("()"))
    if values := possible_values(right, question):
        value = final_answer(reply, question)
        return CheckedAnswer(value, any(is_equivalent(value, right_value) for right_value in values))
    words = find_answer(reply, lambda statement: without_markup(statement).strip(), _main_sentence)
    return CheckedAnswer(words, _says(normalised(words), normalised(right)))


def _main_sentence(text: str) -> str:
    """The last sentence if it draws a conclusion, else the first. Two short lines at the start are kept as a list."""
    lines = [without_markup(line).strip() for line in sentences(text) if not _OPENER.match(line) or " is " in line]
    if len(lines) > 1 and _CONCLUSION.match(lines[-1]):
        return lines[-1]
    is_list = len(set(lines[:2])) == 2 and all(len(line.split()) <= 2 for line in lines[:2])
    return " ".join(lines[: 2 if is_list or (lines and lines[0].endswith(":")) else 1])


def normalised(text: str) -> str:
    """The text in lower case, without markup, quotes and a closing full stop."""
    text = without_markup(unicodedata.normalize("NFKC", text)).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return " ".join(re.sub(r"(?<!\w)'|'(?!\w)", "", text).casefold().split()).rstrip(".!。 ")


def _says(statement: str, right: str) -> bool:
    """Whether the statement gives the `right` words as its whole answer, and neither offers others nor denies them."""
    if (verdict := _VERDICT.match(statement)) and verdict[1] == right:
        return True
    words = re.escape(re.sub(r"^(?:the|an?) ", "", right))
    match = re.fullmatch(rf"({_LEAD_IN})(?:(?:the|an?) )?{words}({_SEQUEL})", statement)
    return bool(right and match and not _DOUBT.search(match[1] + re.split(r"because|since|which|who", match[2])[0]))
