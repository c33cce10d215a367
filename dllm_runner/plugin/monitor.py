"""Sends a run's log lines and progress to the app, from a thread of its own so that the run never waits."""

import signal
import threading
from collections.abc import Callable
from queue import SimpleQueue

from dllm_runner.errors import explain
from dllm_runner.events import Event, Finished, Progress, Scored
from dllm_runner.plugin.jobs import LabJob
from dllm_runner.report.console import PlainLog
from dllm_runner.report.plain_text import show

SEND_SECONDS = 0.2


class Monitor:
    def __init__(self, job: LabJob, while_stopping: Callable[[], None]) -> None:
        """After Stop, the thread calls `while_stopping` again and again, since the run may be killed before it ends."""
        self.cancel = threading.Event()
        self._job, self._while_stopping = job, while_stopping
        self._finished_runs = 0
        self.runs = 1  # How many runs the job has, for its progress.
        self._lines: SimpleQueue[str] = SimpleQueue()
        self._log = PlainLog(self._lines.put)
        self._percent = self._percent_sent = 0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, daemon=True)

    def __enter__(self) -> "Monitor":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self._send_log()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Progress | Finished | Scored):
            # From here on, Stop lets the run save its work. Until now it killed, as nothing else ends a download.
            signal.signal(signal.SIGTERM, lambda *_: self.cancel.set())
        if isinstance(event, Finished) and event.output:
            self._finished_runs += 1
            event = Finished(event.results, None)  # The log must not name this folder, which is temporary.
        self._log(event)
        progress = event.progress if isinstance(event, Scored) else event
        if isinstance(progress, Progress):
            percent = int(100 * (self._finished_runs + progress.fraction) / self.runs)
            self._percent = max(self._percent, min(percent, 99))

    def _keep_sending(self) -> None:
        while not self._done.wait(SEND_SECONDS):
            try:
                if self.cancel.is_set():
                    self._while_stopping()
                self._send_log()
                self._send_progress()
            except Exception as error:  # A brief fault of the app's storage must not end a run of hours.
                show(f"Warning: Cannot reach the job's record ({explain(error)}). Trying again.")

    def _send_log(self) -> None:
        if lines := [self._lines.get() for _ in range(self._lines.qsize())]:
            self._job.log("\n".join(lines))

    def _send_progress(self) -> None:
        # A write can undo a Stop that the app saves at the same moment, so only a changed percentage is sent.
        if (percent := self._percent) != self._percent_sent and not self.cancel.is_set():
            self._job.set_progress(percent)
            self._percent_sent = percent
