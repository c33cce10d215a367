"""A rank that a launcher started, other than the first: it serves rank 0 for as long as rank 0 shows signs of life.

When the store's machine drops off the network, a call to it blocks for good, and no signal gets through. So the
calls are made from other threads, and the caller's only keeps the time.
"""

import queue
import threading
from collections.abc import Callable

from torch import distributed

from dllm_runner.distributed import worker
from dllm_runner.distributed.rendezvous import await_store
from dllm_runner.distributed.store import BEAT_SECONDS, SILENCE_SECONDS, Channel, Launch, Silence
from dllm_runner.errors import ReplicaError

_HALT_SECONDS = 5


class LaunchedWorker:
    def __init__(self, launch: Launch, prefix: str) -> None:
        self._launch, self._prefix = launch, prefix
        self._halt, self._done = threading.Event(), threading.Event()
        self._errors: queue.SimpleQueue[Exception] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._signs_of_life = 1

    def serve(self) -> None:
        await_store(self._launch)
        silence = Silence()
        self._start(self._work_and_watch)
        try:
            while not self._done.wait(BEAT_SECONDS):
                if not self._errors.empty():
                    raise self._errors.get()
                if silence.means_death(self._signs_of_life):
                    raise self._lost(f"silent for {SILENCE_SECONDS} seconds")
        except distributed.DistError as error:
            raise self._lost(str(error).splitlines()[0]) from error
        finally:
            self._halt.set()
            self._done.set()
            for thread in self._threads:
                thread.join(_HALT_SECONDS)

    def _start(self, body: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                body()
            except Exception as error:  # `serve` raises it again.
                self._errors.put(error)

        thread = threading.Thread(target=run, name="dllm-worker", daemon=True)
        thread.start()
        self._threads.append(thread)
        return thread

    def _work_and_watch(self) -> None:
        launch, heard = self._launch, 0
        channel = Channel(launch.host, launch.port, self._prefix)
        work = self._start(lambda: worker.serve(channel, launch.rank, launch.local_rank, self._halt))
        while work.is_alive():
            if self._done.is_set():
                return
            if closed := channel.count("closed"):
                self._halt.set()
            # Before its first beat and after it has closed, it is enough that the store answers.
            if (beats := channel.beats(0)) != heard or not beats or closed:
                heard = beats
                self._signs_of_life += 1
            work.join(BEAT_SECONDS)
        if self._errors.empty():
            self._done.set()

    def _lost(self, cause: str) -> ReplicaError:
        return ReplicaError(f"Rank {self._launch.rank} has lost rank 0 ({cause}). The same command resumes the run.")
