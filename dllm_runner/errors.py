"""The ways a run ends early on purpose, and the wording of their messages."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator

from dllm_runner.wording import run_again

_SECRET_NAME = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD)$", re.IGNORECASE)
# A Hub token, a URL's user and password, and a key or signature in its query.
_SECRET_TEXT = re.compile(
    r"\bhf_[A-Za-z\d]{30,}|(?<=://)[^/\s]+(?=@)|(?i:(?<=token=)|(?<=key=)|(?<=signature=))[\w%.-]{8,}"
)
# The Hub's client runs on requests, httpx or httpx2, depending on its version. Their errors for a cut-off body:
_DROPPED_BY_CLIENT = {"ChunkedEncodingError", "RemoteProtocolError", "ReadError", "ReadTimeout"}
_hidden: set[str] = set()


class UserError(ValueError):
    """Something the user can fix. The message says what happened, then what to do."""


class OtherRunError(UserError):
    """The run folder holds answers from another model, or from other settings."""


class AutoregressiveError(UserError):
    """The checkpoint is not a diffusion model, as far as anything says."""


class UndecidedFamilyError(UserError):
    """The checkpoint fits several families, and nothing in its files says which one it was trained as."""


class TaskError(RuntimeError):
    """A task failed. It ends the run only under `fail_on_error`."""


class ReplicaError(RuntimeError):
    """Another process of the run failed, died or is out of reach."""


class Stopped(Exception):
    """The cancel flag was set."""


WORDED = (UserError, TaskError, ReplicaError)  # These are shown as their message alone, without a traceback.


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Suggests the nearest known names, in a sentence that starts with a space. It is empty when no name is near."""
    nearest = difflib.get_close_matches(name, list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def explain(error: BaseException) -> str:
    """An error's message, without secrets. An error that is not one of ours is given with its type."""
    return redact(str(error) if isinstance(error, WORDED) else f"{type(error).__name__}: {error}")


def hub_trouble(error: BaseException) -> str | None:
    """Why a download failed and what to do, or None if the cause may be the name that was asked for."""
    from datasets.config import HF_HUB_OFFLINE  # These are too slow to import for `--help`.
    from huggingface_hub.constants import ENDPOINT
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

    causes = list(_causes(error))
    status = 0
    for cause in causes:
        response = getattr(cause, "response", None)
        # After its retries, a client older than 1.0 raises the plain error of requests.
        if isinstance(cause, HfHubHTTPError) or str(getattr(response, "url", "")).startswith(ENDPOINT):
            status = max(status, getattr(response, "status_code", 0))
    # datasets replaces OfflineModeIsEnabled with a plain ConnectionError, and drops its cause.
    if any(isinstance(cause, ConnectionError if HF_HUB_OFFLINE else OfflineModeIsEnabled) for cause in causes):
        return (
            "Offline mode is on, and the files are not all in the cache. "
            "Unset HF_HUB_OFFLINE, HF_DATASETS_OFFLINE and TRANSFORMERS_OFFLINE, or use a local copy."
        )
    if status == 429:
        return (
            f"The Hub is limiting your requests (HTTP 429). Wait a few minutes, and {run_again()}. "
            "The limit is higher with HF_TOKEN set."
        )
    if status >= 500:
        return f"The Hub is failing (HTTP {status}). Wait a while, and {run_again()}."
    if any(isinstance(cause, ConnectionResetError) or type(cause).__name__ in _DROPPED_BY_CLIENT for cause in causes):
        return f"The connection dropped during the download. Finished files are kept, so {run_again()}."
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
    """Replaces credentials with ***, since libraries quote them with the request that failed.

    With `hidden`, that includes the texts that were passed to `hide`.
    """
    secrets = {value for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    for secret in sorted(secrets | _hidden if hidden else secrets, key=len, reverse=True):
        if len(secret) >= 8:
            text = text.replace(secret, "***")
    return _SECRET_TEXT.sub("***", text)
