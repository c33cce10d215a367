"""Printing to a terminal or a pipe. Whatever a name or a reply holds, it stays text, and a closed pipe ends no work."""

import os
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO


def printable(text: str) -> str:
    """Spells out control characters, so that the text cannot move the cursor or start a new line."""
    if text.isprintable():
        return text
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in hidden else char for char in text)


def show(text: object = "", *, to_stderr: bool = False) -> None:
    """Prints lines, with every control character but the line break spelled out. Use this instead of `print`."""
    stream = sys.stderr if to_stderr else sys.stdout
    with ignoring_closed_pipe(stream):
        print(*map(printable, str(text).split("\n")), sep="\n", file=stream, flush=True)


@contextmanager
def ignoring_closed_pipe(stream: TextIO) -> Iterator[None]:
    """If the stream's reader has gone, as `head` does, all later output to that pipe goes to the null device.

    That includes stderr after `2>&1`, where libraries draw their progress bars.
    """
    try:
        yield
    except BrokenPipeError:
        pipe = os.fstat(stream.fileno())
        with open(os.devnull, "wb") as null:  # noqa: PTH123
            for each in (sys.stdout, sys.stderr):
                with suppress(OSError):  # A notebook's or a test's stream has no file descriptor.
                    if os.path.samestat(pipe, os.fstat(each.fileno())):
                        os.dup2(null.fileno(), each.fileno())


def open_missing_streams() -> None:
    """A process that was started with stdout or stderr closed has None in its place, which libraries do not expect."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: PTH123, SIM115
