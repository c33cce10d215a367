"""Replicas as the ranks that torchrun, accelerate launch, srun or mpirun started.

Calls and reports travel through the key-value store of torch.distributed. There is no process group and no collective,
so once the ranks have met, none waits for another. The store has no authentication. It therefore carries only JSON and
never code, and each rank loads a user's sampler from its own disk.
"""

import itertools
import json
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from typing import Any, NamedTuple, Self

from torch import distributed

from dllm_runner.engine.replicas.dispatch import Handle, Pool
from dllm_runner.engine.replicas.replica import ModelToLoad, Replica, Report
from dllm_runner.engine.requests import request_from_dict, request_to_dict
from dllm_runner.errors import ReplicaError, UserError, explain
from dllm_runner.results.answers import Answer

POLL_SECONDS = 0.01
BEAT_SECONDS = 0.5
SILENCE_SECONDS = 40  # A rank whose heartbeat stops for this long is dead.
JOIN_TIMEOUT = timedelta(minutes=10)  # How far apart the ranks may start.
_PART_BYTES = 4 * 2**20  # The store drops the connection on a value above 8 MiB.
# Each launcher's variables for the rank, the local rank and the number of ranks. The innermost launcher comes first,
# since srun often starts the others.
_TORCH = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_OPEN_MPI = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE")
_SLURM = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS")


class Launch(NamedTuple):
    """This process's place among the ranks, and the address at which they meet."""

    rank: int
    local_rank: int
    size: int
    host: str
    port: int


def current_launch() -> Launch | None:
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    # Without an address, mpirun's processes are runs of their own.
    for names in (_TORCH, _OPEN_MPI, _SLURM) if host else (_TORCH, _SLURM):
        if names[0] in os.environ and int(os.environ.get(names[2], 1)) > 1:
            if not (host and port):
                raise UserError("Several processes were started. Set MASTER_ADDR and MASTER_PORT to the first one's.")
            if not (port.isdecimal() and 0 < int(port) < 2**16):
                raise UserError(f"MASTER_PORT is {port!r}. Set it to a free port, such as 29500.")
            rank, local_rank, size = (int(os.environ.get(name, 0)) for name in names)
            return Launch(rank, local_rank, size, host, int(port))
    return None


@cache  # The store lasts as long as the process, so that a script's next run can use it.
def launchers_store(launch: Launch) -> distributed.Store:
    """torchrun's own store, or else one that rank 0 hosts."""
    try:
        return next(distributed.rendezvous("env://", launch.rank, launch.size, timeout=JOIN_TIMEOUT))[0]
    except distributed.DistError as error:
        raise ReplicaError(
            f"The ranks did not meet at {launch.host}:{launch.port} ({explain(error).splitlines()[0]}). "
            "See the others' logs, and check that MASTER_ADDR is rank 0's and that MASTER_PORT is free and open."
        ) from error


class Channel:
    """JSON values and counters in a store, under a prefix."""

    def __init__(self, store: distributed.Store, prefix: str) -> None:
        self._store = distributed.PrefixStore(prefix, store)

    def put(self, key: str, value: Any) -> None:
        """Stores the value in parts. `key` itself is set last, to the number of parts."""
        data = json.dumps(value)  # ASCII.
        starts = range(0, len(data), _PART_BYTES)
        for index, start in enumerate(starts):
            self._store.set(f"{key}/{index}", data[start : start + _PART_BYTES])
        self._store.set(key, str(len(starts)))

    def take(self, key: str) -> Any:
        """Returns a value and deletes it, or returns None if it is not there yet."""
        if not self._store.check([key]):
            return None
        parts = [f"{key}/{index}" for index in range(int(self._store.get(key)))]
        value = json.loads(b"".join(map(self._store.get, parts)))
        for name in (key, *parts):
            self._store.delete_key(name)
        return value

    def count(self, key: str, step: int = 0) -> int:
        """Adds `step` to a counter, and returns its new value."""
        return self._store.add(key, step)

    def await_heartbeats(self, ranks: range) -> None:
        try:
            self._store.wait([f"beat/{rank}" for rank in ranks], JOIN_TIMEOUT)
        except distributed.DistError as error:
            absent = ", ".join(str(rank) for rank in ranks if not self._store.check([f"beat/{rank}"]))
            raise ReplicaError(f"Rank {absent} did not start within {JOIN_TIMEOUT}. See its log.") from error

    @contextmanager
    def beating(self, rank: int) -> Iterator[None]:
        """Sends heartbeats from a thread of its own, so that a long load or a long pass is not taken for death."""
        done = threading.Event()

        def beat() -> None:
            with suppress(distributed.DistError):  # The store is gone, which the rank's next call finds out too.
                while not done.wait(BEAT_SECONDS):
                    self.count(f"beat/{rank}", 1)

        self.count(f"beat/{rank}", 1)
        thread = threading.Thread(target=beat, name="dllm-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


class Heartbeats:
    """Finds dead ranks. The store does not report a lost client, and not every launcher ends the job for one."""

    def __init__(self, channel: Channel, ranks: range) -> None:
        self._channel, self._looked = channel, 0.0
        self._beats, self._misses = dict.fromkeys(ranks, 0), dict.fromkeys(ranks, 0)

    def silent_ranks(self) -> list[int]:
        if time.monotonic() - self._looked > BEAT_SECONDS:  # Each look is a call to the store.
            self._looked = time.monotonic()
            for rank, before in self._beats.items():
                self._beats[rank] = self._channel.count(f"beat/{rank}")
                self._misses[rank] = self._misses[rank] + 1 if self._beats[rank] == before else 0
        return [rank for rank, misses in self._misses.items() if misses * BEAT_SECONDS > SILENCE_SECONDS]


class Ranks(Pool):
    """Rank 0's side. It posts each call as `call/RANK/N`, and a thread takes its report from `report/RANK/N`."""

    def __init__(self, launch: Launch, prefix: str) -> None:
        self._channel, others = Channel(launchers_store(launch), prefix), range(1, launch.size)
        super().__init__(Handle(f"Rank {rank}", partial(self._submit, rank), takes_samplers=False) for rank in others)
        self._channel.await_heartbeats(others)
        self._heartbeats = Heartbeats(self._channel, others)
        self._numbers = {rank: itertools.count() for rank in others}
        self._unreported: dict[int, deque[tuple[int, Future[Report]]]] = {rank: deque() for rank in others}
        self._lost: dict[int, Exception] = {}  # By rank, the cause.
        self._closed = threading.Event()
        self._reader = threading.Thread(target=self._read_reports, name="dllm-reports", daemon=True)

    def __enter__(self) -> Self:
        self._reader.start()
        return self

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        """Waits for the other ranks to leave, unless this one has crashed.

        The store may end with this process, which they would take for a crash.
        """
        try:
            self._channel.count("closed", 1)
            staying = len(self._unreported) if isinstance(error, UserError | None) else 0
            while self._channel.count("left") + len(self._lost) < staying:
                time.sleep(POLL_SECONDS)
        finally:
            self._closed.set()
            self._reader.join()

    def _submit(self, rank: int, method: str, *arguments: Any) -> Future[Report]:
        if method == "begin":
            call = {"model": arguments[0]._asdict()}
        else:
            call = {"groups": [{key: request_to_dict(item) for key, item in group.items()} for group in arguments[0]]}
        number, future = next(self._numbers[rank]), Future[Report]()
        self._channel.put(f"call/{rank}/{number}", call)
        self._unreported[rank].append((number, future))
        return future

    def _read_reports(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            try:
                for rank in self._heartbeats.silent_ranks():
                    self._lost[rank] = ReplicaError(f"silent for {SILENCE_SECONDS} seconds")
                for rank, calls in self._unreported.items():
                    while calls and (report := self._channel.take(f"report/{rank}/{calls[0][0]}")):
                        finished = {key: Answer.from_dict(values) for key, values in report.pop("finished").items()}
                        calls.popleft()[1].set_result(Report(finished, **report))
            except distributed.DistError as error:  # The store is gone, so no rank can be reached.
                self._lost = dict.fromkeys(self._unreported, error)
            for rank, cause in self._lost.items():
                while self._unreported[rank]:
                    self._unreported[rank].popleft()[1].set_exception(cause)


def serve(launch: Launch, prefix: str) -> None:
    """The side of every other rank: answers rank 0's calls, until that closes."""
    try:
        channel, replica, number = Channel(launchers_store(launch), prefix), Replica(launch.local_rank), 0
        with channel.beating(launch.rank):
            while not channel.count("closed"):
                if (call := channel.take(f"call/{launch.rank}/{number}")) is None:
                    time.sleep(POLL_SECONDS)
                    continue
                report = _answer(replica, call)
                finished = {key: answer.to_dict() for key, answer in report.finished.items()}
                channel.put(f"report/{launch.rank}/{number}", report._asdict() | {"finished": finished})
                number += 1
        replica.close()
        channel.count("left", 1)
    except distributed.DistError as error:
        raise ReplicaError(
            f"Rank {launch.rank} has lost rank 0 ({explain(error).splitlines()[0]}). The run can be resumed."
        ) from error


def _answer(replica: Replica, call: dict[str, Any]) -> Report:
    if "model" in call:
        return replica.begin(ModelToLoad(**call["model"]), [])
    return replica.work([{key: request_from_dict(item) for key, item in group.items()} for group in call["groups"]])
