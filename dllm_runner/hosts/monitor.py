"""While a run lasts, one thread talks to the app: log lines and progress go out, and Stop comes in."""

import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import psutil

from dllm_runner.errors import explain
from dllm_runner.events import Event, Finished, Progress, Scored, Warned
from dllm_runner.hosts.fields import name_fields
from dllm_runner.hosts.jobs import Job
from dllm_runner.report.console import PlainLog

POLL_SECONDS = 0.5
# Imports, downloads and loading do not watch the cancel flag. The current app kills a job 3 s after SIGTERM.
LOADING_GRACE_SECONDS = 1.5


class Monitor:
    """A run's listener and its cancel flag. The run never waits for the app."""

    def __init__(self, job: Job) -> None:
        self.cancel = threading.Event()
        self.written: list[Path] = []  # The run folders that are written so far.
        self._runs = 1
        self._job = job
        self._lines: SimpleQueue[str] = SimpleQueue()
        self._log = PlainLog(self._lines.put)
        self._percent = self._percent_sent = 0
        self._loading = True
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> "Monitor":
        signal.signal(signal.SIGTERM, lambda *_: self.cancel.set())
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self._send_log()

    def expect(self, runs: int) -> None:
        """Starts counting progress towards this many runs."""
        self._runs, self.written, self._percent = runs, [], 0

    def __call__(self, event: Event) -> None:
        if isinstance(event, Finished) and event.output:
            self.written.append(Path(event.output))
            event = Finished(event.results, None)  # The files are about to move to the job.
        self._log(Warned(name_fields(event.text)) if isinstance(event, Warned) else event)
        progress = event.progress if isinstance(event, Scored) else event
        if isinstance(progress, Progress):
            self._loading = False
            percent = int(100 * (len(self.written) + progress.fraction) / self._runs)
            self._percent = max(self._percent, min(percent, 99))

    def _watch(self) -> None:
        give_up_at = None
        while not self._done.wait(POLL_SECONDS):
            try:
                self._exchange()
            except Exception as error:  # A passing fault of the app's storage must not end a run of hours.
                print(f"Warning: Cannot reach the job's record ({explain(error)}). Trying again.", flush=True)
            if self.cancel.is_set() and self._loading:
                give_up_at = give_up_at or time.monotonic() + LOADING_GRACE_SECONDS
                if time.monotonic() >= give_up_at:
                    self._abandon_loading()

    def _exchange(self) -> None:
        self._send_log()
        if self._job.stop_requested():
            self.cancel.set()
        # Each write could undo a Stop that the app saves at the same moment, so there are at most a hundred.
        elif (percent := self._percent) != self._percent_sent:
            self._job.set_progress(percent)
            self._percent_sent = percent

    def _send_log(self) -> None:
        if lines := [self._lines.get() for _ in range(self._lines.qsize())]:
            self._job.log("\n".join(lines))

    def _abandon_loading(self) -> None:
        """No answer exists yet, so nothing is lost."""
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self._job.mark_stopped()
        os._exit(0)
