"""How a command is told to stop, and how it says that it ended."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

EXIT_STATUS = {"complete": 0, "failed": 1, "refused": 2, "stopped": 130}


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """A scheduler's SIGTERM acts as Ctrl-C does: what was finished is written, whatever the run is busy with."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
