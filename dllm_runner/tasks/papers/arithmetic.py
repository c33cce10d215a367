"""Evaluates an arithmetic expression from a reply. The expression is parsed, and never run as Python."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

Operators = Mapping[type[ast.AST], Callable[..., Any]]

_ARITHMETIC = re.compile(r"[-+*/().\d\s]{1,1000}")
_FOUR: Operators = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
# A power is taken in floats, so that 99**98**97 overflows at once.
_PYTHONS: Operators = {**_FOUR, ast.FloorDiv: operator.floordiv, ast.Pow: math.pow}


def exact_value(expression: str) -> Fraction | None:
    """The exact value, using only + - * and /. None for any other expression, and for a division by zero."""
    return _value(expression, _FOUR, lambda number: Fraction(str(number)))


def python_value(expression: str) -> float | None:
    """The value that the authors' `eval` would give, with floating-point rounding, `**` and `//`. None if invalid."""
    return _value(expression, _PYTHONS, lambda number: number)


def _value(expression: str, operators: Operators, as_number: Callable[[float], Any]) -> Any:
    def walk(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() as number):
                return as_number(number)
            case ast.UnaryOp(op, operand) if type(op) in operators:
                return operators[type(op)](walk(operand))
            case ast.BinOp(left, op, right) if type(op) in operators:
                return operators[type(op)](walk(left), walk(right))
        raise ValueError("not arithmetic")

    if not _ARITHMETIC.fullmatch(expression := expression.strip()):
        return None
    try:
        return walk(ast.parse(expression, mode="eval").body)
    except (SyntaxError, ValueError, ArithmeticError, RecursionError):
        return None
