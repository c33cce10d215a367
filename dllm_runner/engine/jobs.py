"""A request in flight: its stepper, the readings it waits for, and what it has cost."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch

from dllm_runner.diffusion.canvas import Canvas
from dllm_runner.diffusion.decoding import Decoding
from dllm_runner.diffusion.likelihood import Estimator
from dllm_runner.diffusion.queries import Conventions, Query, Reading, Shortlists, Stepper
from dllm_runner.engine.replies import ReplyReader
from dllm_runner.engine.requests import Generation, Request
from dllm_runner.models.tokenizer import Tokenizer
from dllm_runner.results.answers import Answer, Cost, Trace
from dllm_runner.samplers.loading import Sampler, recall_sampler
from dllm_runner.samplers.plain import plain
from dllm_runner.samplers.running import SamplerDecoding


class Job:
    def __init__(
        self, key: str, request: Request, stepper: Stepper, answer: Callable[[Cost], Answer], slot: range | None
    ) -> None:
        self.key, self.request, self.slot, self.cost = key, request, slot, Cost()
        self._stepper, self._answer, self._steps = stepper, answer, stepper.steps()
        self.last_length = 0  # The length of its latest block-causal query.
        self.watched: Canvas | None = None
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

    def answer(self) -> Answer:
        return self._answer(self.cost)


class JobFactory:
    """Makes a job of each request: a stepper, and a function that builds the answer once the stepper is done."""

    def __init__(
        self, tokenizer: Tokenizer, conventions: Conventions, end_markers: tuple[str, ...], device: torch.device
    ) -> None:
        self.conventions, self._tokenizer, self._device = conventions, tokenizer, device
        self._reader_for = lru_cache(maxsize=64)(partial(ReplyReader, tokenizer, conventions.end_ids, end_markers))

    def start(self, key: str, request: Request, slot: range | None) -> Job:
        if isinstance(request, Generation):
            return self._start_generation(key, request, slot)
        estimator = Estimator(
            request.spans,
            self.conventions,
            mc_num=request.mc_num,
            cfg_scale=request.cfg_scale,
            check_greedy=request.check_greedy,
            seed=request.seed,
            block_length=request.block_length,
        )
        return Job(key, request, estimator, partial(self._likelihood, estimator), slot)

    def _start_generation(self, key: str, request: Generation, slot: range | None) -> Job:
        reader, sampling = self._reader_for(request.stops), request.sampling
        canvas = Canvas(
            request.prompt or self.conventions.empty_prompt,
            request.suffix,
            sampling,
            self.conventions,
            request.seed,
            self._tokenizer,
            reader.is_settled,
            request.watched,
        )
        sampler = None
        if sampling.sampler:
            sampler = recall_sampler(request.sampler_source or sampling.sampler, sampling.sampler_digest)
            decoding: Decoding = SamplerDecoding(canvas, sampler, request.seed, self._device, request.origin)
        else:
            decoding = Decoding(canvas, plain(canvas))
        job = Job(key, request, decoding, partial(self._reply, canvas, reader, sampler), slot)
        job.watched = canvas if request.watched else None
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
