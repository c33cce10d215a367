"""Encodes lm-eval's text into the engine's requests, with the special tokens that the model's family needs."""

import json
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import fields, replace
from functools import lru_cache
from typing import Any

import xxhash

from dllm_runner.diffusion.likelihood import Span
from dllm_runner.diffusion.queries import Tokens
from dllm_runner.diffusion.sampling import Sampling
from dllm_runner.engine.model import Encoded, PromptEncoder, RequestOrigin
from dllm_runner.engine.rehearsal import check_reach
from dllm_runner.engine.requests import Generation, Likelihood, Request
from dllm_runner.engine.task_settings import (
    DEFAULT_MC_NUM,
    TaskSettings,
    ignored_arguments,
    likelihood_block_length,
    likelihood_guidance,
    sampling_of,
)
from dllm_runner.errors import UserError
from dllm_runner.families.family import Special
from dllm_runner.families.thinking import is_marker
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.options import MAX_PROMPT_CHARACTERS, Options
from dllm_runner.options.declaring import Tuning
from dllm_runner.samplers.loading import load_sampler
from dllm_runner.tasks.prompts.prompt_guard import is_chatting, request_warnings
from dllm_runner.wording import flag

_LONGEST_WINDOW = 1024
_TAIL_CHARACTERS, _TAIL_TOKENS = 160, 6


class Encoder(PromptEncoder):
    def __init__(self, checkpoint: Checkpoint, options: Options, tuning: Tuning | None = None) -> None:
        """`tuning` takes the place of the checkpoint's own, which decides some warnings."""
        self._checkpoint, self._options, self._family, self._tuning = checkpoint, options, checkpoint.family, tuning
        self._encode = checkpoint.tokenizer.encode
        token = options.think_end_token
        if token and (token.isdigit() or (token in checkpoint.tokenizer.special_ids and not is_marker(token))):
            raise UserError(
                f"think_end_token {token} is an id or a special token, which no reply's text holds. "
                "Give the text that ends the thinking."
            )
        self._encode_context = lru_cache(maxsize=4)(self._encode)  # A question's choices share it.
        self.options_for = TaskSettings(options, self._family)
        self.sampler = load_sampler(options.sampler) if options.sampler else None
        self._group_seeds = lru_cache(maxsize=4)(self._seeds_of_repeats)  # A question's samples share them.
        self._rehearsed: list[Sampling] = []
        self._blocks_from_start = False

    def for_loss(self) -> "Encoder":
        encoder = copy(self)
        # dllm's BD3LM trainer counts blocks from the start of the sequence, and its sampler from the reply's start.
        encoder._blocks_from_start = self._family.block_causal == "reply"
        if self._tuning and self._tuning.has_bare_text:
            # With a logit shift, that trainer does add one token to predict the first from: BOS, or else the padding.
            first: Special = "bos" if self._checkpoint.special("bos") else "pad"
            opening = first if self._family.shift else None
            encoder._family = replace(self._family, opening=opening, closing=None, likelihood_closing=None)
        return encoder

    def encode(
        self,
        kind: str,
        arguments: tuple[Any, ...],
        origin: RequestOrigin,
        *,
        chat: bool,
        greedy: bool,
        repeats: int = 1,
    ) -> Encoded:
        if (length := sum(len(part) for part in arguments if isinstance(part, str))) > MAX_PROMPT_CHARACTERS:
            raise UserError(
                f"The prompt of document {origin.doc_id} has {length:,} characters, and the limit is "
                f"{MAX_PROMPT_CHARACTERS:,}. Split or shorten it."
            )
        if kind == "generate_until":
            return self._generation(arguments[0], arguments[1], origin, chat, repeats)
        if self._family.schedule == "uniform":
            raise UserError(
                f"The task needs likelihoods, and {self._family.name} models give none. Use one with written answers, "
                "such as mmlu_letter, hellaswag_letter or arc_challenge_letter."
            )
        if kind == "loglikelihood_rolling":
            return Encoded(self._likelihood(self._windows(arguments[0]), origin, arguments[0], False), False)
        span, truncated = self._span(arguments[0], arguments[1], chat and bool(arguments[0]))
        return Encoded(self._likelihood((span,), origin, arguments[0], greedy), truncated)

    def key(self, request: Request, origin: RequestOrigin, index: int) -> str:
        content: list[object]
        if isinstance(request, Generation):
            # Default values are left out, so that a new option does not change the keys of runs that never used it.
            sampling = {
                field.name: value
                for field in fields(request.sampling)
                if (value := getattr(request.sampling, field.name)) != field.default
            }
            content = [request.prompt, request.suffix, sampling, request.stops]
            content += [len(request.group_seeds)] if request.group_seeds else []
        else:
            content = [request.spans, request.mc_num, request.cfg_scale, request.check_greedy]
            content += [request.block_length] if request.block_length else []
            content += ["blocks from start"] if request.blocks_from_start else []
        return xxhash.xxh3_128_hexdigest(json.dumps([origin, index, request.seed, content], sort_keys=True).encode())

    def varies(self, request: Request) -> bool:
        return isinstance(request, Generation) and request.sampling.varies

    def warnings(
        self, task: str, documents: Sequence[Sequence[Request]], arguments: Mapping[str, Any]
    ) -> Iterator[str]:
        is_chat = is_chatting(self._tuning or self._checkpoint.tuning, chat=bool(self._options.apply_chat_template))
        requests = [request for document in documents for request in document]
        yield from request_warnings(task, requests, self._family, is_chat=is_chat)
        if ignored := ignored_arguments(arguments):
            yield f"{task}: its generation arguments {', '.join(ignored)} do not apply to a diffusion model."
        if blank := sum(map(self._has_blank_answer, documents)):
            yield f"{task}: {blank} documents have a blank answer or choice, which is scored as the end token."

    def _has_blank_answer(self, requests: Sequence[Request]) -> bool:
        spans = (span for request in requests if isinstance(request, Likelihood) for span in request.spans)
        return blank_answer(self._checkpoint) in (span.answer for span in spans)

    def _generation(
        self, text: str, task_arguments: dict[str, Any], origin: RequestOrigin, chat: bool, repeats: int
    ) -> Encoded:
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
                f"{self._checkpoint.max_length}. Lower {flag('max_new_tokens')}."
            )
        request = Generation(
            prompt=self._cut(prompt, room),
            suffix=suffix,
            sampling=sampling,
            # Stop strings would cut the thinking short. `without_thinking` applies them to the text after it.
            stops=() if options.think_end_token else options.until or (),
            seed=self._seed(*origin, text),
            off_grid=self._family.block_causal == "sequence",
            sampler_source=self._options.sampler,
            origin=f"document {origin.doc_id} of {origin.task}"
            if origin.task
            else f"the prompt that ends {text[-40:]!r}",
        )
        if self.sampler and self.sampler.declared.group:
            seeds = self._group_seeds(origin._replace(repeat=0), text, repeats)
            request = replace(request, group_seeds=seeds, member=origin.repeat)
        if self.sampler and sampling not in self._rehearsed:
            check_reach(self.sampler, request, self._checkpoint)
            self._rehearsed.append(sampling)
        return Encoded(request, len(prompt) > room)

    def _seeds_of_repeats(self, origin: RequestOrigin, text: str, repeats: int) -> tuple[int, ...]:
        return tuple(self._seed(*origin._replace(repeat=repeat), text) for repeat in range(repeats))

    def _likelihood(self, spans: tuple[Span, ...], origin: RequestOrigin, context: str, greedy: bool) -> Likelihood:
        return Likelihood(
            spans=spans,
            mc_num=self._options.mc_num or DEFAULT_MC_NUM,
            cfg_scale=likelihood_guidance(self._options, self._family),
            check_greedy=greedy,
            block_length=likelihood_block_length(self._options, self._family),
            blocks_from_start=self._blocks_from_start,
            # All the choices of a document get one seed, even where their contexts differ.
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
                f"Raise {flag('max_length')} if the model allows it, or leave this task out."
            )
        return Span(self._cut(prompt, room), answer, suffix), len(prompt) > room

    def _answer(self, context: str, context_ids: Tokens, continuation: str) -> Tokens:
        """The answer's tokens: those of the context and the answer together, less those of the context."""
        tail = context[-_TAIL_CHARACTERS:]  # Tokenising is local, so the end of a long context is enough.
        if self._encode_context(tail)[-_TAIL_TOKENS:] == context_ids[-_TAIL_TOKENS:]:
            context, context_ids = tail, self._encode_context(tail)
        whole = self._encode(context + continuation)
        if whole[: len(context_ids)] == context_ids:
            return whole[len(context_ids) :]
        # One token spans the boundary. Subtracting would drop the answer's start, and could make two choices equal.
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
        """Cuts from the left, but keeps an opening special token. Where it can, a run drops whole examples instead."""
        if len(prompt) <= room:
            return prompt
        kept = int(prompt[0] in self._checkpoint.tokenizer.special_ids.values())
        return prompt[:kept] + prompt[len(prompt) - room + kept :]

    def _seed(self, *parts: object) -> int:
        return xxhash.xxh3_64_intdigest(json.dumps([self._options.seed or 0, *parts]).encode())


def blank_answer(checkpoint: Checkpoint) -> Tokens:
    """The tokens that stand for an empty answer: one end token."""
    return checkpoint.special(*checkpoint.family.eos)[:1]
