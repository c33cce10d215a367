"""A run's time and peak memory, without its weights: the tokens that it will feed, over this device's measured rate.

The rate is measured on a few layers of the model's shape, with random weights, in a batch like those of the run.
"""

import math
import operator
import time
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dllm_runner.diffusion.masks import plan_masks
from dllm_runner.diffusion.queries import BlockGrid, Conventions, Tokens
from dllm_runner.engine.memory import Budget
from dllm_runner.engine.requests import Generation, Likelihood, Request
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.models.denoiser import Denoiser, Feed
from dllm_runner.models.eight_bit import check_products
from dllm_runner.models.kernels import prepare_products
from dllm_runner.models.loading import fill_network, layered_denoiser, make_denoiser
from dllm_runner.models.network import build_skeleton
from dllm_runner.models.placement import Placement
from dllm_runner.scoring.documents import Document, PreparedTask

_DOCUMENTS_COUNTED = 64  # This many, spread evenly over a benchmark, stand for all its documents.
_TIMED_LAYERS = {"cpu": 2, "cuda": 4}  # A GPU needs more, or setting up a pass would outweigh its layers.
_MOST_HEAD_WEIGHTS = 2**25  # On a CPU. A head's time grows with its vocabulary, so a part stands for the whole.
_MOST_CACHED_REQUESTS = 64  # About as many as the engine decodes at once with a cache.
_SECONDS_TO_REPEAT, _MOST_REPEATS = 2.0, 3
_HOST_SECONDS_PER_PASS = 1e-4  # About what the engine's own Python takes for each sequence.
_SKIPPED_IN_LAST_LAYER = 0.75  # The share of our network's last layer that runs only on the rows that are asked for.
_BYTES_PER_LOGIT = 16
_NF4_BYTES = 0.516  # For one weight in 4 bits, with its share of the scales.
_RANDOM_VALUES = 1_000_003  # Repeated, since drawing every weight takes seconds. A prime, so that rows differ.


class Passes(NamedTuple):
    """A group of forward passes, of one sequence each. Every field but `number` is a mean over the group."""

    number: float
    tokens: float  # The tokens that are fed to the network.
    rows: float  # The positions whose logits are computed.
    cached: float = 0  # The other tokens of the sequence, whose keys and values come from the cache.


class Estimate(NamedTuple):
    seconds: float  # On one replica, if every request takes all its passes.
    fewest_seconds: float  # If every reply that may end early does so in its first pass.
    working_bytes: int  # Activations and logits.
    cache_bytes: int  # The size that the cache reaches if memory allows.


def count_passes(tasks: Sequence[PreparedTask], conventions: Conventions) -> list[Passes]:
    """The most passes that the tasks can take, in two groups: passes of a whole sequence, and cached passes."""
    documents = [document for task in tasks for document in task.documents]
    count = min(len(documents), _DOCUMENTS_COUNTED)
    counted = [int((place + 0.5) * len(documents) / count) for place in range(count)]
    found = [
        passes._replace(number=passes.number * len(documents) / len(counted))
        for index in counted
        for passes in _passes_of_document(documents[index], documents[index - 1] if index else None, conventions)
        if passes.number and passes.tokens
    ]
    kinds = ([passes for passes in found if bool(passes.cached) == uses_cache] for uses_cache in (False, True))
    return [_combined(alike) for alike in kinds if alike]


def _combined(alike: list[Passes]) -> Passes:
    table = np.array(alike)
    return Passes(table[:, 0].sum(), *np.average(table[:, 1:], axis=0, weights=table[:, 0]))


def _passes_of_document(document: Document, previous: Document | None, conventions: Conventions) -> Iterator[Passes]:
    requests = list(document.requests.values())
    if (
        conventions.block_causal
    ):  # The prompt is fed once, and the prefix cache holds what it shares with the last prompt.
        prompt, earlier = _prompt_of(document), _prompt_of(previous) if previous else ()
        shared = sum(1 for _ in takewhile(bool, map(operator.eq, prompt, earlier)))
        yield Passes(_sequences_per_pass(requests[0]), len(prompt) - shared, rows=0)
    for request in requests:
        if isinstance(request, Generation):
            yield from _passes_of_reply(request, conventions)
    yield from _passes_of_likelihoods([request for request in requests if isinstance(request, Likelihood)], conventions)


def _passes_of_reply(request: Generation, conventions: Conventions) -> Iterator[Passes]:
    sampling, prompt, length = request.sampling, len(request.prompt), request.length
    count: float = request.most_passes
    reply, block = sampling.max_new_tokens, sampling.block_length
    blocks, masks = math.ceil(reply / block) * _sequences_per_pass(request), (block + 1) / 2
    if grid := conventions.grid(prompt, block):
        canvas = grid.stop_of(prompt + reply - 1) - prompt  # The last block is decoded whole.
        count *= min(canvas / (reply + request.off_grid * block), 1)
        # A finished block is fed again to store its keys, unless the mode's passes store what they feed.
        stores_as_it_goes = sampling.mode in ("autoregressive", "self_speculation")
        fed_again = 0 if stores_as_it_goes else (canvas - block) * _sequences_per_pass(request)
        yield Passes(count, block + fed_again / count, masks, cached=prompt + reply / 2)
    elif sampling.cache == "none":
        yield Passes(count, length, masks)
    else:  # Each block opens with a pass of the whole sequence.
        window = block if sampling.cache == "dual" else (reply + block) / 2 + len(request.suffix)
        yield Passes(blocks, length, block)
        yield Passes(count - blocks, window, masks, cached=length - window)


def _passes_of_likelihoods(requests: list[Likelihood], conventions: Conventions) -> Iterator[Passes]:
    """A document's choices share a pass wherever the mask hides all that differs between them."""
    passes: dict[tuple[Tokens, Tokens], Passes] = {}  # By the text before the masked block, and that block.
    in_view = int(conventions.causal_context)  # Such a model scores a block's first token without masking it.
    for request in requests:
        sequences = _sequences_per_pass(request)
        for prompt, answer, suffix in request.spans:
            grid, known, start = conventions.grid(len(prompt), request.block_length), prompt + answer, len(prompt)
            while start < len(known):
                stop = grid.stop_of(start) if grid else len(known)  # Under full attention, the answer is one block.
                before, block = known[: start + in_view], known[start + in_view : stop]
                tokens, cached = (grid.length, start) if grid else (len(known) + len(suffix), 0)
                masks = plan_masks(len(block), request.mc_num, np.random.default_rng(request.seed))
                for mask, scored in masks.items():
                    masked = tuple(-1 if position in mask else token for position, token in enumerate(block))
                    passes[before, masked] = Passes(sequences, tokens, len(scored), cached)
                if grid and stop < len(known):  # The block is also fed unmasked, to store its keys.
                    passes[before, block] = Passes(sequences, tokens, in_view, cached)
                start = stop
    yield from passes.values()


def _prompt_of(document: Document) -> Tokens:
    request = next(iter(document.requests.values()))
    return request.prompt if isinstance(request, Generation) else request.spans[0].prompt if request.spans else ()


def _sequences_per_pass(request: Request) -> int:
    """Guidance feeds every sequence a second time, with its prompt masked."""
    return 2 if (request.sampling if isinstance(request, Generation) else request).cfg_scale else 1


class RandomNetwork:
    """The size of a checkpoint's network, and a copy of a few of its layers with random weights."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self.checkpoint, self._placement = checkpoint, replace(placement, devices=placement.devices[:1])
        self._skeleton: Any
        if shape := checkpoint.architecture:
            self._skeleton, self.layers, self.vocabulary = build_skeleton(shape), shape.layers, shape.vocabulary
        else:
            from dllm_runner.models.pretrained import build_pretrained_skeleton  # Imports transformers, which is slow.

            self._skeleton = build_pretrained_skeleton(checkpoint)
            self.layers = self._skeleton.config.num_hidden_layers
            self.vocabulary = len(self._skeleton.get_input_embeddings().weight)
        self.timed_layers = min(self.layers, _TIMED_LAYERS[placement.devices[0].type])

    def weight_bytes(self, dtype: torch.dtype, in_4bit: bool) -> int:
        """The size of the whole network's weights."""
        total = sum(weight.numel() for weight in self._skeleton.parameters())
        linear = (layer for layer in self._skeleton.modules() if isinstance(layer, nn.Linear))
        quantised = sum(layer.weight.numel() for layer in linear if in_4bit and layer.out_features != self.vocabulary)
        return round((total - quantised) * dtype.itemsize + quantised * _NF4_BYTES)

    def loaded_bytes(self) -> int:
        """The memory that the weights take once they are loaded."""
        placement = self._placement
        # transformers keeps the file mapped, beside the copy of the weights that is laid out for the CPU.
        is_held_twice = not self.checkpoint.architecture and placement.devices[0].type == "cpu"
        copies = 2 if is_held_twice and placement.dtype == torch.float32 else 1
        return copies * self.weight_bytes(placement.dtype, placement.load_in_4bit)

    def build(self) -> Denoiser:
        placement, (device,) = self._placement, self._placement.devices
        if placement.eight_bits:
            check_products(placement.eight_bits, device, placement.dtype)
        if not (shape := self.checkpoint.architecture):
            from accelerate import init_empty_weights  # Slow to import.

            config = deepcopy(self._skeleton.config)
            config.num_hidden_layers = self.timed_layers
            with init_empty_weights(include_buffers=False):  # A class's own initialisation can take half a minute.
                network = type(self._skeleton)(config)
            network.load_state_dict(dict(_random_weights(network, device, tied=False)), strict=False, assign=True)
            network.to(device, placement.dtype).eval().requires_grad_(False)
            prepare_products(network, placement)
            return make_denoiser(network, self.checkpoint)
        rows = min(shape.vocabulary, _MOST_HEAD_WEIGHTS // shape.width) if device.type == "cpu" else shape.vocabulary
        routing = shape.routing and replace(shape.routing, dense_layers=0)  # Nearly all such layers have experts.
        shape = replace(shape, layers=self.timed_layers, vocabulary=rows, routing=routing)
        network = fill_network(shape, _random_weights(build_skeleton(shape), device), placement)
        prepare_products(network, placement)
        return layered_denoiser(network, shape)


def _random_weights(skeleton: nn.Module, device: torch.device, *, tied: bool = True) -> Iterator[tuple[str, Tensor]]:
    values = 0.02 * torch.randn(_RANDOM_VALUES, generator=torch.Generator().manual_seed(0))
    values = values.to(device, torch.bfloat16)
    for name, slot in skeleton.named_parameters(remove_duplicate=tied):
        weight = values.repeat(math.ceil(slot.numel() / _RANDOM_VALUES))[: slot.numel()].view(slot.shape)
        yield name, weight + 1 if slot.ndim == 1 and name.endswith("weight") else weight


class CostMeter:
    """Times a typical batch of each kind of pass on the random layers, and scales that to the model and the run."""

    def __init__(
        self, network: RandomNetwork, batch_size: int | None, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._network, self._denoiser, self._clock = network, network.build(), clock
        self._conventions = network.checkpoint.conventions(network.vocabulary)
        self._budget = Budget.measure(self._denoiser, batch_size)
        self._head_scale = network.vocabulary / self._denoiser.vocabulary
        self._logit_rows = max(int(self._budget.logit_rows / self._head_scale), 1)  # In one call of the whole head.

    def estimate(self, tasks: Sequence[PreparedTask]) -> Estimate:
        """Estimates several tasks from one measurement, so they should be alike, as the tasks of a group are."""
        requests = [request for task in tasks for doc in task.documents for request in doc.requests.values()]
        # A reply needs its passes one after another, whereas all the passes of a likelihood can share a batch.
        at_once = sum(_sequences_per_pass(r) if isinstance(r, Generation) else r.most_passes for r in requests)
        seconds, working, cache = 0.0, 0.0, 0.0
        for passes in count_passes(tasks, self._conventions):
            most = min(at_once, passes.number, self._budget.sequences, self._budget.tokens / passes.tokens)
            batch = max(int(min(most, _MOST_CACHED_REQUESTS) if passes.cached else most), 1)
            seconds += passes.number * (self._seconds_of_batch(passes, batch) / batch + _HOST_SECONDS_PER_PASS)
            tokens = max(batch * passes.tokens, *(request.length for request in requests))
            logits = min(batch * passes.rows, self._logit_rows) * self._network.vocabulary
            working = max(working, tokens * self._denoiser.working_bytes_per_token + logits * _BYTES_PER_LOGIT)
            if passes.cached:
                position_bytes = self._denoiser.new_cache(1, "meta")[0].nbytes * self._network.layers
                cache = batch * (passes.cached + passes.tokens) * position_bytes
        return Estimate(seconds, seconds * self._least_share(requests), round(working), round(cache))

    @torch.no_grad()
    def _seconds_of_batch(self, passes: Passes, batch: int) -> float:
        denoiser, checkpoint, fed = self._denoiser, self._network.checkpoint, max(round(passes.tokens), 1)
        block = checkpoint.family.block_length if checkpoint.family.block_causal else 1
        cached = block * math.ceil(passes.cached / block)  # The prefix cache holds whole blocks.
        ids = np.random.default_rng(0).integers(denoiser.vocabulary, size=(batch, fed))  # Experts need varied tokens.
        # Every row is asked for, so that the last of these few layers does as much work as the others.
        feeds = [Feed(tuple(tokens), list(range(fed))) for tokens in ids.tolist()]
        cache = None
        if cached:
            length = cached + fed
            grid = BlockGrid(block, 0) if checkpoint.family.block_causal else None
            slots = (range(number * length, (number + 1) * length) for number in range(batch))
            feeds = [feed._replace(start=cached, slot=slot, grid=grid) for feed, slot in zip(feeds, slots, strict=True)]
            cache = [layer.zero_() for layer in denoiser.new_cache(batch * length)]
        layer = self._timed(lambda: denoiser.encode(feeds, cache)) / self._network.timed_layers
        skipped = _SKIPPED_IN_LAST_LAYER * (1 - passes.rows / passes.tokens) if checkpoint.architecture else 0
        body = layer * (self._network.layers - skipped)

        rows = batch * passes.rows
        chunk = max(min(round(rows), self._logit_rows), 1)
        hidden = denoiser.encode([Feed((1,), [0] * chunk)])
        head = self._timed(lambda: denoiser.logits(hidden).float().softmax(-1)) * self._head_scale
        return body + head * rows / chunk

    def _timed(self, work: Callable[[], Tensor]) -> float:
        """The first call with a new shape may prepare its kernels, so a short call is repeated."""
        times: list[float] = []
        while len(times) < _MOST_REPEATS and (sum(times) < _SECONDS_TO_REPEAT or self._denoiser.device.type != "cpu"):
            began = self._clock()
            work()[:1].cpu()  # Waits for a GPU.
            times.append(self._clock() - began)
        return min(times)

    def _least_share(self, requests: list[Request]) -> float:
        """The share of the work that is left if every reply that may end early does so in its first pass."""

        def may_end_early(request: Request) -> bool:
            return isinstance(request, Generation) and bool(
                self._conventions.end_ids or request.stops or request.sampling.adaptive or request.sampling.sampler
            )

        least = sum(request.length * (1 if may_end_early(request) else request.most_passes) for request in requests)
        return least / max(sum(request.length * request.most_passes for request in requests), 1)
