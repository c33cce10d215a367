"""The actor: an engine that works for a moment at each call, and then reports."""

import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from dllm_runner.answers import Answer
from dllm_runner.distributed.worker import describe_failure, load_engine
from dllm_runner.engine.requests import Generation
from dllm_runner.engine.runner import Group, Runner, Update
from dllm_runner.errors import UserError
from dllm_runner.models.loading import Loader
from dllm_runner.models.sources import digest_files
from dllm_runner.samplers.loading import load_sampler, pack_function, recall_sampler, unpack_function
from dllm_runner.user_functions import FUNCTIONS

REPORT_SECONDS = 2.0  # Each report costs the coordinator about as much as a request.


class Report(NamedTuple):
    finished: dict[str, Answer]
    in_flight: dict[str, float]
    taken: int = 0  # Groups that the engine found room for.
    failure: tuple[str, bool] | None = None


class PackedSampler(NamedTuple):
    name: str
    sources: dict[str, bytes]
    function: bytes | None  # None for a file's.


@cache
def code_digest() -> str:
    """Of this package, since other code may give other answers."""
    return digest_files(sorted(Path(__file__).parents[2].rglob("*.py")))


def pack_samplers(groups: list[Group]) -> list[PackedSampler]:
    """The user's own samplers among these requests, as they were when the run began."""
    requests = (request for group in groups for request in group.values() if isinstance(request, Generation))
    sources = {request.sampling.sampler_digest: str(request.sampler_source) for request in requests}
    samplers = [(source, recall_sampler(source, digest)) for digest, source in sources.items() if digest]
    return [
        PackedSampler(sampler.name, sampler.sources, pack_function(source) if source in FUNCTIONS else None)
        for source, sampler in samplers
    ]


class Replica:
    def __init__(self) -> None:
        self._loader, self._scratch = Loader(), tempfile.TemporaryDirectory(prefix="dllm-samplers-")
        self._waiting: deque[Group] = deque()
        self._unanswered = 0
        self._updates: Iterator[Update] = iter(())

    def begin(self, job: dict[str, Any], samplers: list[PackedSampler]) -> Report:
        """Forget the last run, and load this one's model."""
        self._updates, self._waiting, self._unanswered = iter(()), deque(), 0
        try:
            if job["code"] != code_digest():
                raise UserError("dllm-eval is not the same here as where the run began. Install one on every node.")
            for sampler in samplers:
                self._unpack(sampler)
            self._updates = self.load(job).run(_endless(self._waiting))
        except Exception as error:  # The coordinator raises it again.
            return Report({}, {}, failure=describe_failure(error))
        return Report({}, {})

    def load(self, job: dict[str, Any]) -> Runner:
        self._loader.keep_base = job["keep_base"]
        return load_engine(job, 0, self._loader)

    def work(self, groups: list[Group]) -> Report:
        """Returns early once the engine has taken every group, since it may have room for more."""
        self._waiting += groups
        self._unanswered += sum(map(len, groups))
        offered, deadline = len(self._waiting), time.monotonic() + REPORT_SECONDS
        finished: dict[str, Answer] = {}
        in_flight, failure = {}, None
        try:
            for update in self._updates:
                finished |= update.finished
                in_flight = update.in_flight
                self._unanswered -= len(update.finished)
                if not self._unanswered or (offered and not self._waiting) or time.monotonic() > deadline:
                    break
        except Exception as error:  # The coordinator raises it again, after it has saved what was finished.
            failure = describe_failure(error)
        return Report(finished, in_flight, offered - len(self._waiting), failure)

    def close(self) -> None:
        self._scratch.cleanup()

    def _unpack(self, sampler: PackedSampler) -> None:
        """The engine then finds it by its digest."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch.name))
        for name, source in sampler.sources.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(source)
        if sampler.function:
            sys.path.insert(0, str(folder))
            unpack_function(sampler.function)
        else:
            load_sampler(str(folder / sampler.name))


def _endless(waiting: deque[Group]) -> Iterator[Group]:
    while True:
        yield waiting.popleft() if waiting else {}
