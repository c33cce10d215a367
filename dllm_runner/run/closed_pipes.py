"""Output whose reader may go away, as `head` does. The work goes on, and its files are written."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO


class _Stream:
    """Passes everything on to a stream, and points it at the null device once its pipe has broken."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except BrokenPipeError:
            null = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null, self._stream.fileno())
            os.close(null)


@contextmanager
def ignoring_closed_pipes() -> Iterator[None]:
    """Covers stderr too, where libraries draw their progress bars. A stream that was closed from the start is None."""
    with open(os.devnull, "w", encoding="utf-8") as null:  # noqa: PTH123
        out: Any = _Stream(sys.stdout or null)
        err: Any = _Stream(sys.stderr or null)
        with redirect_stdout(out), redirect_stderr(err):
            try:
                yield
            finally:
                out.flush()
