"""Functions that are given as an option's value. Each gets a name, so that options stay plain text."""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

PREFIX = "python:"
UNTRUSTED = "from a recipe: "  # Leads a FILE.py:NAME that the user did not name, which is never run.
FUNCTIONS: dict[str, Callable[..., Any]] = {}  # By that name.


def unwrapped(function: Callable[..., Any]) -> Any:
    """The function or the class that holds a callable's code."""
    while isinstance(function, partial):
        function = function.func
    return inspect.unwrap(function) if inspect.isroutine(function) else type(function)


def name_function(function: Callable[..., Any]) -> str:
    """Every rank of a launcher makes the same calls, and so arrives at the same names."""
    plain = PREFIX + unwrapped(function).__name__
    names = (plain if number == 1 else f"{plain}#{number}" for number in count(1))
    return next(name for name in names if FUNCTIONS.setdefault(name, function) is function)
