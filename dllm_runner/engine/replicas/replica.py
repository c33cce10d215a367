"""A replica: an engine that works for a moment each time that it is called, and then reports its answers."""

import sys
import tempfile
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dllm_runner.engine.engine import Engine
from dllm_runner.engine.requests import Generation
from dllm_runner.engine.runner import Group, Runner, Update
from dllm_runner.engine.timing import measured, warmed_up
from dllm_runner.errors import UserError
from dllm_runner.models.checkpoint import Checkpoint, open_checkpoint
from dllm_runner.models.current_device import as_current
from dllm_runner.models.denoiser import Denoiser
from dllm_runner.models.loading import Loader
from dllm_runner.models.placement import Placement, choose_placements
from dllm_runner.models.sources import digest_files
from dllm_runner.options import Options
from dllm_runner.options.user_functions import FUNCTIONS
from dllm_runner.results.answers import Answer
from dllm_runner.samplers.loading import load_sampler, pack_function, recall_sampler, unpack_function

REPORT_SECONDS = 2.0  # The longest between two reports. Each costs the coordinator about as much as a request.


class ModelToLoad(NamedTuple):
    """What another process needs to load the same model."""

    options: dict[str, Any]
    identity: list[str | None]  # From `identity_of`.
    code_digest: str
    keep_base: bool  # Whether to keep the base model in memory for the next run.


class Report(NamedTuple):
    finished: dict[str, Answer]
    in_flight: dict[str, float]
    taken: int = 0  # The number of groups that the engine found room for.
    error: str | None = None
    is_user_error: bool = False


class PackedSampler(NamedTuple):
    """A user's sampler, as it was when the run began."""

    name: str
    folder: Path
    sources: dict[str, bytes]  # By path within the folder.
    function: bytes | None  # Pickled. None for a sampler that was named by its file.


class LocalEngine:
    """An engine that loads and runs with its own GPU as torch's current device, in whichever thread runs it."""

    def __init__(
        self, checkpoint: Checkpoint, placement: Placement, load: Callable[[], Denoiser], batch_size: int | None
    ) -> None:
        self._device, self._is_warm = placement.devices[0], False
        self.measured_devices = placement.devices  # Whose peak memory the answers report.
        with as_current(self._device):
            self._engine = Engine.for_checkpoint(load(), checkpoint, batch_size)

    def run(self, groups: Iterable[Group], cancel: threading.Event | None = None) -> Generator[Update, None, None]:
        with as_current(self._device):
            if not self._is_warm:
                groups = yield from warmed_up(self._engine, groups, cancel)
                self._is_warm = True
            yield from measured(self._engine.run(groups, cancel), self.measured_devices)


class Replica:
    """`begin` and `work` never raise. They report an error, and the coordinator raises it after saving the answers."""

    def __init__(self, local_rank: int = 0, device: str | None = None, threads: int = 0) -> None:
        """`device` takes the place of the one in the model's options. With 0 `threads`, torch keeps its own number."""
        self._local_rank, self._device, self._threads = local_rank, device, threads
        self._loader = Loader()
        self._model: ModelToLoad | None = None
        self._engine: Runner | None = None
        self._run = ExitStack()
        self._copies = ExitStack()  # Of users' samplers. A later run may use them too.
        self.halt = threading.Event()  # Ends a call that is under way. Only this process can set it.

    def adopt(self, model: ModelToLoad | None, engine: Runner | None) -> None:
        """Takes an engine that has the model loaded already."""
        self._model, self._engine = model, engine

    def begin(self, model: ModelToLoad, samplers: list[PackedSampler]) -> Report:
        """Starts a new run, and loads the model unless that is the one in memory."""
        self._run.close()
        self._waiting: deque[Group] = deque()
        self._unanswered = 0
        try:
            if model != self._model:
                self.adopt(None, None)  # First, so that two models are never in memory together.
                self.adopt(model, self._load(model))
            for sampler in samplers:
                self._unpack(sampler)
            assert self._engine
            self._updates = self._run.enter_context(closing(self._engine.run(self._groups(), self.halt)))
        except Exception as error:
            return _with_error(Report({}, {}), error)
        return Report({}, {})

    def work(self, groups: list[Group]) -> Report:
        """Returns early once the engine has taken every group, since it may have room for more."""
        self._waiting += groups
        self._unanswered += sum(map(len, groups))
        offered, deadline = len(self._waiting), time.monotonic() + REPORT_SECONDS
        finished: dict[str, Answer] = {}
        in_flight = {}
        try:
            for update in self._updates:
                finished |= update.finished
                in_flight = update.in_flight
                self._unanswered -= len(update.finished)
                if not self._unanswered or (offered and not self._waiting) or time.monotonic() > deadline:
                    break
        except Exception as error:
            return _with_error(Report(finished, in_flight), error)
        return Report(finished, in_flight, offered - len(self._waiting))

    def close(self) -> None:
        self._run.close()
        self._copies.close()

    def _groups(self) -> Iterator[Group]:
        while True:
            yield self._waiting.popleft() if self._waiting else {}

    def _load(self, model: ModelToLoad) -> Runner:
        if model.code_digest != code_digest():
            raise UserError("dllm-eval is not the same here as where the run began. Install one version on every node.")
        options = Options(**model.options)
        options = replace(options, device=self._device or options.device)
        checkpoint = open_checkpoint(options)
        if identity_of(checkpoint) != model.identity:
            raise UserError(
                f"{checkpoint.source.name} is not the same here as where the run began. Give every machine the same "
                "files."
            )
        if self._threads:
            torch.set_num_threads(self._threads)
        placements = choose_placements(options)
        placement = placements[self._local_rank % len(placements)]
        self._loader.keep_base = model.keep_base
        return LocalEngine(checkpoint, placement, partial(self._loader.load, checkpoint, placement), options.batch_size)

    def _unpack(self, sampler: PackedSampler) -> None:
        """Loads a sampler, so that the engine finds it by its digest.

        Its own folder is used if that holds the same code, since any files that it reads lie there too.
        """
        folder, sources = sampler.folder, sampler.sources.items()
        if not all((folder / name).is_file() and (folder / name).read_bytes() == source for name, source in sources):
            folder = Path(self._copies.enter_context(tempfile.TemporaryDirectory(prefix="dllm-sampler-")))
            for name, source in sources:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(source)
        if sampler.function:
            sys.path.insert(0, str(folder))
            unpack_function(sampler.function)
        else:
            load_sampler(str(folder / sampler.name))


def identity_of(checkpoint: Checkpoint) -> list[str | None]:
    """What has to match for two processes to give the same answers."""
    return [
        checkpoint.digest,
        checkpoint.adaptor.digest if checkpoint.adaptor else None,
        checkpoint.tokenizer.digest,
        *filter(None, [checkpoint.reading]),
    ]


@cache
def code_digest() -> str:
    """The digest of this package's source. Another version may give other answers."""
    return digest_files(sorted(Path(__file__).parents[2].rglob("*.py")))


def pack_samplers(groups: list[Group]) -> list[PackedSampler]:
    """The user's own samplers that these requests name."""
    requests = (request for group in groups for request in group.values() if isinstance(request, Generation))
    values = {request.sampling.sampler_digest: str(request.sampler_source) for request in requests}
    samplers = [(value, recall_sampler(value, digest)) for digest, value in values.items() if digest]
    return [
        PackedSampler(found.name, found.folder, found.sources, pack_function(value) if value in FUNCTIONS else None)
        for value, found in samplers
    ]


def _with_error(report: Report, error: Exception) -> Report:
    if isinstance(error, UserError):
        return report._replace(error=str(error), is_user_error=True)
    return report._replace(error="".join(traceback.format_exception(error)))
