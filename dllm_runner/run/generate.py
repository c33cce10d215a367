"""Replies to some prompts, with no task and no score: for looking at what a model and a sampler do."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from dllm_runner.answers import Answer
from dllm_runner.diffusion.queries import Tokens
from dllm_runner.distributed.local import LocalReplica
from dllm_runner.engine.engine import Engine
from dllm_runner.engine.requests import Generation
from dllm_runner.engine.runner import Runner
from dllm_runner.errors import UserError
from dllm_runner.lm_eval_internals import quiet_lm_eval
from dllm_runner.models.checkpoint import Checkpoint, open_checkpoint
from dllm_runner.models.live import borrow
from dllm_runner.models.loading import Loader, check_weights
from dllm_runner.models.placement import choose_placements
from dllm_runner.models.tokenizer import Tokenizer
from dllm_runner.options import Options
from dllm_runner.prompts.encoding import Encoded, Encoder, Origin
from dllm_runner.prompts.needs import profile_of, with_needs_for_text
from dllm_runner.prompts.preparation import prepare_task
from dllm_runner.prompts.prompt import Prompt, Style, shortened
from dllm_runner.prompts.prompt_guard import guarded_renderer
from dllm_runner.recipes.applying import AppliedRecipe, apply_recipe
from dllm_runner.tasks.loading import check_task

logger = logging.getLogger(__name__)

GAP = "<gap>"
Watcher = Callable[[Tokens, Tokenizer], None]  # Is shown the first canvas in flight, after each pass.


class Generated(NamedTuple):
    prompt: str  # As the model saw it.
    answer: Answer


def generate(
    model: Any = None, prompts: str | Iterable[str] = (), *, tokenizer: Any = None, **options: Any
) -> list[str]:
    """The replies to some prompts, in their order. A prompt that holds <gap> is filled in there.

    `model`, `tokenizer` and the options are as for `evaluate`.
    """
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    if model is None or isinstance(model, str | os.PathLike):
        found = answer_prompts(Options.parse(options | {"model": model}), prompts)
    else:
        with borrow(model, tokenizer) as live:
            applied = apply_recipe(Options.parse(options | {"model": live.name}))
            checkpoint = live.open_checkpoint(applied.options)
            requests = list(_from_prompts(applied, checkpoint, prompts))
            engine = Engine.for_checkpoint(live.make_denoiser(checkpoint), checkpoint, applied.options.batch_size)
            found = _run(engine, checkpoint, requests, None)
    return [str(item.answer.text) for item in found]


def answer_prompts(
    options: Options, prompts: Sequence[str], document: int | None = None, watch: Watcher | None = None
) -> list[Generated]:
    """For some prompts, or else for one document of the task in `options`, as a run would answer it."""
    if options.ray:
        raise UserError("generate runs on this machine. Leave --ray out.")
    applied = apply_recipe(options)
    checkpoint, placement = open_checkpoint(applied.options), choose_placements(applied.options)[0]
    for warning in (*checkpoint.notes, *checkpoint.warnings):
        logger.warning(warning)
    if document is None:
        requests = list(_from_prompts(applied, checkpoint, prompts))
    else:
        requests = list(_from_document(applied, checkpoint, document))
    check_weights(checkpoint)
    engine = LocalReplica(checkpoint, placement, Loader(), options.batch_size)
    return _run(engine, checkpoint, requests, watch)


def _from_prompts(applied: AppliedRecipe, checkpoint: Checkpoint, prompts: Sequence[str]) -> Iterator[Generation]:
    if applied.given.tasks:
        raise UserError("Name either prompts or a task's document, not both.")
    model = profile_of(checkpoint, applied.general_options)
    for number, text in enumerate(prompts):
        if not isinstance(text, str) or text.count(GAP) > 1:
            raise UserError(f"Prompt {number} must be text with at most one {GAP}, not {text!r:.80}.")
        options = with_needs_for_text(applied.general_options, text, model, has_gap=GAP in text)
        style = Style.of(options, guarded_renderer(checkpoint, options))
        origin = Origin(None, None, prompts[:number].count(text))
        encode = partial(_encode, Encoder(checkpoint, options), style, origin)
        prompt = Prompt.of(text, options.system_instruction)
        request, truncated = encode(prompt)
        if truncated:
            logger.warning("Prompt %d was cut to fit %d tokens.", number, checkpoint.max_length)
        if truncated and GAP not in text:
            request, _ = encode(*shortened([prompt], lambda shorter, encode=encode: not encode(*shorter).truncated))  # type: ignore[misc]
        assert isinstance(request, Generation)
        yield request


def _encode(encoder: Encoder, style: Style, origin: Origin, prompt: Prompt) -> Encoded:
    before, _, after = prompt.render(style).partition(GAP)
    arguments = (before, {"suffix": after})
    return encoder.encode("generate_until", arguments, origin, chat=bool(style.render_chat), greedy=False)


def _from_document(applied: AppliedRecipe, checkpoint: Checkpoint, document: int) -> Iterator[Generation]:
    selected, *others = applied.select().tasks.values()
    if others:
        raise UserError(f"That names several tasks, such as {selected.task_name}. Choose one.")
    options = replace(applied.options_for(selected), limit=document + 1, max_samples=None)
    check_task(selected, options)
    with quiet_lm_eval(logger.warning):
        task = prepare_task(selected, options, checkpoint)
    if document >= task.total_documents:
        raise UserError(f"{task.name} has the documents 0 to {task.total_documents - 1}. Choose one with --doc.")
    if not task.generates:
        raise UserError(f"{task.name} scores likelihoods, and has no reply to show. Name a generative task.")
    for warning in task.warnings:
        logger.warning(warning)
    yield next(request for request in task.documents[document].requests.values() if isinstance(request, Generation))


def _run(engine: Runner, checkpoint: Checkpoint, requests: list[Generation], watch: Watcher | None) -> list[Generated]:
    answers: dict[str, Answer] = {}
    tokenizer = checkpoint.tokenizer
    groups = ({str(at): replace(request, watched=watch is not None)} for at, request in enumerate(requests))
    for update in engine.run(groups):
        answers |= update.finished
        if watch and update.canvases:
            watch(next(iter(update.canvases.values())), tokenizer)
    return [
        Generated(tokenizer.decode(request.prompt, keep_special=True), answers[str(at)])
        for at, request in enumerate(requests)
    ]
