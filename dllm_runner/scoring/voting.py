"""The majority vote among a document's answers. The right answer is never consulted.

Each answer is reduced to a normal form, so a vote counts the forms and never compares pairs of answers.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from decimal import Context, Decimal
from typing import Any

from dllm_runner.scoring.answer_finding import answer_sections, find_answer, last_box
from dllm_runner.scoring.maths import final_answer, is_maths, parsed, plain_value, time_limit
from dllm_runner.scoring.short_answers import answer_words, normalised

_NO_ANSWER = ("", "[invalid]")  # lm-eval's filters give "[invalid]" when they find nothing.
_PLACES = 6  # Decimal places. math-verify rounds to as many, so 0.333333 equals a third.
_DIGITS = 50
# Symbols, digits and single letters, with a digit or an operation among them: x+1, (1, 2) or 3, 11.
_FORMULA = re.compile(r"(?=.*[\d+])(?=.*[a-z,])(?:\\[a-zA-Z]++|[a-zA-Z](?![a-zA-Z])|[-+*/^_=<>{}()\[\],.\\\d ])+")


def majority(answers: Sequence[Any], question: str | None = None) -> list[int]:
    """The indexes of the answers that have the commonest normal form.

    A tie goes to the earliest answer, and a blank has no vote. If the `question` is given, an answer may be a sentence,
    and votes for those of its words that answer the question.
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
    """The answer that a reply states. Used where a task's own grader finds the answer, and does not reveal it."""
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


def normal_value(answer: str) -> Hashable | None:
    """A key that is equal for answers of equal value. None if the answer is not a number or a formula."""
    value, _ = plain_value(answer.strip("$") if answer.endswith("$") else answer)
    is_number = re.fullmatch(r"-?\d+(?:\.\d+)?", value)
    if re.match(r"0\d", answer) or not (is_maths(answer) or _FORMULA.fullmatch(answer) or is_number):
        return None  # A code such as 007 is no number.
    if is_number:
        return _rounded(Decimal(value))

    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    try:
        return timeout(time_limit())(_form_of)(parsed(value)[0])
    except (TimeoutException, Exception):  # sympy raises anything on strange input. The text then votes as written.
        return value.replace(" ", "")


def _form_of(value: Any) -> Hashable:
    """The key of a parsed value. An expression is evaluated at one point, where each symbol's name sets its value."""
    import sympy

    if isinstance(value, sympy.Equality) and value.lhs.is_Symbol:  # x = 2 answers as 2 does.
        return _form_of(value.rhs)
    if isinstance(value, sympy.FiniteSet):
        members = frozenset(map(_form_of, value.args))
        return members if len(members) != 1 else next(iter(members))
    if isinstance(value, sympy.Expr) and not value.is_Matrix and value.is_finite is not False:
        point = {symbol: sympy.Rational(zlib.crc32(str(symbol).encode()), 2**32) + 1 for symbol in value.free_symbols}
        real, imaginary = (_rounded(Decimal(str(part))) for part in value.evalf(_DIGITS, subs=point).as_real_imag())
        return (real, imaginary) if imaginary else real
    if isinstance(value, sympy.Basic) and value.args:
        return type(value).__name__, *map(_form_of, value.args)
    return str(value).replace(" ", "")


def _rounded(number: Decimal) -> Decimal:
    """Rounds to `_PLACES` decimal places, or to that many significant digits if the number is below 1."""
    return Context(prec=min(max(number.adjusted() + 1, 0) + _PLACES, _DIGITS - 5)).plus(number)
