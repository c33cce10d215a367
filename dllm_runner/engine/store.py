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
from datetime import timedelta
from typing import Any, NamedTuple

from torch import distributed

from dllm_runner.errors import UserError

LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.01
SILENCE_SECONDS = 40  # A rank whose heartbeat stops for this long is dead.
_BEAT_SECONDS = 0.5
_CONNECT = timedelta(minutes=10)


class Launch(NamedTuple):
    """This process's place among those that torchrun, accelerate launch or srun started."""

    rank: int
    local_rank: int
    size: int
    host: str
    port: int


def current_launch() -> Launch | None:
    for names in (("RANK", "LOCAL_RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS")):
        if names[0] in os.environ and int(os.environ.get(names[2], 1)) > 1:
            if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
                raise UserError("Several processes were started. Set MASTER_ADDR and MASTER_PORT to the first one's.")
            rank, local_rank, size = (int(os.environ.get(name, 0)) for name in names)
            return Launch(rank, local_rank, size, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    return None


def host_store(host: str, port: int) -> distributed.TCPStore:
    """Port 0 takes a free one. Given a loopback address it listens there alone, where torch would listen on all."""
    descriptor = None
    if host in (LOOPBACK, "localhost"):
        listener = socket.create_server((LOOPBACK, port))
        host, port, descriptor = LOOPBACK, listener.getsockname()[1], listener.detach()
    return distributed.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor)


class Channel:
    """JSON values and counters under a prefix. Nothing is unpickled, so whoever can reach the port cannot run code."""

    def __init__(self, host: str, port: int, prefix: str) -> None:
        self.address = (host, port, prefix)
        self._store = distributed.PrefixStore(prefix, distributed.TCPStore(host, port, timeout=_CONNECT))

    def put(self, key: str, value: Any) -> None:
        self._store.set(key, json.dumps(value))

    def peek(self, key: str) -> Any:
        """None when it is not there yet."""
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def take(self, key: str) -> Any:
        if (value := self.peek(key)) is not None:
            self._store.delete_key(key)
        return value

    def count(self, key: str, step: int = 0) -> int:
        return self._store.add(key, step)

    @contextmanager
    def beating(self, rank: int) -> Iterator[None]:
        """From a thread of its own, so that a long load or a long pass is not taken for death."""
        done = threading.Event()

        def beat() -> None:
            with suppress(distributed.DistError):  # The store is gone, which the rank's next call finds out too.
                while not done.wait(_BEAT_SECONDS):
                    self.count(f"beat/{rank}", 1)

        self.count(f"beat/{rank}", 1)
        thread = threading.Thread(target=beat, name="dllm-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


class Pulse:
    """Watches another rank's heartbeat, by this machine's clock."""

    def __init__(self, channel: Channel, rank: int) -> None:
        self.rank, self._channel = rank, channel
        self._beats, self._heard = 0, time.monotonic()

    def is_dead(self) -> bool:
        """A rank that has not started yet is only slow."""
        if time.monotonic() - self._heard < 2 * _BEAT_SECONDS:
            return False
        beats = self._channel.count(f"beat/{self.rank}")
        if beats != self._beats or not beats:
            self._beats, self._heard = beats, time.monotonic()
        return time.monotonic() - self._heard > SILENCE_SECONDS
