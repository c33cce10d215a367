"""The ways a run ends early on purpose, and the wording of their messages."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator

_SECRET_NAME = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD)$", re.IGNORECASE)
# A Hub token, a URL's user and password, and a key or signature in its query.
_SECRET_TEXT = re.compile(
    r"\bhf_[A-Za-z\d]{30,}|(?<=://)[^/\s]+(?=@)|(?i:(?<=token=)|(?<=key=)|(?<=signature=))[\w%.-]{8,}"
)
# By name, since the Hub's client uses httpx or requests by its version, and datasets keeps only the name of some.
_OFFLINE = re.compile(r"OfflineModeIsEnabled|Offline mode is enabled")
_DROPPED = re.compile(
    r"RemoteProtocolError|ChunkedEncodingError|IncompleteRead|RemoteDisconnected|ConnectionResetError|ReadError"
    r"|ReadTimeout|Consistency check failed"
)
_hidden: set[str] = set()


class UserError(ValueError):
    """Something the user can fix. The message says what happened, then what to do."""


class OtherRunError(UserError):
    """The run folder holds answers from another model, or from other settings."""


class AutoregressiveError(UserError):
    """The checkpoint is not a diffusion model, as far as anything says."""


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


def hub_trouble(error: BaseException) -> str | None:
    """Why a download failed and what to do, where the cause is not the name that was asked for."""
    causes = list(_causes(error))
    text = " ".join(f"{type(cause).__name__}: {cause}" for cause in causes)
    of_the_hub = (cause for cause in causes if type(cause).__name__ == "HfHubHTTPError" or "/resolve/" in str(cause))
    responses = (getattr(cause, "response", None) for cause in of_the_hub)
    status = max((getattr(response, "status_code", 0) for response in responses), default=0)
    if _OFFLINE.search(text):
        return (
            "Offline mode is on, and the files are not all in the cache. "
            "Unset HF_HUB_OFFLINE, HF_DATASETS_OFFLINE and TRANSFORMERS_OFFLINE, or use a local copy."
        )
    if status == 429:
        return (
            "The Hub is limiting your requests (HTTP 429). Wait a few minutes, and run the same command. "
            "The limit is higher with HF_TOKEN set."
        )
    if status >= 500:
        return f"The Hub is failing (HTTP {status}). Run the same command later."
    if _DROPPED.search(text):
        return "The connection dropped during the download. Run the same command again; finished files are kept."
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those behind it, also where `from None` hides them."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def hide(secret: str) -> None:
    """From now on, `redact` hides this text too."""
    _hidden.add(secret)


def redact(text: str, *, hidden: bool = True) -> str:
    """Libraries quote the request that failed, credentials included. `hidden` includes what `hide` was given."""
    secrets = {value for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    for secret in sorted(secrets | _hidden if hidden else secrets, key=len, reverse=True):
        if len(secret) >= 8:
            text = text.replace(secret, "***")
    return _SECRET_TEXT.sub("***", text)
