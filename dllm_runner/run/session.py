"""Running prepared tasks: decode on one thread, and score and report on the caller's.

Scoring keeps the caller's thread because some metrics time themselves out with signals, which need the main thread.
"""

import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from dllm_runner import events
from dllm_runner.answers import Answer
from dllm_runner.engine.engine import Runner
from dllm_runner.journal import Journal
from dllm_runner.run.decoding import Decoder
from dllm_runner.scoring.documents import Document, PreparedTask
from dllm_runner.scoring.scorer import ScoredDocument, score_document
from dllm_runner.scoring.tally import Tally

_POLL_SECONDS = 0.05
_PROGRESS_SECONDS = 1.0
_GRACE_SECONDS = 1.5  # After a stop, for scoring what is already answered. The rest is safe in the journal.


class Session:
    def __init__(
        self,
        tasks: Sequence[PreparedTask],
        answers: dict[str, Answer],
        journal: Journal | None,
        emit: events.Listener,
        on_failure: Callable[[str, Exception], None],
    ) -> None:
        """`answers` holds those that are known already, by key. `on_failure` may raise, which ends the run."""
        self.tallies = {task.name: Tally(task) for task in tasks}
        self._answers, self._emit, self._on_failure = answers, emit, on_failure
        self._documents = [document for task in tasks for document in task.documents]
        self._chores: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._pools: dict[int, ThreadPoolExecutor] = {}
        self._scorers = [task.scorer for task in tasks]
        self._in_pools = self._done = 0
        self._decoder = Decoder(self._documents, answers, journal, self._queue)
        self._resumed = {doc for doc in self._documents if all(label.key in answers for label in doc.requests)}

    def run(self, open_runner: Callable[[], Runner], cancel: threading.Event) -> None:
        """The runner is opened only if some answer is missing."""
        with ExitStack() as stack:
            stack.callback(self._close_pools)
            for document in filter(self._resumed.__contains__, self._documents):
                self._queue(document)
            if self._decoder.has_work and not cancel.is_set():
                self._decoder.start_with(open_runner())
                stack.callback(self._decoder.join)
                stack.callback(self._decoder.halt.set)
            self._do_chores(cancel)
        if self._decoder.error:
            raise self._decoder.error

    def _drop(self, task_name: str, error: Exception) -> None:
        """A task whose scoring failed gets no score. It is still decoded, so that a mended metric finds its replies."""
        del self.tallies[task_name]
        self._on_failure(task_name, error)

    def _do_chores(self, cancel: threading.Event) -> None:
        next_report, deadline = time.monotonic() + _PROGRESS_SECONDS, math.inf
        while (self._decoder.is_alive() or self._in_pools or not self._chores.empty()) and time.monotonic() < deadline:
            try:
                chore = self._chores.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                pass
            else:
                chore()
            if cancel.is_set():
                self._decoder.halt.set()
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if time.monotonic() >= next_report:
                self._emit(self._progress())
                next_report = time.monotonic() + _PROGRESS_SECONDS

    def _queue(self, document: Document) -> None:
        self._chores.put(partial(self._score, document))

    def _score(self, document: Document) -> None:
        if not (tally := self.tallies.get(document.task)):
            return
        task = tally.prepared
        score = partial(score_document, task, document, [self._answers[label.key] for label in document.requests])
        if not (threads := task.scorer.scoring_threads):
            self._record(document, score)
            return

        def collect(future: Future[ScoredDocument]) -> None:
            self._in_pools -= 1
            self._record(document, future.result)

        if threads not in self._pools:
            self._pools[threads] = ThreadPoolExecutor(threads, "dllm-scorer")
        self._in_pools += 1
        self._pools[threads].submit(score).add_done_callback(lambda future: self._chores.put(partial(collect, future)))

    def _record(self, document: Document, get_scored: Callable[[], ScoredDocument]) -> None:
        if not (tally := self.tallies.get(document.task)):
            return
        try:
            scored = get_scored()
            tally.add(scored)
        except Exception as error:
            self._drop(document.task, error)
            return
        self._done += 1
        if document not in self._resumed:
            self._emit(events.Scored(scored.sample, tally.primary, tally.running_score, self._progress()))
        for warning in tally.diagnosis.new_warnings(finished=tally.complete):
            self._emit(events.Warned(warning))

    def _progress(self) -> events.Progress:
        return events.Progress(self._done, len(self._documents), *self._decoder.estimate())

    def _close_pools(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
        for scorer in self._scorers:
            scorer.stop_scoring()
