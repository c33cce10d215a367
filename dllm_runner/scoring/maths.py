"""Reads the final answer of a worked solution through trailing chatter, and compares it with the right one."""

import re
import threading
from collections.abc import Iterator
from typing import NamedTuple

_NUMBER = r"(?<![\w.])-?(?:\\?[$€£])?(?:\d{1,3}(?:(?:,|\{,\}|,\\!)\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/\d+)?"
# Between dollars, what a price never is: `$5 and $6` has a space before its second dollar.
_FORMULA = r"\$\$(.+?)\$\$|(?<!\\)\$((?:\\.|[^$\\\n])+?)(?<!\s)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]"
_VALUE = re.compile(rf"{_FORMULA}|({_NUMBER})", re.DOTALL)
_BARE_FORMULA = re.compile(r"(?:\\[a-zA-Z]++|[a-zA-Z](?![a-zA-Z])|[-+*/^_{}()\[\],.\d ])+")
_FILLER = re.compile(r"(?:[\s:*]|\b(?:about|approximately|therefore|thus|just)\b,?)*")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")

_NEXT_QUESTION = re.compile(r"(?:^|(?<=[.!?] ))[ #*]*(?:Q|Question|Problem)(?: ?\d+)?\**:", re.MULTILINE)
_HASHES = re.compile(r"####(?! *\d[.)] +[A-Z*])")  # Not a numbered Markdown heading.
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?=\{)|\\boxed ([^\s$]+)")
_FINAL_PHRASE = re.compile(r"final answer\**(?: is|:)|<answer>", re.IGNORECASE)
_PHRASE = re.compile(r"answer (?:is|should be|would be)\b", re.IGNORECASE)
_LABEL = re.compile(r"\banswer\**:(?=\s*(?:\S+ +){0,3}\S+ *$)", re.IGNORECASE | re.MULTILINE)
_CORRECTION = re.compile(r"\b(?:wait|actually|correct(?:ion|ed| answer)|mistake|sorry|oops|wrong)\b", re.IGNORECASE)
_PLEASANTRY = re.compile(
    r"\b(?:let me know|hope (?:this|that|it)|feel free|thanks|thank you|happy to|anything else)\b", re.IGNORECASE
)
_SECONDS_TO_COMPARE = 5


class _Claim(NamedTuple):
    position: int
    value: str


def final_answer(reply: str) -> str:
    """The answer as LaTeX or a number; empty when there is none. The right answer has no say in what is read."""
    text = reply.rpartition("</think>")[2].replace("\N{MINUS SIGN}", "-").strip()
    starts = [match.start() for match in _NEXT_QUESTION.finditer(text) if match.start()]
    text = text[: starts[0]] if starts else text

    stated = sorted([*_claims(text, _HASHES), *_claims(text, _FINAL_PHRASE)])
    boxes = list(_boxes(text))
    if stated:
        return _settled(text, sorted([*stated, *(c for c in _claims(text, _PHRASE) if c > stated[0])]))
    if boxes:  # The last, as in MATH itself: steps on the way are boxed too.
        return boxes[-1].value
    for marker in (_PHRASE, _LABEL):
        if claims := list(_claims(text, marker)):
            return _settled(text, claims)
    first_line = text.partition("\n")[0]
    if _BARE_FORMULA.fullmatch(first_line) and not re.search(r" [-+*/] ", first_line):
        return _leading_value(first_line) or _last_value(text)  # A prompt that ends in "Answer:" gets just that.
    return _last_value(text)


def last_box(solution: str) -> str:
    """The answer of a MATH reference solution."""
    return max(_boxes(solution), default=_Claim(0, "")).value


def is_equivalent(answer: str, right_answer: str) -> bool:
    import math_verify  # Loads sympy, which takes a second.

    if not answer:
        return False
    if answer.replace(" ", "") == right_answer.replace(" ", ""):
        return True
    # Its time limits are signals, which only the main thread may set.
    seconds = _SECONDS_TO_COMPARE if threading.current_thread() is threading.main_thread() else None
    right, given = (
        math_verify.parse(rf"$\boxed{{{_plain(value)}}}$", parsing_timeout=seconds) for value in (right_answer, answer)
    )
    return math_verify.verify(right, given, timeout_seconds=seconds)


def _plain(value: str) -> str:
    """A number without its currency and thousands separators."""
    return re.sub(r"[\\$€£,{}!]", "", value) if re.fullmatch(_NUMBER, value) else value


def _settled(text: str, claims: list[_Claim]) -> str:
    """The first claim, unless the reply corrects itself. Later ones are echoes, often cut off, or afterthoughts."""
    settled = claims[0]
    for claim in claims[1:]:
        if _CORRECTION.search(text, settled.position, claim.position):
            settled = claim
    return settled.value


def _boxes(text: str) -> Iterator[_Claim]:
    for box in _BOX.finditer(text):
        if box[1]:
            yield _Claim(box.end(), box[1].rstrip("."))
            continue
        depth = 0
        for brace in re.finditer(r"\\.|[{}]", text[box.end() :]):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                if value := text[box.end() + 1 : box.end() + brace.start()].strip():
                    yield _Claim(box.end(), value)
                break


def _claims(text: str, marker: re.Pattern[str]) -> Iterator[_Claim]:
    """The values that directly follow a marker."""
    for match in marker.finditer(text):
        filler = _FILLER.match(text, match.end())
        start = filler.end() if filler else match.end()
        if value := _leading_value(text[start:]):
            yield _Claim(start, value)


def _leading_value(text: str) -> str:
    if _BOX.match(text):
        return next((box.value for box in _boxes(text)), "")
    value = _VALUE.match(text)
    if value and not value[5]:
        return last_box(value[0]) or _text_of(value)
    sentence = _SENTENCE_END.split(text)[0]
    # `5 + 3 = 8` and `x = 8` claim 8.
    if worked := re.match(r"(?:(?:[-+*/x\N{MULTIPLICATION SIGN}^()$\d,. ]+=|[a-zA-Z] ?=) *+)+", sentence):
        return _leading_value(sentence[worked.end() :])
    bare = _BARE_FORMULA.match(sentence)
    formula = bare[0].rstrip(" ,.*") if bare else ""
    is_more_than_a_number = re.search(r"\\|\^|\d[a-z]|^[(\[].*,|\d ?[-+*] ?\w|\d, -?\d", formula)
    if is_more_than_a_number and formula.count("(") + formula.count("[") == formula.count(")") + formula.count("]"):
        return formula
    return _text_of(value) if value else ""


def _last_value(text: str) -> str:
    """The last number or formula, leaving out closing pleasantries and questions."""
    for sentence in reversed(_SENTENCE_END.split(text)):
        values = list(_VALUE.finditer(sentence))
        if values and not sentence.endswith("?") and not _PLEASANTRY.search(sentence):
            return _text_of(values[-1]).rpartition("=")[2].strip()
    return ""


def _text_of(value: re.Match[str]) -> str:
    return next(group for group in value.groups() if group).strip()
