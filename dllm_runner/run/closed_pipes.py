"""Output whose reader may go away, as `head` does. The work goes on, and its files are written.

`sys.stdout` and `sys.stderr` stay the same objects. Python's `print` does not own the stream that it writes to, so
replacing one while another thread prints can crash the interpreter.
"""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from dllm_runner.patching import patched


@contextmanager
def ignoring_closed_pipes() -> Iterator[None]:
    """Covers stderr too, where libraries draw their progress bars."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed when the process started, so nothing is printing to it.
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: PTH123, SIM115
    with ExitStack() as stack:
        for stream in {sys.stdout, sys.stderr}:
            if isinstance(stream, io.TextIOWrapper):
                methods = {name: partial(_attempt, stream, getattr(stream, name)) for name in ("write", "flush")}
                stack.enter_context(patched(stream, **methods))
                stack.callback(_flush, stream)
        yield


def _flush(stream: io.TextIOWrapper) -> None:
    with suppress(ValueError):  # The program has closed the stream itself.
        stream.flush()


def _attempt(stream: io.TextIOWrapper, method: Callable[..., int | None], *text: str) -> int | None:
    """Once the pipe has broken, the stream's file descriptor points to the null device."""
    try:
        return method(*text)
    except BrokenPipeError:
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, stream.fileno())
        os.close(null)
        return method(*text)
