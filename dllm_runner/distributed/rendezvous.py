"""How the ranks that a launcher started meet at the store, however far apart they start."""

import atexit
import logging
import os
import socket
import time
from functools import cache

from torch import distributed

from dllm_runner.distributed.store import BEAT_SECONDS, LOOPBACK, POLL_SECONDS, Channel, Launch, host_store
from dllm_runner.errors import ReplicaError, UserError

logger = logging.getLogger(__name__)

JOIN_SECONDS = 600  # How far apart the ranks may start.
_QUIET_SECONDS = 10  # A longer wait is explained.
_LEAVE_SECONDS = 5


def await_store(launch: Launch) -> None:
    """torch would wait too, but in silence, deaf to Ctrl-C, and with up to a minute between its tries."""
    started, explained, place = time.monotonic(), False, f"rank 0 at {launch.host}:{launch.port}"
    while True:
        try:
            socket.create_connection((launch.host, launch.port), _QUIET_SECONDS).close()
        except OSError as error:
            waited = time.monotonic() - started
            if waited > JOIN_SECONDS:
                raise ReplicaError(
                    f"Rank {launch.rank} found no {place} in {JOIN_SECONDS} seconds ({error}). "
                    "See how rank 0 ended, and check MASTER_ADDR, MASTER_PORT and the firewall."
                ) from error
            if waited > _QUIET_SECONDS and not explained:
                logger.warning("Rank %d is waiting for %s (%s).", launch.rank, place, error)
                explained = True
            time.sleep(BEAT_SECONDS)
        else:
            return


class Rendezvous:
    """Rank 0's way to the store. Where the launcher has none, it hosts one for the rest of its life.

    A store that ended with the run would strand a rank that starts late, or that has gone on to a script's next run.
    """

    def __init__(self, launch: Launch) -> None:
        self._others, self._opened = launch.size - 1, time.monotonic()
        self._last: tuple[Channel, float] | None = None
        self.host = launch.host
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or distributed.is_initialized():
            return
        try:
            self._server = host_store(launch.host, launch.port)
        except (OSError, distributed.DistError) as error:
            raise UserError(f"Rank 0 cannot listen on port {launch.port}. Set MASTER_PORT to a free one.") from error
        self.host = LOOPBACK
        atexit.register(self._wait_for_others)

    def closed(self, channel: Channel, *, failed: bool) -> None:
        """The run on this channel is over. After a failure or a stop, no late rank is waited for."""
        deadline = time.monotonic() + _LEAVE_SECONDS
        self._last = channel, deadline if failed else max(deadline, self._opened + JOIN_SECONDS)

    def _wait_for_others(self) -> None:
        if not self._last:
            return
        (channel, deadline), explain_at = self._last, time.monotonic() + _QUIET_SECONDS
        while (missing := self._others - channel.count("left")) and time.monotonic() < deadline:
            if time.monotonic() > explain_at:
                logger.warning("Rank 0 is done, and waits to tell %d more of the ranks. It is safe to stop.", missing)
                explain_at = deadline
            time.sleep(POLL_SECONDS)


rendezvous_of = cache(Rendezvous)
