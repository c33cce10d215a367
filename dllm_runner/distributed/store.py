"""The key-value store of torch.distributed, through which replicas share out the work.

There is no process group and no collective, so no rank ever waits for another, however slow it is.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from torch import distributed

from dllm_runner.errors import UserError

LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.01
BEAT_SECONDS = 0.5
SILENCE_SECONDS = 40  # A rank whose heartbeat stops for this long is dead.
_LONGEST_GAP_SECONDS = 30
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


def host_store(host: str, port: int) -> distributed.TCPStore:
    """Port 0 takes a free one. Given a loopback address it listens there alone, where torch would listen on all."""
    descriptor = None
    if host in (LOOPBACK, "localhost"):
        listener = socket.create_server((LOOPBACK, port))
        port, descriptor = listener.getsockname()[1], listener.detach()
    # A process group that the caller starts on this port later becomes a second tenant.
    return distributed.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=descriptor
    )


class Channel:
    """JSON values and counters under a prefix. Nothing is unpickled, so whoever can reach the port cannot run code."""

    def __init__(self, host: str, port: int, prefix: str) -> None:
        self.address = (host, port, prefix)
        self._store = distributed.PrefixStore(prefix, distributed.TCPStore(host, port))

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

    def beats(self, rank: int) -> int:
        return self.count(f"beat/{rank}")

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


class Silence:
    """Tells from a rank's count of heartbeats whether it has died, by this machine's clock."""

    def __init__(self) -> None:
        self._looked, self._count, self._seconds = time.monotonic(), 0, 0.0

    def means_death(self, count: int) -> bool:
        """A rank that has not begun to count is only slow."""
        # A long gap is likely a suspension of the whole job, this process included, so the others get time to wake.
        self._seconds += min(time.monotonic() - self._looked, _LONGEST_GAP_SECONDS)
        self._looked = time.monotonic()
        if count != self._count or not count:
            self._count, self._seconds = count, 0.0
        return self._seconds > SILENCE_SECONDS
