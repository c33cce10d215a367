"""The engine for a model whose noise is random tokens. Its passes take logits as well as tokens, so it has its own."""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator

import torch

from dllm_runner.answers import Answer, Cost, Trace
from dllm_runner.diffusion.uniform import UniformBlock
from dllm_runner.engine.memory import is_out_of_memory
from dllm_runner.engine.replies import ReplyReader
from dllm_runner.engine.requests import Generation, Request
from dllm_runner.engine.runner import Group, Update
from dllm_runner.engine.turns import model_turn
from dllm_runner.errors import Stopped, UserError
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.models.encoder_decoder import EncoderDecoder, Noisy
from dllm_runner.models.placement import dtype_name, free_bytes

_MOST_REQUESTS = 16


class _Job:
    def __init__(self, request: Generation, denoiser: EncoderDecoder, checkpoint: Checkpoint) -> None:
        self.request, self.cost, self.trace = request, Cost(), Trace.masked(0)
        self._denoiser, self._tokenizer, family = denoiser, checkpoint.tokenizer, checkpoint.family
        self._end_ids = checkpoint.conventions(denoiser.vocabulary).end_ids
        self._reader = ReplyReader(self._tokenizer, self._end_ids, family.end_of_turn, request.stops)
        self._opening, self._closing = map(self._tokenizer.backend.token_to_id, family.thought)
        self._generator = torch.Generator(denoiser.device).manual_seed(request.seed)
        self.reply: list[int] = []
        self._prefix, self._unread = None, request.prompt
        self.block = UniformBlock(request.sampling, denoiser.vocabulary, self._generator)

    def noisy(self) -> Noisy:
        if self._unread:
            self._prefix = self._denoiser.read(self._unread, self._prefix)
            self.cost.tokens_fed, self._unread = self.cost.tokens_fed + len(self._unread), ()
        last = self.block.tempered
        return Noisy(self._prefix, self.block.tokens, last if last is None else last.to(self._denoiser.dtype))

    def accept(self, logits: torch.Tensor) -> Answer | None:
        self.cost.forward_passes += 1
        self.cost.tokens_fed += len(logits)
        if not self.block.step(logits):
            return None
        block, longest = self.block, self.request.sampling.max_new_tokens
        self._unread = tuple(block.guess.tolist())
        self.reply += self._unread
        self.trace.steps.extend((self.cost.forward_passes - 1 - block.unchanged_for).tolist())
        self.trace.confidences.extend(round(confidence, 4) for confidence in block.confidences.tolist())
        spoken = list(self._without_thoughts(self.reply[:longest]))
        if len(self.reply) < longest and not self._reader.is_settled(spoken):
            self.block = UniformBlock(self.request.sampling, self._denoiser.vocabulary, self._generator)
            return None
        text, finish_reason = self._reader.read(spoken)
        self.cost.reply_tokens = len(self._tokenizer.encode(text))
        self.trace.tokens.extend(self.reply)
        self.trace.pieces.extend(self._tokenizer.pieces(self.reply))
        return Answer(finish_reason, self.cost, text=text, trace=self.trace)

    def _without_thoughts(self, tokens: list[int]) -> Iterator[int]:
        """By their tokens, since decoding would drop those and leave the words."""
        marks = [token for token in self.request.prompt if token in (self._opening, self._closing)]
        is_thinking = marks[-1:] == [self._opening]
        for token in tokens:
            is_thinking |= token == self._opening
            if not is_thinking or token in self._end_ids:
                yield token
            is_thinking &= token != self._closing


class UniformEngine:
    def __init__(self, denoiser: EncoderDecoder, checkpoint: Checkpoint, batch_size: int | None) -> None:
        self.denoiser, self._checkpoint = denoiser, checkpoint
        each = denoiser.working_bytes_per_token * checkpoint.family.block_length
        self._most = min(batch_size or _MOST_REQUESTS, max(min(map(free_bytes, denoiser.devices)) // 2 // each, 1))

    def run(self, groups: Iterable[Group], cancel: threading.Event | None = None) -> Generator[Update, None, None]:
        waiting: deque[tuple[str, Request]] = deque()
        jobs: dict[str, _Job] = {}
        group: Group | None = {}
        groups = iter(groups)
        while group is not None or waiting or jobs:
            if cancel and cancel.is_set():
                raise Stopped
            while len(waiting) + len(jobs) < self._most and (group := next(groups, None)):
                waiting.extend(group.items())
            while waiting and len(jobs) < self._most:
                key, request = waiting.popleft()
                assert isinstance(request, Generation)
                jobs[key] = _Job(request, self.denoiser, self._checkpoint)
            try:
                with model_turn():
                    finished = self._run_pass(jobs) if jobs else {}
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if len(jobs) == 1:
                    raise UserError(
                        f"One request runs out of memory on {self.denoiser.device}. Shorten it with --num-fewshot or "
                        "--max-length, or use more GPUs with --model-parallel."
                    ) from error
                # A step may have been cut short. Each has its own seed, so it comes to the same reply again.
                waiting.extendleft((key, job.request) for key, job in reversed(jobs.items()))
                self._most, jobs = len(jobs) // 2, {}
                continue
            jobs = {key: job for key, job in jobs.items() if key not in finished}
            progress = {key: len(job.reply) / job.request.sampling.max_new_tokens for key, job in jobs.items()}
            guesses = {key: (*job.reply, *job.block.guess.tolist()) for key, job in jobs.items() if job.request.watched}
            yield Update(finished, progress, guesses)

    @torch.no_grad()
    def _run_pass(self, jobs: dict[str, _Job]) -> dict[str, Answer]:
        started, length = time.perf_counter(), len(next(iter(jobs.values())).block.tokens)
        batch = {key: job for key, job in jobs.items() if len(job.block.tokens) == length}
        hidden, answers = self.denoiser.denoise([job.noisy() for job in batch.values()]), {}
        if not hidden.isfinite().all():
            raise UserError(
                f"The model's logits are NaN or infinite in {dtype_name(self.denoiser.dtype)}. Try another --dtype."
            )
        with self.denoiser.float32_head(at_any_cost=False):
            for (key, job), states in zip(batch.items(), hidden, strict=True):
                answers[key] = job.accept(self.denoiser.logits(states))
        for job in batch.values():
            job.cost.seconds += (time.perf_counter() - started) / len(batch)
        return {key: answer for key, answer in answers.items() if answer}
