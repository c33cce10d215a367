"""Sends a run's events to its listeners, and keeps the warnings and failures for the results."""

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
        """From another thread, the event waits for the next one from the run's own."""
        if isinstance(event, events.Warned):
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
        self.emit(events.Warned(redact(text)))

    @contextmanager
    def taking_warnings_of(self, logger: logging.Logger) -> Iterator[None]:
        """For code that is too far down to be handed this log."""
        warn = self.warn

        class Forward(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                warn(record.getMessage())

        with patched(logger, handlers=[Forward(logging.WARNING)], propagate=False):
            yield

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
