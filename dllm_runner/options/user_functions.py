"""Registers each function that is given as an option's value under a name, so that options stay plain text."""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

PREFIX = "python:"
UNTRUSTED = "from a recipe: "  # The prefix of a FILE.py:NAME that the user did not name. Such a file is never run.
FUNCTIONS: dict[str, Callable[..., Any]] = {}  # Keyed by the result of `name_function`.


def unwrapped(function: Callable[..., Any]) -> Any:
    """The function or the class that holds a callable's code."""
    while isinstance(function, partial):
        function = function.func
    return inspect.unwrap(function) if inspect.isroutine(function) else type(function)


def name_function(function: Callable[..., Any]) -> str:
    """Registers the function and returns its name.

    Every rank of a launcher makes the same calls and gets the same names.
    """
    plain = PREFIX + unwrapped(function).__name__
    names = (plain if number == 1 else f"{plain}#{number}" for number in count(1))
    return next(name for name in names if FUNCTIONS.setdefault(name, function) is function)
