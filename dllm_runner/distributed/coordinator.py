"""Rank 0's side of the store: start or meet the other replicas, post the groups, and gather the answers."""

import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from contextvars import ContextVar, copy_context
from functools import partial, wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any, ParamSpec

import torch
from torch import multiprocessing

from dllm_runner.answers import Answer
from dllm_runner.distributed import store, worker
from dllm_runner.distributed.cluster.placement import ClusterPlacement
from dllm_runner.distributed.local import LocalReplica
from dllm_runner.distributed.store import Channel, Heartbeats, Launch
from dllm_runner.engine.requests import request_to_dict
from dllm_runner.engine.runner import Group, Runner, Update
from dllm_runner.errors import ReplicaError, Stopped, UserError
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.models.loading import Loader
from dllm_runner.models.placement import Placement
from dllm_runner.option_types import Trait
from dllm_runner.options import Options, names_with
from dllm_runner.patching import patched
from dllm_runner.samplers.loading import pack_function

if TYPE_CHECKING:
    from dllm_runner.distributed.cluster.actors import Actors

_GROUPS_AHEAD = 256  # For each replica. Posting a whole task at once would hold it in memory twice.

Arguments = ParamSpec("Arguments")
_coordinator: ContextVar["_Coordinator"] = ContextVar("coordinator")
_launches = itertools.count()  # Every rank makes the same calls, so this names one call on them all.


def coordinated(verb: Callable[Arguments, dict[str, Any]]) -> Callable[Arguments, dict[str, Any]]:
    """Replicas last as long as the outermost such verb. Under a launcher, other ranks serve it and return {}."""

    @wraps(verb)
    def lead_or_serve(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> dict[str, Any]:
        if _coordinator.get(None):
            return verb(*arguments, **keywords)
        launch = store.current_launch()
        prefix = f"dllm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_launches)}"
        if launch and launch.rank:
            worker.serve_launched(launch, prefix)
            return {}
        with _Coordinator(launch, prefix) as coordinator:
            coordinator.callback(_coordinator.reset, _coordinator.set(coordinator))
            return verb(*arguments, **keywords)

    return lead_or_serve


def open_runner(checkpoint: Checkpoint, options: Options, placements: list[Placement], loader: Loader) -> Runner:
    """An engine, or a coordinator of them. Call it within a verb that is `coordinated`."""
    coordinator = _coordinator.get()
    if isinstance(placements[0], ClusterPlacement):
        return coordinator.start_on_cluster(_job(checkpoint, options, placements[0], loader), placements[0])
    if len(placements) == 1 and not coordinator.launch:
        return LocalReplica(checkpoint, placements[0], loader, options.batch_size)
    return coordinator.start_job(checkpoint, options, placements, loader)


def _job(checkpoint: Checkpoint, options: Options, placement: Placement, loader: Loader) -> dict[str, Any]:
    """What another process needs to load the same model."""
    shared = {name: value for name, value in options.given().items() if name in names_with(Trait.REPLICA)}
    shared["dtype"] = placement.dtype_name
    return {"identity": worker.identity(checkpoint), "keep_base": loader.keep_base, "options": shared}


class _Coordinator(ExitStack):
    """Owns the store, the spawned replicas and the actors, for one call of a verb."""

    def __init__(self, launch: Launch | None, prefix: str) -> None:
        super().__init__()
        self.launch, self._prefix = launch, prefix
        self._jobs = itertools.count()
        self._channel: Channel | None = None
        self._processes: list[Any] = []
        self._threads = 0
        self._heartbeats: Heartbeats | None = None
        self._actors: Actors | None = None

    def __enter__(self) -> "_Coordinator":
        if self.launch:  # At once, so that the others hear of a run that is refused.
            channel, others = Channel(store.launchers_store(self.launch), self._prefix), range(1, self.launch.size)
            channel.await_heartbeats(others)
            self._channel, self._heartbeats = channel, Heartbeats(channel, others)
            self.push(partial(_dismiss, channel, self._heartbeats, len(others)))
        return self

    def start_on_cluster(self, job: dict[str, Any], placement: ClusterPlacement) -> Runner:
        from dllm_runner.distributed.cluster.actors import Actors  # Ray is an extra.
        from dllm_runner.distributed.cluster.dispatch import ClusterRunner

        self._actors = self._actors or self.enter_context(closing(Actors(placement)))
        return ClusterRunner(self._actors, job)

    def start_job(
        self, checkpoint: Checkpoint, options: Options, placements: list[Placement], loader: Loader
    ) -> Runner:
        channel = self._channel or self._spawn(placements, pack_function(options.sampler))
        number = next(self._jobs)
        channel.put(f"job/{number}", _job(checkpoint, options, placements[0], loader) | {"threads": self._threads})
        engine = LocalReplica(checkpoint, placements[0], loader, options.batch_size)
        size = self.launch.size if self.launch else 1 + len(self._processes)
        return _WorkQueue(channel, number, engine, size, self._check_alive)

    def _check_alive(self) -> None:
        for rank, process in enumerate(self._processes, start=1):
            if process.exitcode is not None:
                raise _died(rank, f"exit status {process.exitcode}")
        if self._heartbeats and (silent := self._heartbeats.silent_rank()):
            raise _died(silent, f"silent for {store.SILENCE_SECONDS} seconds")

    def _spawn(self, placements: list[Placement], sampler: bytes) -> Channel:
        self._server = store.private_store()
        self.callback(delattr, self, "_server")
        channel = self._channel = Channel(torch.distributed.TCPStore(store.LOOPBACK, self._server.port), self._prefix)
        if on_cpu := sum(placement.devices[0].type == "cpu" for placement in placements):
            self.callback(torch.set_num_threads, torch.get_num_threads())
            self._threads = max(torch.get_num_threads() // on_cpu, 1)
            torch.set_num_threads(self._threads)
        arguments = (self._server.port, self._prefix, sampler)
        # A spawned process would first run the caller's script again, which may be a host's, or have no main guard.
        with patched(sys.modules, __main__=ModuleType("__main__")):
            context = multiprocessing.start_processes(
                worker.serve_spawned, arguments, nprocs=len(placements) - 1, join=False, daemon=True
            )
        self._processes = context.processes
        for process in self._processes:
            self.callback(process.join)
            self.callback(process.kill)  # It holds nothing that is not in the journal or safe to lose.
        return channel


class _WorkQueue:
    """One run over all the replicas. Rank 0's own works like any other, from a thread."""

    def __init__(self, channel: Channel, number: int, engine: Runner, size: int, check: Callable[[], None]) -> None:
        self._channel, self._number, self._engine, self._size, self._check_alive = channel, number, engine, size, check

    def run(self, groups: Iterable[Group], cancel: threading.Event | None = None) -> Generator[Update, None, None]:
        channel, number, halt = self._channel, self._number, threading.Event()
        groups = [group for group in groups if group]
        missing = sum(map(len, groups))
        channel.put(f"{number}/size", {"groups": len(groups), "share": -(-missing // self._size)})
        own = threading.Thread(target=copy_context().run, args=(self._work, halt), name="dllm-replica", daemon=True)
        own.start()
        in_flight: dict[int, dict[str, float]] = {}
        posted = read = 0
        try:
            while missing:
                for group in groups[posted : channel.count(f"{number}/claimed") + _GROUPS_AHEAD * self._size]:
                    channel.put(f"{number}/group/{posted}", {key: request_to_dict(item) for key, item in group.items()})
                    posted += 1
                if cancel and cancel.is_set():
                    raise Stopped
                self._check_alive()
                if (message := channel.take(f"{number}/message/{read}")) is None:
                    time.sleep(store.POLL_SECONDS)
                    continue
                read += 1
                if "failure" in message:
                    raise worker.failure_of(f"Rank {message['rank']}", *message["failure"])
                in_flight[message["rank"]] = message["in_flight"]
                missing -= len(message["finished"])
                finished = {key: Answer.from_dict(values) for key, values in message["finished"].items()}
                yield Update(finished, {key: part for parts in in_flight.values() for key, part in parts.items()})
        finally:
            halt.set()
            own.join()
            channel.count(f"{number}/over", 1)

    def _work(self, halt: threading.Event) -> None:
        with worker.reporting_errors(self._channel, self._number, 0):
            worker.work(self._channel, self._number, 0, self._engine, halt)


def _dismiss(
    channel: Channel, heartbeats: Heartbeats, others: int, _: Any, error: BaseException | None, __: Any
) -> None:
    """The store may end with this process, which the others would take for a crash. After a crash, let them."""
    channel.count("closed", 1)
    while isinstance(error, UserError | None) and channel.count("left") < others and not heartbeats.silent_rank():
        time.sleep(store.POLL_SECONDS)


def _died(rank: int, cause: str) -> ReplicaError:
    return ReplicaError(f"Rank {rank} has died ({cause}). The run can be resumed.")
