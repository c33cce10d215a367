"""One form for all the ways to write a number or a formula, so that a vote counts answers and compares no pairs."""

import re
import zlib
from collections.abc import Hashable
from decimal import Context, Decimal
from typing import Any

from dllm_runner.scoring.maths import is_maths, parsed, plain_value, time_limit

_PLACES = 6  # As math-verify rounds, so that 0.333333 is a third.
_DIGITS = 50
# Symbols, digits and single letters, with a digit or an operation among them: x+1, (1, 2) or 3, 11.
_FORMULA = re.compile(r"(?=.*[\d+])(?=.*[a-z,])(?:\\[a-zA-Z]++|[a-zA-Z](?![a-zA-Z])|[-+*/^_=<>{}()\[\],.\\\d ])+")


def normal_value(answer: str) -> Hashable | None:
    """Equal for answers of equal value. None where the answer is no number or formula."""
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
    """An expression is known by its value at one point, where each symbol has a fixed value that its name gives."""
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
    """To some decimal places, or to as many significant digits where the number is small."""
    return Context(prec=min(max(number.adjusted() + 1, 0) + _PLACES, _DIGITS - 5)).plus(number)
