"""The ways a run ends early on purpose, and the wording of their messages."""

import difflib
import os
import re
from collections.abc import Iterable

_SECRET_NAME = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD)$", re.IGNORECASE)
# A Hub token, a URL's user and password, and a key or signature in its query.
_SECRET_TEXT = re.compile(
    r"\bhf_[A-Za-z\d]{30,}|(?<=://)[^/\s]+(?=@)|(?i:(?<=token=)|(?<=key=)|(?<=signature=))[\w%.-]{8,}"
)


class UserError(ValueError):
    """Something the user can fix. The message says what happened, then what to do."""


class OtherRunError(UserError):
    """The run folder holds answers from another model, or from other settings."""


class TaskError(RuntimeError):
    """A task failed. It ends the run only under `fail_on_error`."""


class ReplicaError(RuntimeError):
    """Another process of the run failed, died or is out of reach."""


class Stopped(Exception):
    """The cancel flag was set."""


WORDED = (UserError, TaskError, ReplicaError)  # Their messages stand alone, with no type and no traceback.


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known names, led by a space; empty when none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def explain(error: BaseException) -> str:
    """An error as a message. One that we did not word needs its type to make sense."""
    return redact(str(error) if isinstance(error, WORDED) else f"{type(error).__name__}: {error}")


def redact(text: str) -> str:
    """Libraries quote the request that failed, credentials included."""
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_NAME.search(name):
            text = text.replace(value, "***")
    return _SECRET_TEXT.sub("***", text)
