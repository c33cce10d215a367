"""Sends a run's events to its listeners, and keeps its warnings and failures for the results.

Every warning ends in `RunLog.emit`. Code that has the log calls `warn`. Other code warns through
`logging.getLogger(__name__)`, which `capturing_warnings` leads here during a run.
"""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from threading import current_thread

from dllm_runner import events
from dllm_runner.errors import TaskError, explain, redact
from dllm_runner.patching import patched


class RunLog:
    def __init__(self, listeners: Iterable[events.Listener], *, fail_on_error: bool) -> None:
        self.began = datetime.now(UTC)
        self.warnings: list[str] = []
        self.failures: dict[str, str] = {}
        self._listeners, self._fail_on_error = list(listeners), fail_on_error
        self.first_error: Exception | None = None
        self._thread = current_thread()
        self._unsent: deque[events.Event] = deque()

    def emit(self, event: events.Event) -> None:
        """Listeners are called only on the run's thread. An event from another thread waits for the next one there."""
        if isinstance(event, events.Warned):
            event = events.Warned(redact(event.text))
            if event.text in self.warnings:
                return
            self.warnings.append(event.text)
        self._unsent.append(event)
        while self._unsent and current_thread() is self._thread:
            event = self._unsent.popleft()
            for listener in self._listeners:
                listener(event)

    def note(self, text: str) -> None:
        self.emit(events.Note(text))

    def warn(self, text: str) -> None:
        self.emit(events.Warned(text))

    @contextmanager
    def capturing_warnings(self) -> Iterator[None]:
        """Takes in whatever any module of this package logs as a warning, whichever level the program has set."""
        warn, logger = self.warn, logging.getLogger(__name__.partition(".")[0])

        class Forward(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                warn(record.getMessage())

        level = logger.level
        logger.setLevel(logging.WARNING)
        try:
            with patched(logger, handlers=[Forward(logging.WARNING)], propagate=False):
                yield
        finally:
            logger.setLevel(level)

    def fail(self, task_name: str, error: Exception) -> None:
        self.record_failure(task_name, error)
        self.raise_if_asked()

    def record_failure(self, task_name: str, error: Exception) -> None:
        self.first_error = self.first_error or error
        self.failures[task_name] = explain(error)
        self.emit(events.TaskFailed(task_name, self.failures[task_name]))

    def raise_if_asked(self) -> None:
        if self._fail_on_error and self.failures:
            task_name, message = next(iter(self.failures.items()))
            raise TaskError(f"{task_name} failed: {message}") from self.first_error
