"""One run over the actors: keep each supplied with groups, and hand a dead one's to the others."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray

from dllm_runner.answers import Answer
from dllm_runner.distributed.cluster.actors import Actor, Actors
from dllm_runner.distributed.cluster.connection import PATIENCE_SECONDS
from dllm_runner.distributed.cluster.replica import Report, code_digest, pack_samplers
from dllm_runner.distributed.worker import failure_of
from dllm_runner.engine.runner import Group, Update
from dllm_runner.errors import ReplicaError, Stopped, redact
from dllm_runner.option_types import Trait
from dllm_runner.options import names_with

logger = logging.getLogger(__name__)

_CALLS_AHEAD = 2  # So an actor goes from one call to the next without waiting for this process.
_WAKE_SECONDS = 0.1
_NODES_SECONDS = 2


class ClusterRunner:
    def __init__(self, actors: Actors, job: dict[str, Any]) -> None:
        # An actor has another working directory.
        paths = {
            name: Path(value).expanduser() for name, value in job["options"].items() if name in names_with(Trait.PATH)
        }
        options = job["options"] | {name: str(path.absolute()) for name, path in paths.items() if path.exists()}
        self._actors, self._job = actors, job | {"options": options, "code": code_digest()}

    def run(self, groups: Iterable[Group], cancel: threading.Event | None = None) -> Generator[Update, None, None]:
        dispatch = _Dispatch(self._actors, self._job, [group for group in groups if group])
        while dispatch.missing:
            if cancel and cancel.is_set():
                raise Stopped
            dispatch.watch_cluster()
            dispatch.hand_out()
            yield dispatch.collect()
            if dispatch.failure:
                raise dispatch.failure


@dataclass
class _Account:
    """What one actor has of this run."""

    held: dict[str, Group] = field(default_factory=dict)  # The group of each unanswered request.
    in_flight: dict[str, float] = field(default_factory=dict)
    ready: bool = False
    calls: int = 0  # Under way.
    backlog: int = 0  # Groups that its engine has yet to take.
    pace: int = 0  # Groups that it took in its last call.


class _Dispatch:
    """The state of one call to `ClusterRunner.run`."""

    def __init__(self, actors: Actors, job: dict[str, Any], groups: list[Group]) -> None:
        self.missing = self._total = sum(map(len, groups))
        self.failure: Exception | None = None
        self._actors, self._job, self._samplers, self._waiting = actors, job, pack_samplers(groups), deque(groups)
        self._accounts: dict[Actor, _Account] = {}
        self._reports: queue.SimpleQueue[tuple[Actor, Future[Report]]] = queue.SimpleQueue()
        self._looked, self._explain_at = float("-inf"), time.monotonic() + PATIENCE_SECONDS
        self._last_death = ""
        self._begin(actors.alive)

    def watch_cluster(self) -> None:
        if not self._accounts or time.monotonic() - self._looked > _NODES_SECONDS:
            self._looked = time.monotonic()
            self._begin(self._actors.fill_new_nodes())
        if not self._accounts:
            raise ReplicaError(f"No replica is left. {self._last_death} The run can be resumed.")
        if self._looked > self._explain_at:
            self._explain_at = float("inf")
            if not any(account.ready for account in self._accounts.values()):
                logger.warning("The replicas are still loading, or waiting for Ray to free a device. See `ray status`.")

    def hand_out(self) -> None:
        share = self._total / len(self._accounts)  # However much fits in one replica, it leaves the others theirs.
        for actor, account in self._accounts.items():
            while account.ready and account.calls < _CALLS_AHEAD:
                groups = []
                while self._waiting and len(account.held) < share and account.backlog <= _CALLS_AHEAD * account.pace:
                    groups.append(group := self._waiting.popleft())
                    account.held |= dict.fromkeys(group, group)
                    account.backlog += 1
                if not account.held:
                    break
                self._expect(actor, actor.handle.work.remote(groups))

    def collect(self) -> Update:
        finished: dict[str, Answer] = {}
        with suppress(queue.Empty):
            finished |= self._accept(*self._reports.get(timeout=_WAKE_SECONDS))
        while not self._reports.empty():
            finished |= self._accept(*self._reports.get())
        self.missing -= len(finished)
        return Update(finished, {key: part for each in self._accounts.values() for key, part in each.in_flight.items()})

    def _begin(self, actors: list[Actor]) -> None:
        for actor in actors:
            self._accounts[actor] = _Account()
            options = self._job["options"] | {"device": actor.device}
            job = self._job | {"options": options, "threads": actor.threads}
            self._expect(actor, actor.handle.begin.remote(job, self._samplers))

    def _expect(self, actor: Actor, call: Any) -> None:
        self._accounts[actor].calls += 1
        call.future().add_done_callback(lambda future: self._reports.put((actor, future)))

    def _accept(self, actor: Actor, future: Future[Report]) -> dict[str, Answer]:
        if not (account := self._accounts.get(actor)):
            return {}  # Its requests have gone to others.
        try:
            report = future.result()
        except ray.exceptions.RayError as error:
            self._reassign(actor, error)
            return {}
        if report.failure:
            self.failure = self.failure or failure_of(actor.name, *report.failure)
        for key in report.finished:
            del account.held[key]
        account.calls -= 1
        account.backlog -= report.taken
        account.ready, account.pace, account.in_flight = True, report.taken, report.in_flight
        return report.finished

    def _reassign(self, actor: Actor, error: Exception) -> None:
        """Each request has its own seed, so another replica comes to the same answer."""
        held = self._accounts.pop(actor).held
        self._actors.drop(actor)
        for group in reversed({id(group): group for group in held.values()}.values()):
            self._waiting.appendleft({key: request for key, request in group.items() if key in held})
        self._last_death = f"{actor.name} has died ({redact(' '.join(str(error).split()))})."
        if self._accounts:
            logger.warning("%s Its %d unanswered requests go to the others.", self._last_death, len(held))
