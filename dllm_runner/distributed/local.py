"""The replica that this process runs."""

import threading
from collections.abc import Generator, Iterable

from dllm_runner.engine.engine import Engine
from dllm_runner.engine.runner import Group, Update
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.models.current_device import as_current
from dllm_runner.models.loading import Loader
from dllm_runner.models.placement import Placement


class LocalReplica:
    """An engine that loads and runs with its own GPU as torch's current device, in whichever thread runs it."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement, loader: Loader, batch_size: int | None) -> None:
        self._device = placement.devices[0]
        with as_current(self._device):
            self._engine = Engine.for_checkpoint(loader.load(checkpoint, placement), checkpoint, batch_size)

    def run(self, groups: Iterable[Group], cancel: threading.Event | None = None) -> Generator[Update, None, None]:
        with as_current(self._device):
            yield from self._engine.run(groups, cancel)
