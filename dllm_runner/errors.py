"""The ways a run ends early on purpose, and the wording of their messages."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Something the user can fix. The message says what happened, then what to do."""


class OtherRunError(UserError):
    """The run folder holds answers from another model, or from other settings."""


class TaskError(RuntimeError):
    """A task failed. It ends the run only under `fail_on_error`."""


class Stopped(Exception):
    """The cancel flag was set."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known names, led by a space; empty when none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def explain(error: BaseException) -> str:
    """An error as a message. One that we did not word needs its type to make sense."""
    return str(error) if isinstance(error, UserError | TaskError) else f"{type(error).__name__}: {error}"
