"""Replies to some prompts, with no score and no run folder. They show what a model and a sampler do."""

import logging
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from dllm_runner.diffusion.queries import Tokens
from dllm_runner.engine.model import Encoded, Model, PromptEncoder, RequestOrigin
from dllm_runner.engine.task_settings import unused_by
from dllm_runner.errors import UserError
from dllm_runner.lm_eval_internals import quiet_lm_eval
from dllm_runner.models.live import LiveModel
from dllm_runner.models.tokenizer import Tokenizer
from dllm_runner.options import Options
from dllm_runner.options.declaring import SetBy
from dllm_runner.options.settings import Layer, resolve
from dllm_runner.results.answers import Answer
from dllm_runner.run.generate_options import refuse_ignored_options
from dllm_runner.run.model import EngineModel, open_model, python_arguments
from dllm_runner.run.recipe_layers import AppliedRecipe, apply_recipe
from dllm_runner.tasks.loading import check_task
from dllm_runner.tasks.prompts.needs import with_needs, with_needs_for_text
from dllm_runner.tasks.prompts.preparation import prepare_task
from dllm_runner.tasks.prompts.prompt import Prompt, Style, shortened
from dllm_runner.tasks.tables.shapes import chat_turns
from dllm_runner.wording import flag

logger = logging.getLogger(__name__)

GAP = "<gap>"
Watcher = Callable[[Tokens, Tokenizer], None]  # Called with the canvas after each pass.


class Generated(NamedTuple):
    prompt: str  # As the model saw it.
    answer: Answer


def generate(model: Any = None, prompts: Any = (), *, tokenizer: Any = None, **options: Any) -> list[str]:
    """The replies to a prompt or a list of prompts, in order. With `repeats`, each prompt's replies come together.

    A prompt is text, or a chat as a list of messages. A prompt that holds <gap> is filled in there. Each call draws
    afresh, unless it is given a `seed`.

    `model` and `tokenizer` are as for `evaluate`. So are the options for the model, the prompt and decoding.
    """
    prompts = [prompts] if isinstance(prompts, str | dict) else list(prompts)
    if prompts and all(isinstance(prompt, dict) for prompt in prompts):  # These are the messages of one chat.
        prompts = [prompts]
    with python_arguments(model, tokenizer, options) as (parsed, live):
        if parsed.tasks:
            raise UserError("generate answers the prompts that it is given. For tasks, call evaluate.")
        applied, opened = open_for_generating(parsed, live)
        requests = list(requests_for_prompts(applied, opened, prompts))
        return [str(found.answer.text) for found in answer_all(opened, requests)]


def open_for_generating(options: Options, live: LiveModel | None = None) -> tuple[AppliedRecipe, Model]:
    refuse_ignored_options(options)
    applied = apply_recipe(options)
    model = open_model(applied.options, live, alone=True)
    if model.family:
        ignored = (name for name in sorted(unused_by(model.family)) if getattr(options, name) not in (None, 0, "none"))
        if names := ", ".join(ignored):
            raise UserError(f"Setting {names} has no effect on {model.family.name} models. Leave that out.")
    for warning in (*model.notes, *model.warnings):
        logger.warning(warning)
    return applied, model


def requests_for_prompts(
    applied: AppliedRecipe, model: Model, prompts: Sequence[Any], on_new_seed: Callable[[int], None] = lambda _: None
) -> Iterator[Any]:
    """One request for each prompt and repeat. If we drew the seed and it can change a reply, `on_new_seed` gets it."""
    general, repeats = applied.general_options, applied.given.repeats or 1
    is_new_seed = general.seed is None
    if is_new_seed:  # From the operating system, so that a trainer's random state is neither read nor changed.
        general = replace(general, seed=secrets.randbits(32))
    for number, given in enumerate(prompts):
        prompt, options = _prompt_and_options(given, number, general, model)
        encoder, style = model.encoder(options), Style.of(options, partial(model.render_chat, options))
        first = prompts[:number].count(given) * repeats  # A prompt that is given twice gets other draws.
        encode = partial(_encode, encoder, style, prompts.count(given) * repeats)
        prompt = _fitted(prompt, partial(encode, first), number, model)
        requests = [encode(repeat, prompt).request for repeat in range(first, first + repeats)]
        if repeats > 1 and not encoder.varies(requests[0]):
            raise UserError(
                f"With these settings, the {repeats} replies would all be the same. "
                f"Pass a {flag('temperature')} such as 0.8, or leave {flag('repeats')} out."
            )
        if is_new_seed and encoder.varies(requests[0]):
            on_new_seed(general.seed or 0)
        yield from requests


def _prompt_and_options(given: Any, number: int, options: Options, model: Model) -> tuple[Prompt, Options]:
    turns = [("user", given)] if isinstance(given, str) else chat_turns(given, f"Prompt {number}")
    if not any(role == "user" for role, _ in turns) or sum(text.count(GAP) for _, text in turns) > 1:
        raise UserError(
            f"Prompt {number} must be text or a chat with a user's message, and hold at most one {GAP}. "
            f"It is {given!r:.80}."
        )
    if isinstance(given, str):
        options = with_needs_for_text(options, given, model, has_gap=GAP in given)
    else:
        options = with_needs(resolve(options, Layer(SetBy.TASK, {"apply_chat_template": True})), None, model)
    return Prompt.of_chat(turns, options.system_instruction), options


def _fitted(prompt: Prompt, encode: Callable[[Prompt], Encoded], number: int, model: Model) -> Prompt:
    """Shortens a prompt that is too long for the model. One with a gap is left for the encoder to cut."""
    if not encode(prompt).truncated:
        return prompt
    logger.warning("Prompt %d was cut to fit %d tokens.", number, model.max_length)
    if GAP in prompt.render(Style()):
        return prompt
    return shortened([prompt], lambda shorter: not encode(shorter[0]).truncated)[0]


def _encode(encoder: PromptEncoder, style: Style, repeats: int, repeat: int, prompt: Prompt) -> Encoded:
    before, _, after = prompt.render(style).partition(GAP)
    arguments, origin = (before, {"suffix": after}), RequestOrigin(None, None, repeat)
    return encoder.encode(
        "generate_until", arguments, origin, chat=bool(style.render_chat), greedy=False, repeats=repeats
    )


def requests_for_document(applied: AppliedRecipe, model: Model, doc_id: int) -> list[Any]:
    """The requests that a run would make for one document of the task in the options: the first, or `repeats`."""
    selected, *others = applied.select().tasks.values()
    if others:
        raise UserError(f"That names several tasks, such as {selected.task_name}. Choose one.")
    options = replace(applied.options_for(selected), limit=doc_id + 1, max_samples=None)
    check_task(selected, options)
    with quiet_lm_eval(logger.warning):
        task = prepare_task(selected, options, model)
    if doc_id >= task.total_documents:
        raise UserError(f"{task.name} has the documents 0 to {task.total_documents - 1}. Choose one with --doc.")
    if not task.generates:
        raise UserError(f"{task.name} scores likelihoods, and has no reply to show. Name a generative task.")
    for warning in task.warnings:
        logger.warning(warning)
    document = task.documents[doc_id]
    index = next(instance.idx for instance in document.instances if instance.request_type == "generate_until")
    requests = [request for label, request in document.requests.items() if label.index == index]
    return requests[: applied.given.repeats or 1]


def answer_all(model: Model, requests: list[Any], watch: Watcher | None = None) -> list[Generated]:
    """Loads the model and answers the requests. `watch` is called only for our own engine, which has a canvas."""
    if isinstance(model, EngineModel):
        tokenizer = model.checkpoint.tokenizer
        prompts = [tokenizer.decode(request.prompt, keep_special=True) for request in requests]
        requests = [replace(request, watched=watch is not None) for request in requests]
    else:
        prompts = [request.arguments[0] for request in requests]
    model.check_weights()
    answers: dict[str, Answer] = {}
    groups: dict[str, dict[str, Any]] = {}  # A sampler may decode the samples of one prompt together.
    for number, prompt in enumerate(prompts):
        groups.setdefault(prompt, {})[str(number)] = requests[number]
    for update in model.load().run(groups.values()):
        answers |= update.finished
        if watch and update.canvases:
            watch(next(iter(update.canvases.values())), tokenizer)
    return [Generated(prompt, _checked(number, answers[str(number)])) for number, prompt in enumerate(prompts)]


def _checked(number: int, answer: Answer) -> Answer:
    """Reports what a server refused or changed. A run would record that in its results, but here there are none."""
    if answer.rejection:
        raise UserError(f"The server refused prompt {number}: {answer.rejection}.")
    if answer.sent_instead:
        logger.warning(
            "For prompt %d, the server refused the %s that we chose.", number, ", ".join(answer.sent_instead)
        )
    if answer.finish_reason in ("filtered", "refused", "null"):
        logger.warning("The reply to prompt %d was %s.", number, answer.finish_reason)
    return answer
