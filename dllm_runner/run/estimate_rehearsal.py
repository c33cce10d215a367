"""The engine's passes for some requests, found by running it on a model that computes nothing."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dllm_runner.diffusion.likelihood import Span
from dllm_runner.diffusion.queries import Query, Tokens
from dllm_runner.engine.engine import Engine
from dllm_runner.engine.jobs import JobFactory
from dllm_runner.engine.requests import Generation, Request
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.models.denoiser import Cache, Denoiser, Feed, LayeredDenoiser

Requests = Sequence[Request]  # One of the engine's groups.

_VOCABULARY = 128  # Reading a real vocabulary's logits would take most of the time. Id 0 is the mask.
_MOST_PASSES_TO_FILL = 64


class Rehearsed(NamedTuple):
    passes: list[list[Feed]]
    seconds: float  # The engine's own, between passes.
    most_in_flight: int


class _StandIn(LayeredDenoiser):
    """As large as `like` would be with so many layers, for the engine's budgets. Every token is as likely to it."""

    def __init__(self, like: Denoiser, layers: int) -> None:
        embedding = nn.Embedding(_VOCABULARY, 1, _weight=torch.zeros(_VOCABULARY, 1, device=like.device))
        Denoiser.__init__(self, embedding, embedding)  # It has no layers, and is layered only to be given a cache.
        self._like, self._layers = like, layers
        self.passes: list[list[Feed]] = []

    def encode(self, feeds: Sequence[Feed], cache: Cache | None = None) -> Tensor:
        self.passes.append(list(feeds))
        return torch.zeros(sum(len(feed.rows) for feed in feeds), 1, device=self.device)

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.new_zeros(len(hidden), _VOCABULARY)

    @property
    def working_bytes_per_token(self) -> int:
        return self._like.working_bytes_per_token

    def new_cache(self, positions: int, device: str | None = None) -> Cache:
        return self._like.new_cache(positions, "meta")[:1] * self._layers


class Rehearsal:
    """No reply ends early in it, and no threshold is met, so its passes are the most that a run can take."""

    def __init__(self, checkpoint: Checkpoint, like: Denoiser, layers: int, batch_size: int | None) -> None:
        conventions = checkpoint.conventions(_VOCABULARY)
        conventions = replace(conventions, mask_id=0, ids_without_token=(), eos_ids=(), end_ids=())
        self._model = _StandIn(like, layers)
        self._jobs = JobFactory(checkpoint.tokenizer, conventions, (), like.device)
        self._engine = Engine(self._model, self._jobs, batch_size)

    def run(self, groups: Sequence[Requests], clock: Callable[[], float]) -> Rehearsed:
        self._model.passes, began = [], clock()
        most = max(len(update.in_flight) for update in self._engine.run(_keyed(groups)))
        return Rehearsed([*self._model.passes], clock() - began, max(most, 1))

    def most_in_flight(self, groups: Sequence[Requests]) -> int:
        """How many the engine takes on at once, when it has them all."""
        most = 0
        with closing(self._engine.run(_keyed(groups))) as updates:
            for update in islice(updates, _MOST_PASSES_TO_FILL):
                if len(update.in_flight) <= most:
                    break
                most = len(update.in_flight)
        return max(most, 1)

    def first_query(self, groups: Sequence[Requests]) -> Query:
        jobs = (self._jobs.start("", _simplified(request), None) for group in groups for request in group)
        return next(job.queries[0] for job in jobs if job.queries)


def _keyed(groups: Sequence[Requests]) -> Iterable[dict[str, Request]]:
    for row, group in enumerate(groups):
        yield {f"{row}/{column}": _simplified(request) for column, request in enumerate(group)}


def _simplified(request: Request) -> Request:
    if not isinstance(request, Generation):
        return replace(request, spans=tuple(Span(*map(_folded, span)) for span in request.spans))
    sampling = request.sampling
    if sampling.sampler:  # What it does depends on real logits, so the plain algorithm stands in, at a token a pass.
        sampling = replace(sampling, sampler=None, steps=sampling.max_new_tokens)
    return replace(request, prompt=_folded(request.prompt), suffix=_folded(request.suffix), sampling=sampling, stops=())


def _folded(tokens: Tokens) -> Tokens:
    return tuple(1 + token % (_VOCABULARY - 1) for token in tokens)
