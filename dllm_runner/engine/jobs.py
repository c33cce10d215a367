"""A request in flight: its stepper, the readings it waits for, and what it has cost."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from dllm_runner.diffusion.canvas import Canvas
from dllm_runner.diffusion.decoding import Decoding
from dllm_runner.diffusion.inside import Network
from dllm_runner.diffusion.likelihood import Estimator
from dllm_runner.diffusion.queries import Conventions, Query, Reading, Shortlists, Stepper
from dllm_runner.engine.replies import ReplyReader
from dllm_runner.engine.requests import Generation, Request
from dllm_runner.models.tokenizer import Tokenizer
from dllm_runner.results.answers import Answer, Cost, Trace
from dllm_runner.samplers.loading import Sampler, recall_sampler
from dllm_runner.samplers.plain import plain
from dllm_runner.samplers.running import SamplerDecoding


class Order(NamedTuple):
    """What one job is to answer: one request, or those samples of a group that are wanted."""

    request: Request
    members: dict[str, int]  # By the key of each wanted answer, its canvas's place in the group. 0 without a group.


def orders_for(requests: Mapping[str, Request]) -> Iterator[Order]:
    """The samples of a group become one order. All of the group is decoded, however few of its samples are wanted."""
    groups: dict[tuple[int, ...], list[Order]] = {}
    for key, request in requests.items():
        if not (isinstance(request, Generation) and request.group_seeds):
            yield Order(request, {key: 0})
            continue
        first = replace(request, seed=request.group_seeds[0], member=0)
        alike = groups.setdefault(request.group_seeds, [])
        if not (order := next((order for order in alike if order.request == first), None)):
            alike.append(order := Order(first, {}))
        order.members[key] = request.member
    yield from (order for alike in groups.values() for order in alike)


class Job:
    def __init__(
        self, order: Order, stepper: Stepper, answers: Sequence[Callable[[Cost], Answer]], slot: range | None
    ) -> None:
        """`answers` has a function for each canvas of a group, and otherwise one. The canvases share out `slot`."""
        self.order, self.request, self.slot = order, order.request, slot
        self.costs = [Cost() for _ in answers]
        share = len(slot or ()) // len(answers)
        self.slots = [slot and slot[member * share : (member + 1) * share] for member in range(len(answers))]
        self._stepper, self._answers, self._steps = stepper, answers, stepper.steps()
        self.last_lengths = [0] * len(answers)  # For each canvas, the length of its latest block-causal query.
        self.watched: Sequence[Canvas] = ()
        self._readings: dict[int, Reading | Shortlists | torch.Tensor] = {}
        self.queries: list[Query] = next(self._steps, [])  # Empty once the request is done.

    @property
    def progress(self) -> float:
        return self._stepper.progress(len(self._readings) / len(self.queries))

    def accept(self, index: int, reading: Reading | Shortlists | torch.Tensor) -> bool:
        """Takes one query's reading. Once every query has its reading, gets the next queries and returns True."""
        readings = [reading]
        if len(self.queries) > 1:
            self._readings[index] = reading
            if len(self._readings) < len(self.queries):
                return False
            readings, self._readings = [self._readings[index] for index in range(len(self.queries))], {}
        try:
            self.queries = self._steps.send(readings)
        except StopIteration:
            self.queries = []
        return True

    def answers(self) -> dict[str, Answer]:
        return {key: self._answers[member](self.costs[member]) for key, member in self.order.members.items()}


class JobFactory:
    """Makes a job of each order: a stepper, and the functions that build the answers once the stepper is done."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        conventions: Conventions,
        end_markers: tuple[str, ...],
        device: torch.device,
        network: Network | None = None,
    ) -> None:
        self.conventions, self._tokenizer, self._device, self._network = conventions, tokenizer, device, network
        self._reader_for = lru_cache(maxsize=64)(partial(ReplyReader, tokenizer, conventions.end_ids, end_markers))

    def slot_length(self, request: Generation) -> int:
        """The positions of cache that a request's job needs under full attention. 0 if it uses no cache."""
        is_cached = request.sampling.cache != "none" or ((sampler := _sampler_of(request)) and sampler.declared.cache)
        return request.cache_length * len(request.seeds) if is_cached else 0

    def start(self, order: Order, slot: range | None) -> Job:
        if isinstance(request := order.request, Generation):
            return self._start_generation(order, request, slot)
        estimator = Estimator(
            request.spans,
            replace(self.conventions, block_causal="sequence") if request.blocks_from_start else self.conventions,
            mc_num=request.mc_num,
            cfg_scale=request.cfg_scale,
            check_greedy=request.check_greedy,
            seed=request.seed,
            block_length=request.block_length,
        )
        return Job(order, estimator, [partial(self._likelihood, estimator)], slot)

    def canvases(self, request: Generation, sampler: Sampler | None) -> list[Canvas]:
        return [
            Canvas(
                request.prompt or self.conventions.empty_prompt,
                request.suffix,
                request.sampling,
                self.conventions,
                seed,
                self._tokenizer,
                self._reader_for(request.stops).is_settled,
                request.watched,
                self._network,
                has_cache=bool(sampler and sampler.declared.cache),
            )
            for seed in request.seeds
        ]

    def _start_generation(self, order: Order, request: Generation, slot: range | None) -> Job:
        reader, sampler = self._reader_for(request.stops), _sampler_of(request)
        canvases = self.canvases(request, sampler)
        if sampler:
            decoding: Decoding = SamplerDecoding(canvases, sampler, request.seed, self._device, request.origin)
        else:
            decoding = Decoding(canvases, plain(canvases[0]))
        job = Job(order, decoding, [partial(self._reply, canvas, reader, sampler) for canvas in canvases], slot)
        job.watched = canvases if request.watched else ()
        return job

    def _reply(self, canvas: Canvas, reader: ReplyReader, sampler: Sampler | None, cost: Cost) -> Answer:
        text, finish_reason = reader.read(list(canvas.tokens[: canvas.unbroken]))
        cost.reply_tokens = len(self._tokenizer.encode(text))
        if finish_reason == "length" and canvas.masks() and canvas.unbroken < canvas.options.max_new_tokens:
            finish_reason = "stop"  # Its sampler ended it.
        files = sampler.file_digests() if sampler else None
        return Answer(finish_reason, cost, text=text, trace=self._trace(canvas), sampler_files=files)

    def _trace(self, canvas: Canvas) -> Trace:
        def piece_of(token: int) -> str:
            return self._tokenizer.pieces([token])[0]

        tokens, positions, length = canvas.tokens, sorted(canvas.commits), len(canvas)
        if canvas.grid and positions:  # The model never saw the later blocks, and they may be many.
            length = min(canvas.grid.stop_of(len(canvas.prompt) + positions[-1]) - len(canvas.prompt), length)
        trace = Trace.masked(length)
        pieces = self._tokenizer.pieces([tokens[position] for position in positions])
        runners_up: list[list[list[Any]] | None] = [None] * length
        for position, piece in zip(positions, pieces, strict=True):
            step, confidence, others = canvas.commits[position]
            trace.tokens[position], trace.pieces[position] = tokens[position], piece
            trace.steps[position], trace.confidences[position] = step, confidence and round(confidence, 4)
            runners_up[position] = [[piece_of(token), round(probability, 4)] for token, probability in others]
        return replace(
            trace,
            runners_up=runners_up if canvas.keeps_runners_up else None,
            taken_back=[[position, piece_of(token), *steps] for position, token, *steps in canvas.taken_back] or None,
        )

    @staticmethod
    def _likelihood(estimator: Estimator, cost: Cost) -> Answer:
        return Answer(
            "exact" if estimator.exact else "estimated",
            cost,
            loglikelihood=estimator.loglikelihood,
            is_greedy=estimator.is_greedy,
        )


def _sampler_of(request: Generation) -> Sampler | None:
    name, digest = request.sampling.sampler, request.sampling.sampler_digest
    return recall_sampler(request.sampler_source or name, digest) if name else None
