"""The key-value store of torch.distributed, through which replicas share out the work.

There is no process group and no collective, so once they have met, no rank waits for another, however slow it is.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

from torch import distributed

from dllm_runner.errors import ReplicaError, UserError, explain

LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.01
BEAT_SECONDS = 0.5
SILENCE_SECONDS = 40  # A rank whose heartbeat stops for this long is dead.
JOIN_TIMEOUT = timedelta(minutes=10)  # How far apart the ranks may start.
_PART_BYTES = 4 * 2**20  # The store drops the connection on a value above 8 MiB.
# Rank, local rank and size. Innermost launcher first, since srun often starts the others.
_TORCH = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_OPEN_MPI = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE")
_SLURM = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS")


class Launch(NamedTuple):
    """This process's place among those that torchrun, accelerate launch, srun or mpirun started."""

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


@cache  # It lasts as long as the process, for a script's next run.
def launchers_store(launch: Launch) -> distributed.Store:
    """torchrun's own store, or else one that rank 0 hosts."""
    try:
        return next(distributed.rendezvous("env://", launch.rank, launch.size, timeout=JOIN_TIMEOUT))[0]
    except distributed.DistError as error:
        raise ReplicaError(
            f"The ranks did not meet at {launch.host}:{launch.port} ({explain(error).splitlines()[0]}). "
            "See the others' logs, and check that MASTER_ADDR is rank 0's and that MASTER_PORT is free and open."
        ) from error


def private_store() -> distributed.TCPStore:
    """On a free port of loopback alone, where torch would listen on every interface."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return distributed.TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())


class Channel:
    """JSON values and counters under a prefix. Nothing is unpickled, so whoever can reach the port cannot run code."""

    def __init__(self, store: distributed.Store, prefix: str) -> None:
        self._store = distributed.PrefixStore(prefix, store)

    def put(self, key: str, value: Any) -> None:
        """The value goes in parts. `key` itself is set last, to their number."""
        data = json.dumps(value)  # ASCII.
        starts = range(0, len(data), _PART_BYTES)
        for index, start in enumerate(starts):
            self._store.set(f"{key}/{index}", data[start : start + _PART_BYTES])
        self._store.set(key, str(len(starts)))

    def peek(self, key: str) -> Any:
        """None when it is not there yet."""
        return self._join(self._parts(key))

    def take(self, key: str) -> Any:
        if parts := self._parts(key):
            value = self._join(parts)
            for name in (key, *parts):
                self._store.delete_key(name)
            return value
        return None

    def _parts(self, key: str) -> list[str]:
        return [f"{key}/{index}" for index in range(int(self._store.get(key)))] if self._store.check([key]) else []

    def _join(self, parts: list[str]) -> Any:
        return json.loads(b"".join(map(self._store.get, parts))) if parts else None

    def count(self, key: str, step: int = 0) -> int:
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
    """The store does not tell of a client that is gone, and not every launcher ends the job for it."""

    def __init__(self, channel: Channel, ranks: range) -> None:
        self._channel, self._looked = channel, 0.0
        self._beats, self._misses = dict.fromkeys(ranks, 0), dict.fromkeys(ranks, 0)

    def silent_rank(self) -> int | None:
        if time.monotonic() - self._looked > BEAT_SECONDS:  # Each look is a call to the store.
            self._looked = time.monotonic()
            for rank, before in self._beats.items():
                self._beats[rank] = self._channel.count(f"beat/{rank}")
                self._misses[rank] = self._misses[rank] + 1 if self._beats[rank] == before else 0
        return next((rank for rank, misses in self._misses.items() if misses * BEAT_SECONDS > SILENCE_SECONDS), None)
