"""Lets the model and the scorers take turns with the Python interpreter. The model has priority.

torch releases the interpreter's lock in every operation, and a busy thread then keeps the lock for 5 ms. So a scorer
that ran beside the model would make the model several times slower. Instead, a scorer runs while the model waits for
its device, which costs nothing. It may also delay the model between passes, within a budget of a small share of the
time. The remaining documents are scored when the model is done.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Literal

_SHARE = 0.02  # The share of the time that the model may spend waiting for a scorer.
_ALLOWANCE_SECONDS = 0.05  # Added to that share, so that the first scores appear at once.


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder: Literal["model", "scorer"] | None = None
        self._is_wanted = self._is_over = False
        self._waiting_since: float | None = None
        self.waited = 0.0  # All the seconds that the model has waited for the scorer.
        self.reset_budget()

    def reset_budget(self) -> None:
        """Restarts the count of time that the model waited for the scorer."""
        with self._changed:
            self._began, self._lost = time.monotonic(), 0.0
            self._waiting_since = self._waiting_since and self._began

    def end(self) -> None:
        """Notes that the model is done, so that the scorer may run without limit."""
        with self._changed:
            self._is_over = True
            self._changed.notify_all()

    def can_spare(self) -> bool:
        """Whether the budget allows the scorer to delay the model any further."""
        now = time.monotonic()
        lost = self._lost + now - (self._waiting_since or now)
        return self._is_over or lost < _ALLOWANCE_SECONDS + _SHARE * (now - self._began)

    @contextmanager
    def of_model(self) -> Iterator[None]:
        with self._changed:
            self._waiting_since = asked = time.monotonic()
            self._changed.wait_for(lambda: self._holder is None)
            self._lost += time.monotonic() - self._waiting_since
            self.waited += time.monotonic() - asked
            self._holder, self._waiting_since = "model", None
        try:
            yield
        finally:
            with self._changed:  # Hand the turn over directly, or the model would take it again before the scorer woke.
                self._holder = "scorer" if self._is_wanted and self.can_spare() else None
                if self._holder:
                    self._changed.notify_all()

    @contextmanager
    def of_scorer(self, timeout: float) -> Iterator[bool]:
        """Waits for the scorer's turn. Yields False if the turn has not come within `timeout` seconds."""
        try:
            with self._changed:
                self._is_wanted = True
                is_granted = self._changed.wait_for(
                    lambda: self._holder == "scorer" or (self._holder is None and self.can_spare()), timeout
                )
                self._is_wanted, self._holder = False, "scorer" if is_granted else self._holder
            yield is_granted
        finally:
            with self._changed:
                self._is_wanted, self._holder = False, None if self._holder == "scorer" else self._holder
                self._changed.notify_all()


current_turns: ContextVar[Turns | None] = ContextVar("turns", default=None)


def model_clock() -> float:
    """A clock in seconds, which stands still while the model waits for the scorer."""
    return time.perf_counter() - (turns.waited if (turns := current_turns.get()) else 0)


def model_turn() -> AbstractContextManager[None]:
    """Use this around the part of a pass that runs on the host."""
    return turns.of_model() if (turns := current_turns.get()) else nullcontext()
