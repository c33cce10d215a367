"""DiffusionGemma's sampler and engine.

Its noise is random tokens and not masks, and each pass also takes the previous pass's logits. So it has its own loop.
"""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator

import torch
from torch import Tensor

from dllm_runner.diffusion.sampling import Sampling
from dllm_runner.engine.replies import ReplyReader
from dllm_runner.engine.requests import Generation, Request
from dllm_runner.engine.runner import Group, Update
from dllm_runner.engine.turns import model_turn
from dllm_runner.errors import Stopped, UserError
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.models.encoder_decoder import EncoderDecoder, Noisy
from dllm_runner.models.placement import dtype_name, free_bytes, is_out_of_memory
from dllm_runner.results.answers import Answer, Cost, Trace
from dllm_runner.wording import flag

_MOST_REQUESTS = 16


class UniformBlock:
    """A block starts as random tokens. Each step keeps its most certain draws, and replaces the rest by random tokens.

    The random numbers are drawn in the same order as in transformers, so a seed gives the same reply as there.
    """

    def __init__(self, options: Sampling, vocabulary: int, generator: torch.Generator) -> None:
        self._options, self._vocabulary, self._generator = options, vocabulary, generator
        self.tokens = self._noise()  # The next pass's input.
        self.tempered: Tensor | None = None  # The previous pass's logits, divided by the temperature.
        self.guess = self.tokens  # What the block would be if it ended now.
        self.confidences = torch.zeros_like(self.tokens, dtype=torch.float32)
        self.unchanged_for = torch.zeros_like(self.tokens)  # For each position, a number of steps.
        self._steps_left = options.steps_per_block

    def step(self, logits: Tensor) -> bool:
        """Takes logits of [block, vocabulary] in float32. Returns whether the block is done."""
        options = self._options
        assert options.t_min is not None and options.t_max is not None
        assert options.entropy_bound is not None and options.confidence_threshold is not None
        share = torch.tensor(self._steps_left, dtype=torch.float32) / options.steps_per_block
        tempered = logits / (options.t_min + (options.t_max - options.t_min) * share)
        probabilities = tempered.softmax(-1)
        drawn = torch.multinomial(probabilities, 1, generator=self._generator)[:, 0]
        entropies, order = torch.special.entr(probabilities).sum(-1).sort()
        kept = torch.empty_like(order, dtype=torch.bool)
        kept[order] = entropies.cumsum(0) - entropies <= options.entropy_bound
        self.tokens = drawn.where(kept, self._noise())

        self.confidences, guess = probabilities.max(-1)
        self.unchanged_for = (self.unchanged_for + 1) * (guess == self.guess) * (self.tempered is not None)
        self.guess, self.tempered, self._steps_left = guess, tempered, self._steps_left - 1
        is_stable = self.unchanged_for.min() >= (options.stability_threshold or 0)
        return not self._steps_left or bool(is_stable & (entropies.mean() < options.confidence_threshold))

    def _noise(self) -> Tensor:
        size = (self._options.block_length,)
        return torch.randint(self._vocabulary, size, generator=self._generator, device=self._generator.device)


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

    def accept(self, logits: Tensor) -> Answer | None:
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
        """Drops thoughts by their special tokens. Decoding first would drop those tokens, and leave the thoughts."""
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
                        f"One request runs out of memory on {self.denoiser.device}. Shorten it with "
                        f"{flag('num_fewshot')} or {flag('max_length')}, or use more GPUs with "
                        f"{flag('model_parallel', True)}."
                    ) from error
                # A step may be half done, so the requests start again. Their seeds give them the same replies.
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
                f"The model's logits are NaN or infinite in {dtype_name(self.denoiser.dtype)}. "
                f"Try another {flag('dtype')}."
            )
        with self.denoiser.float32_head(at_any_cost=False):
            for (key, job), states in zip(batch.items(), hidden, strict=True):
                answers[key] = job.accept(self.denoiser.logits(states))
        for job in batch.values():
            job.cost.seconds += (time.perf_counter() - started) / len(batch)
        return {key: answer for key, answer in answers.items() if answer}
