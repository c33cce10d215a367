"""Runs a sampler for one request, with seeded random generators, and with errors that point to the sampler's code."""

import inspect
import random
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

from dllm_runner.diffusion.canvas import Canvas, Passes
from dllm_runner.diffusion.decoding import Decoding
from dllm_runner.diffusion.queries import Steps
from dllm_runner.errors import UserError, explain
from dllm_runner.models.current_device import as_current
from dllm_runner.samplers.loading import Sampler
from dllm_runner.samplers.step import block_by_block


class SamplerDecoding(Decoding):
    def __init__(self, canvas: Canvas, sampler: Sampler, seed: int, device: torch.device, origin: str) -> None:
        super().__init__(canvas, _passes(canvas, sampler))
        self._sampler, self._device, self._origin = sampler, device, origin
        self._seeds = random.Random(seed)

    def steps(self) -> Steps:
        steps, readings = super().steps(), None
        while True:
            try:
                with self._seeded(), as_current(self._device), self._sampler.running():
                    queries = steps.send(readings)  # type: ignore[arg-type]  # A generator starts with None.
            except StopIteration:
                return
            except Exception as error:
                raise UserError(self._describe(error)) from error
            readings = yield queries
            # Under model_parallel the logits come from the last device, which a sampler's "cuda" should then mean.
            self._device = next((item.device for item in readings if isinstance(item, torch.Tensor)), self._device)

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Seeds the global generators. Otherwise a sampler's `torch.rand` would depend on the rest of the batch."""
        seed, generators = self._seeds.getrandbits(32), (torch.default_generator, *torch.cuda.default_generators)
        python_state, numpy_state = random.getstate(), np.random.get_state()
        torch_states = [generator.get_state() for generator in generators]
        try:
            random.seed(seed)
            np.random.seed(seed)
            for generator in generators:  # Every GPU's, since a model may span several.
                generator.manual_seed(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for generator, state in zip(generators, torch_states, strict=True):
                generator.set_state(state)

    def _describe(self, error: Exception) -> str:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in self._sampler.files]
        places = "".join(f"\n  {frame.filename}, line {frame.lineno}: {frame.line}" for frame in frames)
        return f"The sampler {self._sampler.name} failed on {self._origin}. {explain(error)}{places}"


def _passes(canvas: Canvas, sampler: Sampler) -> Passes:
    function = partial(sampler.function, **canvas.options.sampler_args or {})
    if inspect.isgeneratorfunction(function):
        yield from function(canvas)
    else:
        yield from block_by_block(canvas, function, sampler.declared)
