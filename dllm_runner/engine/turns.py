"""The model and the scorers take turns with the interpreter, and the model has the right of way.

torch lets go of the interpreter's lock in every operation, and a busy thread then keeps it for 5 ms. So a scorer that
ran beside the model would make it several times slower. It runs while the model waits for its device, which costs
nothing, and between passes for a small share of the time. What is left is scored when the model is done.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Literal

_SHARE = 0.02
_ALLOWANCE_SECONDS = 0.05  # Besides that share, so that the first scores come at once.


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder: Literal["model", "scorer"] | None = None
        self._is_wanted = self._is_over = False
        self._waiting_since: float | None = None
        self.forgive()

    def forgive(self) -> None:
        """Count the model's lost time from now."""
        with self._changed:
            self._began, self._lost = time.monotonic(), 0.0
            self._waiting_since = self._waiting_since and self._began

    def end(self) -> None:
        """The model is done."""
        with self._changed:
            self._is_over = True
            self._changed.notify_all()

    def can_spare(self) -> bool:
        now = time.monotonic()
        lost = self._lost + now - (self._waiting_since or now)
        return self._is_over or lost < _ALLOWANCE_SECONDS + _SHARE * (now - self._began)

    @contextmanager
    def of_model(self) -> Iterator[None]:
        with self._changed:
            self._waiting_since = time.monotonic()
            self._changed.wait_for(lambda: self._holder is None)
            self._lost += time.monotonic() - self._waiting_since
            self._holder, self._waiting_since = "model", None
        try:
            yield
        finally:
            with self._changed:  # Handed over, or the model would have it again before the scorer woke.
                self._holder = "scorer" if self._is_wanted and self.can_spare() else None
                if self._holder:
                    self._changed.notify_all()

    @contextmanager
    def of_scorer(self, timeout: float) -> Iterator[bool]:
        """Gives False if its turn has not come within the time."""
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


def model_turn() -> AbstractContextManager[None]:
    """Around the host's part of a pass."""
    return turns.of_model() if (turns := current_turns.get()) else nullcontext()
