"""Runs a sampler for one request, with seeded random generators, and with errors that point to the sampler's code."""

import random
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from dllm_runner.diffusion.canvas import Canvas, Passes
from dllm_runner.diffusion.decoding import Decoding
from dllm_runner.diffusion.inside import Hook, Layer
from dllm_runner.diffusion.queries import Query, Steps
from dllm_runner.errors import UserError, explain
from dllm_runner.models.current_device import as_current
from dllm_runner.models.placement import is_out_of_memory
from dllm_runner.samplers.loading import Sampler
from dllm_runner.samplers.step import block_by_block


class SamplerDecoding(Decoding):
    def __init__(self, canvases: list[Canvas], sampler: Sampler, seed: int, device: torch.device, origin: str) -> None:
        if sampler.declared.group:
            Canvas.join(canvases)
        super().__init__(canvases, _passes(canvases[0], sampler))
        self._sampler, self._device, self._origin = sampler, device, origin
        self._seeds = random.Random(seed)

    def steps(self) -> Steps:
        steps, readings = super().steps(), None
        while True:
            try:
                with _seeded(self._seeds.getrandbits(32)), as_current(self._device), self._sampler.running():
                    queries = steps.send(readings)  # type: ignore[arg-type]  # A generator starts with None.
            except StopIteration:
                return
            except Exception as error:
                raise UserError(self._describe(error)) from error
            readings = yield queries
            # Under model_parallel the logits come from the last device, which a sampler's "cuda" should then mean.
            self._device = next((item.device for item in readings if isinstance(item, torch.Tensor)), self._device)

    def _prepared(self, query: Query) -> Query:
        if inside := query.inside:
            # A pass is repeated if memory runs out. The seeds are drawn here, so a hook then draws the same numbers.
            inside.hooks = {
                depth: partial(self._call_hook, hook, self._seeds.getrandbits(32))
                for depth, hook in sorted(inside.hooks.items())
            }
        return query

    def _call_hook(self, hook: Hook, seed: int, layer: Layer) -> Any:
        shape, generators = layer.hidden.shape, [canvas.rng.bit_generator for canvas in self.canvases]
        states = [generator.state for generator in generators]
        try:
            for member, generator in enumerate(generators):
                generator.state = type(generator)([seed, member]).state
            with _seeded(seed), as_current(layer.hidden.device), self._sampler.running():
                result = hook(layer)
            _check_hidden(layer.hidden, shape)
        except Exception as error:
            if is_out_of_memory(error):  # The engine tries again with a smaller batch.
                raise
            raise UserError(self._describe(error)) from error
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.state = state
        return result

    def _describe(self, error: Exception) -> str:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in self._sampler.files]
        places = "".join(f"\n  {frame.filename}, line {frame.lineno}: {frame.line}" for frame in frames)
        return f"The sampler {self._sampler.name} failed on {self._origin}. {explain(error)}{places}"


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators. Otherwise a sampler's `torch.rand` would depend on the rest of the batch."""
    generators = torch.default_generator, *torch.cuda.default_generators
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


def _check_hidden(hidden: Any, shape: torch.Size) -> None:
    if not isinstance(hidden, torch.Tensor) or hidden.shape != shape:
        found = f"of shape {list(hidden.shape)}" if isinstance(hidden, torch.Tensor) else type(hidden).__name__
        raise UserError(f"Its hook left `layer.hidden` as {found}. Leave a tensor of shape {list(shape)} there.")


def _passes(canvas: Canvas, sampler: Sampler) -> Passes:
    function = partial(sampler.function, **canvas.options.sampler_args or {})
    if sampler.is_generator:
        yield from function(canvas)
    else:
        yield from block_by_block(canvas, function, sampler.declared)
