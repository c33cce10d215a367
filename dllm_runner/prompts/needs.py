"""What a model needs on a task: the chat template, its temperature, room for its reply, the end of its thinking.

These layers lie under the user's and the recipe's options, and over the task's own. docs/prompts.md has the rules.
"""

import heapq
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from lm_eval.api.task import ConfigurableTask, Task
from lm_eval.defaults import default_gen_kwargs

from dllm_runner import upgrade
from dllm_runner.errors import UserError
from dllm_runner.families.family import Family
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.models.training import thinks_by_name
from dllm_runner.option_types import SetBy, Tuning
from dllm_runner.options import SPECS, Options
from dllm_runner.prompts.prompt import Render, Style, table_prompt
from dllm_runner.prompts.prompt_guard import guarded_renderer, markers_in
from dllm_runner.prompts.settings import DEFAULT_LENGTH, length_in
from dllm_runner.settings import Layer, resolve
from dllm_runner.tasks.tables.task import table_kind
from dllm_runner.thinking import MARKERS, closing_in_template, closing_owed

_FOR_CHAT = re.compile(r"_instruct$|_chat$|^reversal_(?:for|back)ward$|ifeval$|^d1_|^math500$")
_INFILLING = re.compile(r"^humaneval_(?:fim|\w+_infilling)")
_PERPLEXITY = re.compile(r"perplexity|bits_per_byte")
_NO_REAL_LIMIT = 8192  # A task that allows this many tokens means "until the model stops".
_LONG_CANVAS = 1024  # The longest in LLaDA's and Dream's own evaluations.
_GENEROUS, _FOR_THINKING = 2048, 8192
_ROWS_MEASURED = 16  # The longest of a table, in bytes, among which the longest in tokens is sought.


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What choosing a task's settings needs to know of a model. A server keeps most of it to itself."""

    tuning: Tuning
    names: list[str]
    family: Family | None = None  # None for a backend.
    can_chat: bool = True
    chat_template: str | None = None
    renderer: Callable[[Options], Render] | None = None  # Where the template is applied here.
    max_length: int | None = None
    count_tokens: Callable[[str], int] | None = None
    first_block_length: int | None = None  # For `upgrade.first_defaults`.

    @property
    def length_is_free(self) -> bool:
        """Whether a reply costs only what it uses. With full attention, every pass holds the whole canvas."""
        return not self.family or bool(self.family.block_causal)


def profile_of(checkpoint: Checkpoint, options: Options) -> Profile:
    source, family, template = checkpoint.source, checkpoint.family, checkpoint.tokenizer.chat_template
    named_template = options.chat_template and Tuning(True, "a chat template was named")
    return Profile(
        tuning=options.tuning or named_template or checkpoint.tuning,
        names=[name for place in checkpoint.sources for name in place.names],
        family=family,
        can_chat=template is not None,
        chat_template=template,
        renderer=lambda chosen: guarded_renderer(checkpoint, chosen),
        max_length=checkpoint.max_length,
        count_tokens=lambda text: len(checkpoint.tokenizer.encode(text)),
        first_block_length=upgrade.first_block_length(
            family.name, source.name, checkpoint.config, from_hub=bool(source.revision)
        ),
    )


def with_needs(options: Options, task: Task | None, model: Profile) -> Options:
    """The options, with what the model needs on this task. Without a task, it is a prompt of the user's own."""
    if upgrade.has_first_defaults(options):
        options = resolve(options, upgrade.first_defaults(model.first_block_length))
    options = resolve(options, _chat_template(options, task, model))
    options = resolve(options, *_as_trained(options, model))
    if task and task.OUTPUT_TYPE not in ("generate_until", None):
        return options
    return resolve(options, *_for_the_reply(options, task, model))


def with_needs_for_text(options: Options, text: str, model: Profile, *, has_gap: bool) -> Options:
    """As `with_needs`, for one prompt of the user's own."""
    if has_gap or (model.can_chat and model.renderer and markers_in(text, model.renderer(options))):
        options = resolve(options, Layer(SetBy.TASK, {"apply_chat_template": False}))
    return with_needs(options, None, model)


def _chat_template(options: Options, task: Task | None, model: Profile) -> Layer:
    """The first evidence that speaks decides."""

    def layer(set_by: SetBy, is_on: bool, reason: str) -> Layer:
        return Layer(set_by, {"apply_chat_template": is_on}, reason)

    if options.apply_chat_template is not None:
        return Layer(SetBy.MODEL, {})
    if not model.can_chat:
        return layer(SetBy.MODEL, False, "the model has none")
    if task and (reason := _why_plain(task, options, model)):
        return layer(SetBy.TASK, False, reason)
    if task and _is_made_for_chat(task) and model.tuning.is_chat is not False:
        return layer(SetBy.TASK, True, "the task is made for chat")
    set_by = SetBy.DEFAULT if model.tuning.is_chat is None else SetBy.MODEL
    return layer(set_by, bool(model.tuning.is_chat), model.tuning.reason)


def _why_plain(task: Task, options: Options, model: Profile) -> str | None:
    """Why a task can only be shown as plain text, if so."""
    config = task.config
    code = (config.metadata or {}).get("code") or {}
    if _INFILLING.match(str(config.task)) or "suffix" in code or "suffix" in (config.generation_kwargs or {}):
        return "the task fills a gap"
    is_running_text = task.OUTPUT_TYPE == "loglikelihood_rolling" or config.doc_to_text == ""
    if is_running_text or any(map(_PERPLEXITY.search, task.aggregation())):
        return "the task scores running text"
    if model.renderer and _has_markup(task, model.renderer(options)):
        return "the task's prompts hold its markers already"
    return None


def _has_markup(task: Task, render: Render) -> bool:
    """Calling a task's own function could move its random stream, so only templates and columns are looked at."""
    if not isinstance(task.config.doc_to_text, str) or not len(task.eval_docs):
        return False
    column = task.eval_docs[0].get("question" if table_kind(task) else task.config.doc_to_text, "")
    try:
        return bool(markers_in(f"{task.config.doc_to_text} {column}", render))
    except UserError:  # The template is broken, which matters only once it is turned on.
        return False


def _is_made_for_chat(task: Task) -> bool:
    return table_kind(task) == "chats" or bool(_FOR_CHAT.search(str(task.config.task)))


def _as_trained(options: Options, model: Profile) -> Iterator[Layer]:
    family, tuning = model.family, model.tuning
    if options.apply_chat_template and tuning.system_instruction:
        yield Layer(SetBy.MODEL, {"system_instruction": tuning.system_instruction}, "the model was trained with it")
    if family and family.block_causal and "block_length" not in family.in_mode(options.mode).unused:
        yield Layer(SetBy.MODEL, {"block_length": family.block_length}, "the model was trained with it")
    if family and family.chat_temperature and is_chatting(tuning, chat=bool(options.apply_chat_template)):
        reason = f"{family.name} chat models lose many points at 0"
        yield Layer(SetBy.MODEL, {"temperature": family.chat_temperature}, reason)


def is_chatting(tuning: Tuning, *, chat: bool) -> bool:
    """Whether it is a chat model, or is used as one without being known as a base."""
    return chat if tuning.is_chat is None else tuning.is_chat


def _for_the_reply(options: Options, task: Task | None, model: Profile) -> Iterator[Layer]:
    thinks, end_token = _thinking(options, task, model)
    yield Layer(SetBy.MODEL, {"think_end_token": end_token}, "that ends the model's thinking")

    is_chat_table = bool(task and table_kind(task) and options.apply_chat_template)
    own = _length_named_by(task) if task else None
    lengths = [(0, "")]  # Each with its reason.
    if task and is_chat_table:  # Its own length and stop string are fitted to answers in plain text.
        yield Layer(SetBy.MODEL, {"until": ()}, "a chat reply ends with its turn")
        lengths.append((_room_in_table(task, options, model), "a chat reply needs room"))
    if is_chat_table or not own:
        reason = "the model thinks first" if thinks else "unused length costs this model nothing"
        lengths.append((_generous_length(options, model, thinks=thinks), reason))
    length, reason = max(lengths)
    if length > (own or 0):
        yield Layer(SetBy.MODEL, {"max_new_tokens": length}, reason)
    yield from _within_context(own or DEFAULT_LENGTH, model)


def _generous_length(options: Options, model: Profile, *, thinks: bool) -> int:
    """More than the default, or else 0. Most of the context is left to the prompt."""
    if model.family and options.steps:  # They are shared out over the whole length, so a longer reply would be worse.
        return 0
    usual, for_thinking = (_GENEROUS, _FOR_THINKING) if model.length_is_free else (0, _LONG_CANVAS)
    length = for_thinking if thinks else usual
    if model.max_length:
        length = min(length, model.max_length // (2 if thinks else 4))
    return length if length > DEFAULT_LENGTH else 0


def _within_context(asked: int, model: Profile) -> Iterator[Layer]:
    """A task's limit, such as AIME's 32,768 tokens, may leave no room for a prompt, or fill every pass with masks."""
    if not model.max_length or asked < min(model.max_length, _NO_REAL_LIMIT):
        return
    half, reason = model.max_length // 2, f"the task's {asked:,} tokens is more than the model can hold"
    if model.length_is_free and asked < model.max_length:
        yield Layer(SetBy.MODEL, {"max_new_tokens": asked}, "the task allows them, and they cost this model nothing")
    elif model.length_is_free:
        yield Layer(SetBy.MODEL, {"max_new_tokens": half}, reason)
    if model.family:  # As a default, it holds under `off` too.
        yield Layer(SetBy.DEFAULT, {"max_new_tokens": min(half, _LONG_CANVAS)}, reason)


def _length_named_by(task: Task) -> int | None:
    """lm-eval fills in a length for a task without generation arguments. A task's own class may have others."""
    arguments = task.config.generation_kwargs or {}
    is_filled_in = arguments == default_gen_kwargs(task.config.fewshot_delimiter)
    if is_filled_in and type(task).construct_requests is ConfigurableTask.construct_requests:
        return None
    return SPECS["max_new_tokens"].parse("The task's max_new_tokens", length_in(arguments))


def _thinking(options: Options, task: Task | None, model: Profile) -> tuple[bool, str | None]:
    """Whether the model will think, and the end of its thinking where a reply alone would not show that."""
    by_name = bool(options.think_end_token or options.enable_thinking) or thinks_by_name(model.names)
    ending = task and (task.config.gen_prefix or (not options.apply_chat_template and task.config.doc_to_text))
    if isinstance(ending, str) and (owed := closing_owed(ending)) in MARKERS.values():  # The task opens the thinking.
        return True, owed
    if not (options.apply_chat_template and model.renderer):
        return by_name and options.enable_thinking is not False, None
    if task and task.config.gen_prefix:  # The reply is begun for the model.
        return False, None
    question, template = [{"role": "user", "content": "x"}], model.chat_template or ""
    prompt = model.renderer(options)(question)
    if owed := closing_owed(prompt, template):
        return True, owed
    closing = closing_in_template(template)
    if options.enable_thinking is False or (closing and prompt.rstrip().endswith(closing)):
        return False, None
    # SDAR and others inherit Qwen3's template, but not its thinking.
    by_template = bool(closing) and not model.family
    return by_name or by_template, closing if closing not in MARKERS.values() else None


def _room_in_table(task: Task, options: Options, model: Profile) -> int:
    """The usual length, or what the longest row leaves of a short context. It leaves at least a quarter."""
    if not model.max_length or model.max_length >= 4 * DEFAULT_LENGTH:
        return DEFAULT_LENGTH
    if not (model.count_tokens and model.renderer):  # Only a server knows how long the prompts are.
        return min(DEFAULT_LENGTH, model.max_length // 2)
    shots, style = task.config.num_fewshot, Style.of(options, model.renderer(options))
    rows = heapq.nlargest(_ROWS_MEASURED + shots, task.eval_docs, key=lambda row: len(row["question"].encode()))
    prompts = (table_prompt(row, rows[:shots], options.system_instruction).render(style) for row in rows)
    left = model.max_length - max(map(model.count_tokens, prompts))
    return min(DEFAULT_LENGTH, max(left, model.max_length // 4))
