"""A request in flight: its stepper, the readings it waits for, and what it has cost."""

from collections.abc import Callable
from functools import lru_cache, partial

from dllm_runner.answers import Answer, Cost, Trace
from dllm_runner.diffusion.likelihood import Estimator
from dllm_runner.diffusion.queries import Conventions, Query, Reading, Stepper
from dllm_runner.diffusion.sampler import Sampler
from dllm_runner.engine.replies import ReplyReader
from dllm_runner.engine.requests import Generation, Request
from dllm_runner.models.tokenizer import Tokenizer


class Job:
    def __init__(
        self, key: str, request: Request, stepper: Stepper, answer: Callable[[Cost], Answer], slot: range | None
    ) -> None:
        self.key, self.request, self.slot, self.cost = key, request, slot, Cost()
        self._stepper, self._answer, self._steps = stepper, answer, stepper.steps()
        self._readings: dict[int, Reading] = {}
        self.queries: list[Query] = next(self._steps, [])  # Empty once the request is done.

    @property
    def progress(self) -> float:
        return self._stepper.progress(len(self._readings) / len(self.queries))

    def accept(self, index: int, reading: Reading) -> bool:
        """Take the reading for one query. When it was the last, step on to the next queries and return True."""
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
    """Gives a request its stepper, and reads the answer off the stepper when it is done."""

    def __init__(self, tokenizer: Tokenizer, conventions: Conventions, end_markers: tuple[str, ...]) -> None:
        self.conventions, self._tokenizer = conventions, tokenizer
        self._reader_for = lru_cache(maxsize=64)(partial(ReplyReader, tokenizer, conventions.end_ids, end_markers))

    def start(self, key: str, request: Request, slot: range | None) -> Job:
        if isinstance(request, Generation):
            reader = self._reader_for(request.stops)
            sampler = Sampler(
                request.prompt, request.suffix, request.sampling, self.conventions, request.seed, reader.is_settled
            )
            return Job(key, request, sampler, partial(self._reply, sampler, reader), slot)
        estimator = Estimator(
            request.spans,
            self.conventions,
            mc_num=request.mc_num,
            cfg_scale=request.cfg_scale,
            check_greedy=request.check_greedy,
            seed=request.seed,
        )
        return Job(key, request, estimator, partial(self._likelihood, estimator), slot)

    def _reply(self, sampler: Sampler, reader: ReplyReader, cost: Cost) -> Answer:
        text, finish_reason = reader.read(sampler.canvas[: sampler.unbroken])
        cost.reply_tokens = len(self._tokenizer.encode(text))
        trace = Trace.masked(len(sampler.canvas))
        positions = sorted(sampler.commits)
        pieces = self._tokenizer.pieces([sampler.canvas[position] for position in positions])
        for position, piece in zip(positions, pieces, strict=True):
            step, confidence = sampler.commits[position]
            trace.tokens[position], trace.pieces[position] = sampler.canvas[position], piece
            trace.steps[position], trace.confidences[position] = step, round(confidence, 4)
        return Answer(finish_reason, cost, text=text, trace=trace)

    @staticmethod
    def _likelihood(estimator: Estimator, cost: Cost) -> Answer:
        return Answer(
            "exact" if estimator.exact else "estimated",
            cost,
            loglikelihood=estimator.loglikelihood,
            is_greedy=estimator.is_greedy,
        )
