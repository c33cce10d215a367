"""Reads a number or a formula as a reply's final answer, and compares it with the right one through math-verify."""

import re
import threading
import unicodedata
from decimal import Decimal
from typing import Any

from dllm_runner.scoring.answer_finding import find_answer, sentences
from dllm_runner.scoring.languages import words_for
from dllm_runner.scoring.numerals import in_english_notation

_SIGNS = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{MULTIPLICATION SIGN}": r"\times ", "\N{FRACTION SLASH}": "/"}
    | {"·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge "}
    | {"\N{UNION}": r"\cup ", "√": r"\sqrt", "∛": r"\sqrt[3]"}
)
_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|,\\!|\\,)\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?"
_POWERS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_NUMBER = (
    rf"(?<![A-Za-z\d_.])-?(?:\\?[$€£]-?)?{_DIGITS}(?:e-?\d+|(?: \d+)?/\d+|:\d+)?(?: ?\\?%| (?:{'|'.join(_POWERS)})\b)?"
)
# A formula between delimiters. Two prices are no formula: `$5 and $6` has a space before its second dollar sign.
_DELIMITED = r"\$\$(.+?)\$\$|(?<!\\)\$((?:\\.|[^$\\\n])+?)(?<!\s)\$(?!\d)|\$ ([^$\n]+) \$|\\\((.+?)\\\)|\\\[(.+?)\\\]"
_VALUE = re.compile(rf"{_DELIMITED}|(?P<number>{_NUMBER})", re.DOTALL)
_BARE_FORMULA = re.compile(r"(?:\\[a-zA-Z]++|\\[{}]|[a-zA-Z](?![a-zA-Z])|[-+*/^_{}()\[\],.\d ])+")
_MORE_THAN_A_NUMBER = re.compile(r"\\|\^|\d[a-z]|^[(\[].*,|\d ?[-+*] ?\w|\b[a-z] ?[-+/] ?\w")
_WORKING = re.compile(r"(?:(?:(?:[-+*/x^()$\d,. ]|\\times)+=|[a-zA-Z] ?=) *+)+")  # `5 + 3 = 8` and `x = 8` claim 8.
_AND_OR = re.compile(
    rf"\**(?:(?P<choice>(?: [a-z]+)?[,.]? (?:[Oo]r(?: maybe| perhaps)?|Maybe|Perhaps) |,? ?{words_for('or')} ?)"
    r"|,? and |[,;]? )\**"
)
_CIRCUMSTANCE = re.compile(
    r"\b(?:for|in|after|over|on|during|within|per|from|with|if|when|all|each|every|the|not|than|(?:to|after) [a-z]+)"
    r"(?: (?:the|his|her|their|its|a|all|those|these|next|first))* [*]*\Z",
    re.IGNORECASE,
)
_QUANTITY = re.compile(
    r"(?:(?![Nn]ot\b)[A-Za-z]{3,}(?: (?!(?:not|than|sqrt|log|sin|cos|tan)\b)[A-Za-z]+)+ |[A-Za-z]{3}[A-Za-z ]*[=:] ?)?"
    rf"(-?) ?(?:\\?[$€£])? ?(-?{_DIGITS}(?:e-?\d{{1,3}})?)(?::00)?(?: ?({'|'.join(_POWERS)}))?"
    r"(?: +(?!(?:pi|sqrt|squared|cubed|factorial|or|thirds?|halves)\b)[^\W\d]{2}[^\d\\+=]*"
    r"| *[\u0400-\u0e7f\u3040-\u9fff][^\d\\+=]*)?\.?"  # Other scripts' units may be one character, with no space.
)
_WORD = re.compile(r"(?<![^\s*])[^\s*]")
_LONGEST_LIST = 60  # Characters, in a sentence that announces no answer.
_SECONDS_TO_COMPARE = 5


def final_answer(reply: str, question: str = "") -> str:
    """The reply's final answer, as LaTeX or as a number in English notation. Empty if there is none.

    If the reply has too few words to tell its language, the language of the `question` is used.
    """
    return find_answer(in_english_notation(_as_latex(reply), question), _leading_values, _unannounced_value)


def possible_values(right_answer: str, question: str) -> list[str]:
    """The values that a table's answer may mean. With a German question, 2.400 may be 2400 or 2.4."""
    forms = (right_answer, in_english_notation(_as_latex(right_answer), question))
    return [form.strip("$") for form in dict.fromkeys(forms) if is_maths(form)]


def is_maths(answer: str) -> bool:
    """Whether an answer is a number or a formula. A code such as 007 is neither."""
    text = _as_latex(answer).strip()
    is_formula = _BARE_FORMULA.fullmatch(text) and re.search(r"[\\^]", text)
    return bool((_VALUE.fullmatch(text) or is_formula) and not re.match(r"0\d", text))


def is_equivalent(answer: str, right_answer: str) -> bool:
    if not answer:
        return False
    (given, given_percent), (right, right_percent) = plain_value(answer), plain_value(right_answer)
    if _same_value(given, right):
        return True
    if given_percent == right_percent:
        return False
    # 45% answers both "what percentage" and "what share".
    return _same_value(rf"({given})/100", right) if given_percent else _same_value(given, rf"({right})/100")


def _as_latex(text: str) -> str:
    text = re.sub(r"[⁰¹²³⁴-⁹⁻]+", lambda power: f"^{{{power[0]}}}", text)
    text = re.sub(r"(?<=\d) and a half\b", "½", text)
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = re.sub(r"(?<=[√∛]) ?(?:\(([^()]{1,80})\)|(\d+(?:\.\d+)?|[a-z]))", r"{\1\2}", text)
    text = re.sub(r"(?<![\\a-z])sqrt\(([^()]{1,80})\)", r"\\sqrt{\1}", text)
    return unicodedata.normalize("NFKC", text).translate(_SIGNS)


def _leading_values(statement: str) -> str:
    return _values_and_rest(statement)[0]


def _values_and_rest(statement: str) -> tuple[str, str]:
    """The value or list of values that opens a statement, and the text after it.

    "3 and 11" and "4 or 6" are lists, but "18 and 3 are left" is not.
    """
    first, after_first = _leading_value(statement.lstrip("*_` "))
    values, rest, is_choice = [first], after_first, False
    while first and (joint := _AND_OR.match(rest)) and (following := _leading_value(rest[joint.end() :]))[0]:
        values.append(following[0])
        rest, is_choice = following[1], is_choice or bool(joint["choice"])
    if is_choice or not re.search(r"\w \w|=", rest):
        return ", ".join(dict.fromkeys(values)), rest
    return first, after_first


def _leading_value(text: str) -> tuple[str, str]:
    """The one value that opens the text, and the text after it."""
    if (value := _VALUE.match(text)) and not value["number"]:
        return _text_of(value), text[value.end() :]
    if working := _WORKING.match(text):
        return _leading_value(text[working.end() :].lstrip("*"))
    formula = re.sub(r"(?<=\d) \([\d\W]+\)$", "", bare[0].rstrip(" ,.*")) if (bare := _BARE_FORMULA.match(text)) else ""
    is_balanced = sum(map(formula.count, "([{")) == sum(map(formula.count, ")]}"))
    if _MORE_THAN_A_NUMBER.search(formula) and is_balanced and not (value and value.end() >= len(formula)):
        return formula, text[len(formula) :]
    return (value[0], text[value.end() :]) if value else ("", text)


def _unannounced_value(text: str) -> str:
    """The answer in a text that has no marker.

    It is the first line if that is only a value, as after a prompt's "Answer:". Otherwise it comes from the last
    sentence that has a value.
    """
    lines = sentences(text)
    if lines and text.startswith(lines[0]) and _BARE_FORMULA.fullmatch(lines[0]):
        is_working = re.search(r" [-+*/] |^1\.$", lines[0]) and len(lines) > 1
        if not is_working and (value := _leading_values(lines[0])):
            return value
    return next(filter(None, map(_main_value, reversed(lines))), "")


def _main_value(sentence: str) -> str:
    """A sentence's answer: a value in bold, else the last value outside a phrase like "in 3 weeks", else the last."""
    sentence = re.sub(r"\b[Ss]tep \d+", "", sentence).replace("__", "**")
    values = [value for value in _VALUE.finditer(sentence) if not sentence.endswith("not ", 0, value.start())]
    bold = [value for value in values if sentence.count("**", 0, value.start()) % 2]
    stated = [
        value
        for value in bold or values
        if "=" in value[0] or not _CIRCUMSTANCE.search(sentence[max(0, value.start() - 30) : value.start()])
    ]
    if not (candidates := stated or bold or values):
        return ""
    last = candidates[-1]
    # That value may be the end of a formula or of a list, which is then read from its start.
    for word in _WORD.finditer(sentence, max(0, last.start() - _LONGEST_LIST), last.start()):
        value, rest = _values_and_rest(sentence[word.start() :])
        if value and len(sentence) - len(rest) >= last.end() and not re.fullmatch(r"\d+-\d+", value):  # A range.
            return value
    return _leading_values(sentence[last.start() :]).rpartition("=")[2].strip()


def _text_of(value: re.Match[str]) -> str:
    return next(group for group in value.groups() if group).strip()


def plain_value(value: str) -> tuple[str, bool]:
    """The value without its percent sign, and whether it had one. A number also loses its currency and its unit."""
    value, percent_signs = re.subn(r" ?\\?%| percent\b", "", _as_latex(value).strip())
    value = re.sub(r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", value)
    unstyled = re.sub(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}", r" \1", value)
    if quantity := _QUANTITY.fullmatch(re.sub(r"\\[ ;:]|\\,(?!\d)|~|\*\*", " ", unstyled).strip()):
        number = Decimal(re.sub(r"[^-\d.e]", "", quantity[2]))
        number = number.scaleb(_POWERS[quantity[3]]) if quantity[3] else number
        value = f"{number.copy_negate() if quantity[1] else number:f}"
    return value, bool(percent_signs)


def time_limit() -> int | None:
    """The seconds allowed for one call of math-verify. None outside the main thread, since the limit uses a signal."""
    return _SECONDS_TO_COMPARE if threading.current_thread() is threading.main_thread() else None


def parsed(value: str) -> list[Any]:
    """The ways in which math-verify can parse a plain value, with the best first."""
    import math_verify  # Loads sympy, which takes a second.

    return math_verify.parse(rf"$\boxed{{{value}}}$", parsing_timeout=time_limit())


def _same_value(given: str, right: str) -> bool:
    if given.replace(" ", "") == right.replace(" ", ""):
        return True
    if all(re.fullmatch(r"-?\d+(?:\.\d+)?", value) for value in (given, right)):
        return Decimal(given) == Decimal(right)
    import sympy

    seconds, wanted, found = time_limit(), parsed(right), parsed(given)
    if wanted and found and isinstance(found[0], sympy.FiniteSet) and isinstance(wanted[0], sympy.Expr):
        # "1/2 or 0.5" is one answer.
        return all(_agree(wanted, [value], seconds) for value in found[0].args)
    return _agree(wanted, found, seconds)


def _agree(wanted: list[Any], found: list[Any], seconds: int | None) -> bool:
    """Whether two parsed values are equal.

    math-verify's tolerance is absolute, which makes all tiny numbers equal. So a relative tolerance applies too.
    """
    import math_verify

    return math_verify.verify(wanted, found, timeout_seconds=seconds) and _are_in_ratio(wanted[0], found[0])


def _are_in_ratio(right: Any, given: Any) -> bool:
    import sympy

    if all(isinstance(value, sympy.Tuple | sympy.Interval) for value in (right, given)):
        return all(map(_are_in_ratio, right.args, given.args))
    if not all(isinstance(value, sympy.Expr) and value.is_number and value.is_finite for value in (right, given)):
        return True
    tolerance = 1e-4 if right.has(sympy.Float) or given.has(sympy.Float) else 1e-40
    right, given = right.doit().evalf(50), given.doit().evalf(50)
    return bool(abs(right - given).evalf() <= tolerance * abs(right).evalf())
