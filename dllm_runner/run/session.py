"""Running prepared tasks: decode on one thread, and score and report on the caller's.

Scoring keeps the caller's thread because some metrics time themselves out with signals, which need the main thread.
"""

import math
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from dllm_runner import events
from dllm_runner.engine.runner import Runner
from dllm_runner.errors import TaskError
from dllm_runner.lm_eval_internals import compiling_templates_once
from dllm_runner.results.answers import Answer
from dllm_runner.results.journal import Journal
from dllm_runner.run.decoding import Decoder
from dllm_runner.run.log import RunLog
from dllm_runner.run.plan import Plan, Work
from dllm_runner.run.record import describe_timing
from dllm_runner.scoring.documents import Document
from dllm_runner.scoring.scorer import ScoredDocument, score_document
from dllm_runner.scoring.tally import Tally
from dllm_runner.tasks.catalog.tracing import locate_error

_POLL_SECONDS = 0.05
_TURN_SECONDS = 0.2  # The longest that scoring goes on before its results are reported.
_PROGRESS_SECONDS = 1.0
_GRACE_SECONDS = 1.5  # After a stop, for scoring what is already answered. The rest is safe in the journal.


@dataclass
class _Effort:
    """The time that one task's scoring has taken."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0

    @property
    def mostly_waits(self) -> bool:
        """Whether the scorer mostly waits, as for a server. It then leaves Python's lock free, and needs no turn."""
        return self.seconds > 4 * self.cpu_seconds + _POLL_SECONDS


class Session:
    def __init__(self, work: Work, log: RunLog, answers: dict[str, Answer], journal: Journal | None = None) -> None:
        """`answers` holds the answers that are known already, by key."""
        self.work, self.log, self._answers = work, log, answers
        self.tallies = {task.name: Tally(task) for task in work.tasks}
        self._documents = [document for task in work.tasks for document in task.documents]
        self._pending: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._awaiting_turn: deque[tuple[Document, Callable[[], ScoredDocument]]] = deque()
        self._efforts: dict[str, _Effort] = defaultdict(_Effort)
        self._pools: dict[int, ThreadPoolExecutor] = {}
        self._in_pools = self._done = 0
        self._decoder = Decoder(self._documents, answers, journal, self._queue)
        self._resumed = {doc for doc in self._documents if all(label.key in answers for label in doc.requests)}

    def run(self, open_runner: Callable[[], Runner] | None, cancel: threading.Event) -> None:
        """Decodes and scores until all is done or cancelled. `open_runner` is called only if an answer is missing."""
        with compiling_templates_once(), ExitStack() as stack:
            stack.callback(self._close_pools)
            for document in filter(self._resumed.__contains__, self._documents):
                self._queue(document)
            if self._decoder.has_work and not cancel.is_set():
                assert open_runner and isinstance(self.work, Plan)
                self._decoder.start_with(open_runner(), describe_timing(self.work.model, self.work.options))
                stack.callback(self._decoder.join)
                stack.callback(self._decoder.halt.set)
            self._score_until_done(cancel)
        if self._decoder.error:
            raise self._decoder.error

    def samples(self) -> list[dict[str, Any]]:
        """The lines of samples.jsonl so far, including those of resumed documents."""
        return [scored.sample for tally in self.tallies.values() for scored in tally.in_order()]

    def _score_until_done(self, cancel: threading.Event) -> None:
        next_report, deadline = time.monotonic() + _PROGRESS_SECONDS, math.inf
        while self._has_work() and time.monotonic() < deadline:
            try:
                step = self._pending.get(block=not self._awaiting_turn, timeout=_POLL_SECONDS)
            except queue.Empty:
                step = self._take_turn
            step()
            if cancel.is_set():
                self._decoder.halt.set()
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if time.monotonic() >= next_report:
                self.log.emit(self._progress())
                next_report = time.monotonic() + _PROGRESS_SECONDS

    def _has_work(self) -> bool:
        return bool(self._decoder.is_alive() or self._in_pools or not self._pending.empty() or self._awaiting_turn)

    def _take_turn(self) -> None:
        """Scores some documents. Listeners are told after the turn, so that a slow one never holds up the model."""
        waiting, turns, outcomes = self._awaiting_turn, self._decoder.turns, []
        if waiting and self._efforts[waiting[0][0].task].mostly_waits:
            outcomes.append(self._score_next())
        elif waiting:
            with turns.of_scorer(_POLL_SECONDS) as goes_on:
                end = time.monotonic() + _TURN_SECONDS
                while goes_on:
                    outcomes.append(self._score_next())
                    goes_on = bool(waiting) and turns.can_spare() and time.monotonic() < end
        for document, outcome in outcomes:
            self._record(document, outcome.result)

    def _score_next(self) -> tuple[Document, Future[ScoredDocument]]:
        document, score = self._awaiting_turn.popleft()
        effort, outcome = self._efforts[document.task], Future[ScoredDocument]()
        began, cpu_began = time.monotonic(), time.thread_time()
        try:
            if document.task in self.tallies:
                outcome.set_result(score())
        except Exception as error:  # `_record` reports it.
            outcome.set_exception(error)
        effort.seconds += time.monotonic() - began
        effort.cpu_seconds += time.thread_time() - cpu_began
        if document in self._resumed:  # Resumed documents must not use up the scoring time of the new ones.
            self._decoder.turns.reset_budget()
        return document, outcome

    def _queue(self, document: Document) -> None:
        self._pending.put(partial(self._score, document))

    def _score(self, document: Document) -> None:
        if not (tally := self.tallies.get(document.task)):
            return
        task, answers = tally.prepared, [self._answers[label.key] for label in document.requests]
        if rejection := next((answer.rejection for answer in answers if answer.rejection), None):
            self._leave_out(tally, document, rejection)
            return
        score = partial(score_document, task, document, answers)
        if not (threads := task.scorer.scoring_threads):
            self._awaiting_turn.append((document, score))
            return

        def collect(future: Future[ScoredDocument]) -> None:
            self._in_pools -= 1
            self._record(document, future.result)

        if threads not in self._pools:
            self._pools[threads] = ThreadPoolExecutor(threads, "dllm-scorer")
        self._in_pools += 1
        self._pools[threads].submit(score).add_done_callback(lambda future: self._pending.put(partial(collect, future)))

    def _record(self, document: Document, get_scored: Callable[[], ScoredDocument]) -> None:
        if not (tally := self.tallies.get(document.task)):
            return
        try:
            scored = get_scored()
            tally.add(scored)
        except Exception as error:
            # The task gets no score. It is still decoded, so that a mended metric finds its replies.
            del self.tallies[document.task]
            self.log.fail(document.task, locate_error(self.work.selection.tasks[document.task], error))
            return
        self._done += 1
        if document not in self._resumed:
            self.log.emit(events.Scored(scored.sample, tally.primary, tally.running_score, self._progress()))
        self._warn(tally)

    def _leave_out(self, tally: Tally, document: Document, rejection: str) -> None:
        self._done += 1
        self.log.note(f"{document.task}: the server refused document {document.doc_id} ({rejection})")
        try:
            tally.leave_out(document.doc_id, rejection)
        except TaskError as error:
            del self.tallies[document.task]
            self.log.fail(document.task, error)
        else:
            self._warn(tally)

    def _warn(self, tally: Tally) -> None:
        for warning in tally.diagnosis.new_warnings(finished=tally.complete):
            self.log.emit(events.Warned(warning))

    def _progress(self) -> events.Progress:
        return events.Progress(self._done, len(self._documents), *self._decoder.estimate())

    def _close_pools(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
        for task in self.work.tasks:
            task.scorer.stop_scoring()
