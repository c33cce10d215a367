"""Finds out, before the weights load, whether a sampler reaches inside a network that does not allow it.

A sampler does not declare `hooks` or `without`, and its arguments may turn them off. So it is run once on made-up
logits. That happens only if its code names a keyword that the model or the options rule out.
"""

from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from dllm_runner.diffusion import readout
from dllm_runner.diffusion.canvas import Canvas
from dllm_runner.diffusion.inside import OutOfReachError
from dllm_runner.diffusion.queries import Logits, Query
from dllm_runner.engine.jobs import JobFactory
from dllm_runner.engine.requests import Generation
from dllm_runner.errors import UserError
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.options.user_functions import unwrapped
from dllm_runner.samplers.functions import strings_in
from dllm_runner.samplers.loading import Sampler
from dllm_runner.samplers.running import SamplerDecoding

_KEYWORDS = {"hooks", "fed", "without"}
_MOST_LOGITS = 2**27  # A rehearsal ends after about a second. Whatever it has not met by then is refused in the run.


class _EmptyNetwork:
    """A network of a model's shape, without its weights."""

    def __init__(self, layers: int, width: int) -> None:
        self.layers, self._width = layers, width

    def embed(self, ids: Tensor) -> Tensor:
        return torch.zeros(*ids.shape, self._width)


def check_reach(sampler: Sampler, request: Generation, checkpoint: Checkpoint) -> None:
    named = _KEYWORDS & strings_in(unwrapped(sampler.function)) if sampler.is_generator else set()
    if not (named or sampler.declared.cache):
        return
    shape, tokenizer = checkpoint.architecture, checkpoint.tokenizer
    conventions = checkpoint.conventions(max(tokenizer.mask_id, *tokenizer.known_ids) + 1)
    network = _EmptyNetwork(shape.layers, shape.width) if shape else None
    jobs = JobFactory(tokenizer, conventions, checkpoint.family.end_of_turn, torch.device("cpu"), network)
    canvases = jobs.canvases(request, sampler)
    try:
        if sampler.declared.cache:
            canvases[0].check_reach("fed")
        elif any(_is_ruled_out(keyword, canvases[0]) for keyword in named):
            _rehearse(sampler, canvases)
    except OutOfReachError as error:
        raise UserError(f"The sampler {sampler.name} cannot run here. {error}") from None


def _is_ruled_out(keyword: str, canvas: Canvas) -> bool:
    try:
        canvas.check_reach(keyword)
    except OutOfReachError:
        return True
    return keyword == "fed"  # The sampler has not declared a cache.


def _rehearse(sampler: Sampler, canvases: list[Canvas]) -> None:
    decoding = SamplerDecoding(canvases, sampler, 0, torch.device("cpu"), "a rehearsal")
    vocabulary, rows = canvases[0].conventions.vocabulary, 0
    with closing(decoding.steps()) as steps:
        try:
            queries = next(steps)
            while rows * vocabulary < _MOST_LOGITS:
                rows += sum(len(query.rows) for query in queries)
                queries = steps.send([_made_up(query, vocabulary) for query in queries])
        except StopIteration:
            return
        except UserError as error:
            # Any other failure may be due to the made-up logits, or to hooks that never ran. If it is real, the run
            # itself reports it.
            if isinstance(error.__cause__, OutOfReachError):
                raise error.__cause__ from None


def _made_up(query: Query, vocabulary: int) -> Any:
    logits = torch.zeros(len(query.rows), vocabulary)
    if isinstance(query.readout, Logits):
        return readout.ban(logits, query.readout.banned_ids)
    operands = None if query.operands is None else torch.from_numpy(query.operands)
    return next(readout.split_table(readout.read(logits, query.readout, operands).numpy(), [len(logits)]))
