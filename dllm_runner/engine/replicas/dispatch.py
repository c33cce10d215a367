"""Sharing a run's requests among replicas, however they were started.

Each replica is sent groups of requests at the pace at which it takes them. If it dies, its unanswered requests go to
the others. Every request has its own seed, so they come to the same answers.
"""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any

from dllm_runner.engine.replicas.replica import ModelToLoad, Replica, Report, pack_samplers
from dllm_runner.engine.runner import Group, Runner, Update
from dllm_runner.errors import ReplicaError, Stopped, UserError, redact
from dllm_runner.results.answers import Answer

logger = logging.getLogger(__name__)

_CALLS_AHEAD = 2  # So that a replica goes from one call to the next without waiting for this process.
_WAKE_SECONDS = 0.1
_GROWTH_SECONDS = 2  # Between two looks for new replicas.
_PATIENCE_SECONDS = 60  # A longer wait for the first replica gets a message.


@dataclass(frozen=True, eq=False)
class Handle:
    """The coordinator's end of one replica."""

    name: str
    submit: Callable[..., Future[Report]]  # Takes the name of a `Replica` method, and then its arguments.
    kill: Callable[[], object] = lambda: None
    takes_samplers: bool = True  # If not, the replica has the user's samplers already, or loads them from its own disk.

    def call(self, method: str, *arguments: Any) -> Future[Report]:
        """Calls run in order. The future holds an exception only if the replica is dead or out of reach."""
        try:
            return self.submit(method, *arguments)
        except RuntimeError as error:  # An executor's, once its process has died.
            failed: Future[Report] = Future()
            failed.set_exception(error)
            return failed


class Pool:
    """The replicas in other processes. A dead one is not restarted, since what killed it may do so every time."""

    def __init__(self, handles: Iterable[Handle] = ()) -> None:
        self.alive = list(handles)

    def grow(self) -> list[Handle]:
        """Starts a replica on any device that has joined since the last call, and returns the new ones."""
        return []

    def drop(self, handle: Handle) -> None:
        self.alive.remove(handle)
        handle.kill()  # A replica that was only out of reach would keep its GPU.

    def close(self) -> None:
        for handle in list(self.alive):
            self.drop(handle)


class Dispatcher:
    """A `Runner` over a pool's replicas, and over an engine in this process if `load_own` gives one."""

    def __init__(self, pool: Pool, model: ModelToLoad, load_own: Callable[[], Runner] | None = None) -> None:
        self._pool, self._model = pool, model
        pool.grow()
        for handle in pool.alive:  # They load while this process does. A failure is reported again when the run begins.
            handle.call("begin", model, [])
        self._own = load_own() if load_own else None

    def run(self, groups: Iterable[Group], cancel: threading.Event | None = None) -> Generator[Update, None, None]:
        with ExitStack() as stack:
            own = [stack.enter_context(_on_a_thread(self._model, self._own))] if self._own else []
            run = _Run(self._pool, own, self._model, [group for group in groups if group])
            while run.missing:
                if cancel and cancel.is_set():
                    raise Stopped
                run.watch_pool()
                run.hand_out()
                yield run.collect()
                if run.error:
                    raise run.error


@contextmanager
def _on_a_thread(model: ModelToLoad, engine: Runner) -> Iterator[Handle]:
    """Makes this process's engine a replica like the others."""
    replica, context = Replica(), copy_context()  # The context has the turns that the engine takes with the scorers.
    replica.adopt(model, engine)
    with ThreadPoolExecutor(1, "dllm-replica") as thread:

        def submit(method: str, *arguments: Any) -> Future[Report]:
            return thread.submit(context.run, getattr(replica, method), *arguments)

        try:
            yield Handle("Rank 0", submit, takes_samplers=False)
        finally:
            replica.halt.set()
            submit("close")


@dataclass
class _Share:
    """One replica's part of a run."""

    held: dict[str, Group] = field(default_factory=dict)  # The group of each unanswered request, by the request's key.
    in_flight: dict[str, float] = field(default_factory=dict)
    is_loaded: bool = False
    calls: int = 0  # Calls that have not been reported on yet.
    backlog: int = 0  # Groups that its engine has yet to take.
    pace: int = 0  # Groups that its engine took in the last call.


class _Run:
    """The state of one call to `Dispatcher.run`."""

    def __init__(self, pool: Pool, own: list[Handle], model: ModelToLoad, groups: list[Group]) -> None:
        self.missing = self._total = sum(map(len, groups))
        self.error: Exception | None = None
        self._pool, self._model, self._samplers, self._waiting = pool, model, pack_samplers(groups), deque(groups)
        self._shares: dict[Handle, _Share] = {}
        self._reports: queue.SimpleQueue[tuple[Handle, Future[Report]]] = queue.SimpleQueue()
        self._looked, self._explain_at = time.monotonic(), time.monotonic() + _PATIENCE_SECONDS
        self._last_death = ""
        self._begin([*own, *pool.alive])

    def watch_pool(self) -> None:
        if not self._shares or time.monotonic() - self._looked > _GROWTH_SECONDS:
            self._looked = time.monotonic()
            self._begin(self._pool.grow())
        if not self._shares:
            raise ReplicaError(f"No replica is left. {self._last_death} The run can be resumed.")
        if self._looked > self._explain_at:
            self._explain_at = float("inf")
            if not any(share.is_loaded for share in self._shares.values()):
                logger.warning("The replicas are still loading, or waiting for Ray to free a device. See `ray status`.")

    def hand_out(self) -> None:
        most = self._total / len(self._shares)  # However much fits in one replica, it leaves the others their part.
        for handle, share in self._shares.items():
            while share.is_loaded and share.calls < _CALLS_AHEAD:
                groups = []
                while self._waiting and len(share.held) < most and share.backlog <= _CALLS_AHEAD * share.pace:
                    groups.append(group := self._waiting.popleft())
                    share.held |= dict.fromkeys(group, group)
                    share.backlog += 1
                if not share.held:
                    break
                self._call(handle, "work", groups)

    def collect(self) -> Update:
        finished: dict[str, Answer] = {}
        with suppress(queue.Empty):
            finished |= self._accept(*self._reports.get(timeout=_WAKE_SECONDS))
        while not self._reports.empty():
            finished |= self._accept(*self._reports.get())
        self.missing -= len(finished)
        return Update(finished, {key: part for share in self._shares.values() for key, part in share.in_flight.items()})

    def _begin(self, handles: list[Handle]) -> None:
        for handle in handles:
            self._shares[handle] = _Share()
            self._call(handle, "begin", self._model, self._samplers if handle.takes_samplers else [])

    def _call(self, handle: Handle, method: str, *arguments: Any) -> None:
        self._shares[handle].calls += 1
        handle.call(method, *arguments).add_done_callback(lambda future: self._reports.put((handle, future)))

    def _accept(self, handle: Handle, future: Future[Report]) -> dict[str, Answer]:
        if not (share := self._shares.get(handle)):
            return {}  # It has died, and its requests have gone to the others.
        if death := future.exception():
            if handle not in self._pool.alive:  # This process's own, whose sampler may have called sys.exit.
                raise death
            self._reassign(handle, death)
            return {}
        report = future.result()
        if report.error and not self.error:
            self.error = (UserError if report.is_user_error else ReplicaError)(f"{handle.name}: {report.error}")
        for key in report.finished:
            del share.held[key]
        share.calls -= 1
        share.backlog -= report.taken
        share.is_loaded, share.pace, share.in_flight = True, report.taken, report.in_flight
        return report.finished

    def _reassign(self, handle: Handle, death: BaseException) -> None:
        held = self._shares.pop(handle).held
        self._pool.drop(handle)
        for group in reversed({id(group): group for group in held.values()}.values()):
            self._waiting.appendleft({key: request for key, request in group.items() if key in held})
        self._last_death = f"{handle.name} has died ({redact(' '.join(str(death).split()))})."
        if self._shares:
            logger.warning("%s Its %d unanswered requests go to the others.", self._last_death, len(held))
