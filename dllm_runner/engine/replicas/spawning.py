"""Replicas in processes that this one starts. They are reached through pipes, so no port is opened."""

import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from types import ModuleType
from typing import Any

from dllm_runner.engine.replicas.dispatch import Handle
from dllm_runner.engine.replicas.replica import Replica, Report
from dllm_runner.patching import patched

_replica: Replica  # Set only in a spawned process.


def spawn(rank: int, threads: int) -> Handle:
    others = set(multiprocessing.active_children())
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    # A spawned process would first run the caller's script again, which may be a host's, or have no main guard.
    with patched(sys.modules, __main__=ModuleType("__main__")):
        executor.submit(start_replica, rank, threads)
    processes = set(multiprocessing.active_children()) - others

    def kill() -> None:
        for process in processes:
            process.kill()  # It holds nothing that is not in the journal or safe to lose.
        executor.shutdown()

    return Handle(f"Rank {rank}", lambda *call: executor.submit(_call, *call), kill)


def start_replica(rank: int, threads: int) -> None:
    global _replica
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group, and rank 0 handles it.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _replica = Replica(rank, threads=threads)


def _call(method: str, *arguments: Any) -> Report:
    return getattr(_replica, method)(*arguments)


def _exit_with_parent() -> None:
    """If rank 0 is killed, this process would otherwise keep its GPU for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
