"""A run's model, when our own engine decodes it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dllm_runner.distributed.coordinator import open_runner
from dllm_runner.distributed.worker import own_placements
from dllm_runner.engine.engine import Engine
from dllm_runner.engine.requests import Request
from dllm_runner.engine.runner import Runner
from dllm_runner.log import RunLog
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.live import LiveModel
from dllm_runner.models.loading import Loader, check_placement, check_weights
from dllm_runner.options import Options
from dllm_runner.prompts.needs import Profile, profile_of
from dllm_runner.prompts.preparation import prepare_task, settings_of
from dllm_runner.prompts.settings import resolve_sampling
from dllm_runner.run import record
from dllm_runner.scoring.documents import PreparedTask
from dllm_runner.tasks.catalog.selection import SelectedTask


class DiffusionModel:
    def __init__(self, options: Options, live: LiveModel | None) -> None:
        self._options, self._live = options, live
        # One for each replica that this process starts. All have one dtype.
        self.placements = [live.placement] if live else own_placements(options)
        self.checkpoint = checkpoint = live.open_checkpoint(options) if live else open_checkpoint(options)
        self.name, self.family = checkpoint.source.name, checkpoint.family
        self.folders = [place.source.folder for place in (checkpoint, checkpoint.adaptor) if place]
        self.notes, self.warnings = checkpoint.notes, checkpoint.warnings
        resolve_sampling(options, {}, self.family)
        check_placement(checkpoint, self.placements[0])

    def profile(self, options: Options) -> Profile:
        return profile_of(self.checkpoint, options)

    def prepare(self, selected: SelectedTask, options: Options) -> PreparedTask:
        return prepare_task(selected, options, self.checkpoint)

    def settings_of(self, prepared: PreparedTask) -> dict[str, Any]:
        # A recipe may have a cache that this model lacks, and that the user has turned off.
        return settings_of(prepared, replace(self.checkpoint, family=replace(self.family, can_cache=True)))

    def check_weights(self, log: RunLog) -> None:
        if not self._live:
            log.note(f"Checking the weights of {self.name}")
            check_weights(self.checkpoint)

    def describe(self) -> dict[str, Any]:
        return record.describe_model(self.checkpoint, self.placements[0])

    def describe_adaptor(self) -> dict[str, Any] | None:
        return self.checkpoint.adaptor.describe() if self.checkpoint.adaptor else None

    def describe_work(self, requests: Sequence[Request], tasks: Sequence[PreparedTask]) -> str:
        passes = sum(request.most_passes for request in requests)
        bound = ", if the sampler commits one token a pass" if any(task.sampler for task in tasks) else " or fewer"
        return f"{len(requests):,} requests, in {passes:,} forward passes{bound}"

    def fingerprint(self) -> dict[str, Any]:
        return record.fingerprint(self.checkpoint, self.placements[0])

    def algorithm_versions(self) -> dict[str, int]:
        return record.algorithm_versions(self.checkpoint, self.placements[0])

    def open_runner(self, loader: Loader, log: RunLog) -> Runner:
        checkpoint, options = self.checkpoint, self._options
        if self._live:
            return Engine.for_checkpoint(self._live.make_denoiser(checkpoint), checkpoint, options.batch_size)
        log.note(f"Loading the weights on {', '.join(map(str, self.placements))}")
        return open_runner(checkpoint, options, self.placements, loader)
