"""From the harness's text to the engine's requests: what the model sees."""

import json
from dataclasses import fields, replace
from functools import lru_cache
from typing import Any, NamedTuple

import xxhash

from dllm_runner.diffusion.likelihood import Span
from dllm_runner.diffusion.queries import Tokens
from dllm_runner.engine.requests import Generation, Likelihood, Request
from dllm_runner.errors import UserError
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.options import MAX_PROMPT_CHARACTERS, Options
from dllm_runner.prompts.settings import (
    DEFAULT_MC_NUM,
    TaskSettings,
    likelihood_block_length,
    likelihood_guidance,
    sampling_of,
)
from dllm_runner.samplers.loading import load_sampler
from dllm_runner.thinking import is_marker

_LONGEST_WINDOW = 1024
_TAIL_CHARACTERS, _TAIL_TOKENS = 160, 6


class Origin(NamedTuple):
    """Where a request comes from. Its randomness follows from this, and from nothing else in the run."""

    task: str | None
    doc_id: int | None
    repeat: int


class Encoded(NamedTuple):
    request: Request
    truncated: bool


class Encoder:
    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        self._checkpoint, self._options, self._family = checkpoint, options, checkpoint.family
        self._encode = checkpoint.tokenizer.encode
        token = options.think_end_token
        if token and (token.isdigit() or (token in checkpoint.tokenizer.special_ids and not is_marker(token))):
            raise UserError(
                f"think_end_token {token} is an id or a special token, which no reply's text holds. "
                "Give the text that ends the thinking."
            )
        self._encode_context = lru_cache(maxsize=4)(self._encode)  # A question's choices come in a row.
        self.options_for = TaskSettings(options, self._family)
        self.sampler = load_sampler(options.sampler) if options.sampler else None

    def encode(self, kind: str, arguments: tuple[Any, ...], origin: Origin, *, chat: bool, greedy: bool) -> Encoded:
        """`chat` says that the prompt has been rendered by the chat template, which brings its own special tokens."""
        if (length := sum(len(part) for part in arguments if isinstance(part, str))) > MAX_PROMPT_CHARACTERS:
            raise UserError(
                f"The prompt of document {origin.doc_id} has {length:,} characters, and the limit is "
                f"{MAX_PROMPT_CHARACTERS:,}. Split or shorten it."
            )
        if kind == "generate_until":
            return self._generation(arguments[0], arguments[1], origin, chat)
        if self._family.schedule == "uniform":
            raise UserError(
                f"It scores likelihoods, and {self._family.name} models have none. Use a task with written answers, "
                "such as mmlu_letter, hellaswag_letter or arc_challenge_letter."
            )
        if kind == "loglikelihood_rolling":
            return Encoded(self._likelihood(self._windows(arguments[0]), origin, arguments[0], False), False)
        span, truncated = self._span(arguments[0], arguments[1], chat and bool(arguments[0]))
        return Encoded(self._likelihood((span,), origin, arguments[0], greedy), truncated)

    def _generation(self, text: str, task_arguments: dict[str, Any], origin: Origin, chat: bool) -> Encoded:
        options = self.options_for(task_arguments)
        sampling = sampling_of(options, self._family)
        if self.sampler:
            sampling = replace(sampling, sampler_digest=self.sampler.digest)
            self.sampler.check(sampling)
        suffix = self._encode(task_arguments.get("suffix") or "") + self._closing(chat)
        if suffix and self._family.block_causal:
            raise UserError(f"A {self._family.name} model cannot see text after its reply, so it cannot fill a gap.")
        room = self._checkpoint.max_length - sampling.max_new_tokens - len(suffix)
        is_bare = task_arguments.get("add_bos_token") is False and self._family.opening == "bos"  # [CLS] stays.
        prompt = self._open(self._encode_context(text), chat or is_bare)
        if room < min(len(prompt), 2):
            raise UserError(
                f"A reply of {sampling.max_new_tokens} tokens leaves no room for the prompt in the model's "
                f"{self._checkpoint.max_length}. Lower --max-new-tokens."
            )
        request = Generation(
            prompt=self._cut(prompt, room),
            suffix=suffix,
            sampling=sampling,
            # Thinking is full of stop strings. They are then applied to what follows it, by `without_thinking`.
            stops=() if options.think_end_token else options.until or (),
            seed=self._seed(*origin, text),
            off_grid=self._family.block_causal == "sequence",
            sampler_source=self._options.sampler,
            origin=f"document {origin.doc_id} of {origin.task}"
            if origin.task
            else f"the prompt that ends {text[-40:]!r}",
        )
        return Encoded(request, len(prompt) > room)

    def _likelihood(self, spans: tuple[Span, ...], origin: Origin, context: str, greedy: bool) -> Likelihood:
        return Likelihood(
            spans=spans,
            mc_num=self._options.mc_num or DEFAULT_MC_NUM,
            cfg_scale=likelihood_guidance(self._options, self._family),
            check_greedy=greedy,
            block_length=likelihood_block_length(self._options, self._family),
            # The same for all the choices of a document, even where their contexts differ.
            seed=self._seed(*origin, context if origin.doc_id is None else None),
        )

    def _span(self, context: str, continuation: str, chat: bool) -> tuple[Span, bool]:
        if not chat:
            stripped = context.rstrip()
            context, continuation = stripped, context[len(stripped) :] + continuation
        context_ids = self._encode_context(context)
        # With no tokens to score, a blank choice would be certain, and always win.
        answer = self._answer(context, context_ids, continuation) or blank_answer(self._checkpoint)
        suffix = self._checkpoint.special(self._family.likelihood_closing) + self._closing(chat)
        if self._options.first_token_score:
            answer, suffix = answer[:1], answer[1:] + (suffix or blank_answer(self._checkpoint))
        prompt = self._open(context_ids, chat)
        room = self._checkpoint.max_length - len(answer) - len(suffix)
        if room < min(len(prompt), 1):
            raise UserError(
                f"An answer of {len(answer)} tokens does not fit in the model's {self._checkpoint.max_length}. "
                "Raise --max-length if the model allows it, or leave this task out."
            )
        return Span(self._cut(prompt, room), answer, suffix), len(prompt) > room

    def _answer(self, context: str, context_ids: Tokens, continuation: str) -> Tokens:
        """The encoding of context plus answer, minus the context's."""
        tail = context[-_TAIL_CHARACTERS:]  # Tokenising is local, so the end of a long context decides as well.
        if self._encode_context(tail)[-_TAIL_TOKENS:] == context_ids[-_TAIL_TOKENS:]:
            context, context_ids = tail, self._encode_context(tail)
        whole = self._encode(context + continuation)
        if whole[: len(context_ids)] == context_ids:
            return whole[len(context_ids) :]
        # A token spans the boundary. Subtracting would drop the answer's start, and choices could come out the same.
        return self._encode(continuation)

    def _windows(self, text: str) -> tuple[Span, ...]:
        opening = self._open((), chat=False)
        suffix = self._checkpoint.special(self._family.likelihood_closing) + self._closing(chat=False)
        size = min(self._checkpoint.max_length, _LONGEST_WINDOW) - len(opening) - len(suffix)
        ids = self._encode(text)
        return tuple(Span(opening, ids[start : start + size], suffix) for start in range(0, len(ids), size))

    def _open(self, ids: Tokens, chat: bool) -> Tokens:
        opening = () if chat else self._checkpoint.special(self._family.opening)
        return ids if not opening or ids[:1] == opening else opening + ids

    def _closing(self, chat: bool) -> Tokens:
        return () if chat else self._checkpoint.special(self._family.closing)

    def _cut(self, prompt: Tokens, room: int) -> Tokens:
        """From the left, keeping an opening special token. A run shortens a prompt by its parts instead, if it can."""
        if len(prompt) <= room:
            return prompt
        kept = int(prompt[0] in self._checkpoint.tokenizer.special_ids.values())
        return prompt[:kept] + prompt[len(prompt) - room + kept :]

    def _seed(self, *parts: object) -> int:
        return xxhash.xxh3_64_intdigest(json.dumps([self._options.seed or 0, *parts]).encode())


def blank_answer(checkpoint: Checkpoint) -> Tokens:
    """What a model says when it says nothing."""
    return checkpoint.special(*checkpoint.family.eos)[:1]


def request_key(request: Request, origin: Origin, index: int) -> str:
    """A digest of all that decides a request's answer, given the model. Saved journals depend on its exact form."""
    content: list[object]
    if isinstance(request, Generation):
        # Without the defaults, so that a new control does not change the keys of runs that never used it.
        sampling = {
            field.name: value
            for field in fields(request.sampling)
            if (value := getattr(request.sampling, field.name)) != field.default
        }
        content = [request.prompt, request.suffix, sampling, request.stops]
    else:
        content = [request.spans, request.mc_num, request.cfg_scale, request.check_greedy]
        content += [request.block_length] if request.block_length else []
    return xxhash.xxh3_128_hexdigest(json.dumps([origin, index, request.seed, content], sort_keys=True).encode())
