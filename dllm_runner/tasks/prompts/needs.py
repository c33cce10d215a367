"""What a model needs on a task: the chat template, its temperature, room for its reply, the end of its thinking.

The user's and the recipe's options beat these settings, which beat the task's own. docs/prompts.md has the rules.
"""

import heapq
import re
from collections.abc import Iterator
from functools import partial

from lm_eval.api.task import ConfigurableTask, Task
from lm_eval.defaults import default_gen_kwargs

from dllm_runner.engine.model import Model
from dllm_runner.engine.task_settings import DEFAULT_LENGTH, length_in
from dllm_runner.errors import UserError
from dllm_runner.families.thinking import MARKERS, closing_in_template, closing_owed
from dllm_runner.models.training import thinks_by_name
from dllm_runner.options import SPECS, Options
from dllm_runner.options.declaring import SetBy
from dllm_runner.options.settings import Layer, resolve
from dllm_runner.results import upgrade
from dllm_runner.scoring.loss import LOSS_MC_NUM, LossTask
from dllm_runner.tasks.prompts.prompt import Render, Style, table_prompt
from dllm_runner.tasks.prompts.prompt_guard import is_chatting, markers_in
from dllm_runner.tasks.tables.task import table_kind

_FOR_CHAT = re.compile(r"_instruct$|_chat$|^reversal_(?:for|back)ward$|ifeval$|^d1_|^math500$")
_INFILLING = re.compile(r"^humaneval_(?:fim|\w+_infilling)")
_PERPLEXITY = re.compile(r"perplexity|bits_per_byte")
_NO_REAL_LIMIT = 8192  # A task that allows this many tokens means "until the model stops".
_LONG_CANVAS = 1024  # The longest in LLaDA's and Dream's own evaluations.
_GENEROUS, _FOR_THINKING = 2048, 8192
_ROWS_MEASURED = 16  # To find a table's longest row in tokens, this many of the longest in bytes are tokenised.


def with_needs(options: Options, task: Task | None, model: Model) -> Options:
    """Adds what the model needs on this task to the options. `task` is None for a prompt of the user's own."""
    if upgrade.has_first_defaults(options):
        options = resolve(options, upgrade.first_defaults(model.first_block_length))
    options = resolve(options, _chat_template(options, task, model))
    options = resolve(options, *_as_trained(options, model))
    if isinstance(task, LossTask) and model.family:
        reason = "more samples would hardly narrow a loss's interval"
        return resolve(options, Layer(SetBy.TASK, {"mc_num": LOSS_MC_NUM}, reason))
    if task and task.OUTPUT_TYPE not in ("generate_until", None):
        return options
    return resolve(options, *_for_the_reply(options, task, model))


def with_needs_for_text(options: Options, text: str, model: Model, *, has_gap: bool) -> Options:
    """As `with_needs`, for one prompt of the user's own."""
    if has_gap or (model.can_chat and model.has_tokenizer and markers_in(text, partial(model.render_chat, options))):
        options = resolve(options, Layer(SetBy.TASK, {"apply_chat_template": False}))
    return with_needs(options, None, model)


def _chat_template(options: Options, task: Task | None, model: Model) -> Layer:
    """Decides whether to use the chat template. The first rule that applies wins."""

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


def _why_plain(task: Task, options: Options, model: Model) -> str | None:
    """The reason that a task has to be shown as plain text, or None if it does not."""
    config = task.config
    code = (config.metadata or {}).get("code") or {}
    if _INFILLING.match(str(config.task)) or "suffix" in code or "suffix" in (config.generation_kwargs or {}):
        return "the task fills a gap"
    is_running_text = task.OUTPUT_TYPE == "loglikelihood_rolling" or config.doc_to_text == ""
    if is_running_text or (any(map(_PERPLEXITY.search, task.aggregation())) and not table_kind(task)):
        return "the task scores running text"
    if model.has_tokenizer and _has_markup(task, partial(model.render_chat, options)):
        return "the task's prompts hold its markers already"
    return None


def _has_markup(task: Task, render: Render) -> bool:
    """Whether the task's prompts hold the chat template's markers already.

    A prompt that comes from a function is not looked at, since a call could change the task's later random draws.
    """
    if not isinstance(task.config.doc_to_text, str) or not len(task.eval_docs):
        return False
    column = task.eval_docs[0].get("question" if table_kind(task) else task.config.doc_to_text, "")
    try:
        return bool(markers_in(f"{task.config.doc_to_text} {column}", render))
    except UserError:  # The template is broken, which matters only once it is turned on.
        return False


def _is_made_for_chat(task: Task) -> bool:
    return table_kind(task) == "chats" or bool(_FOR_CHAT.search(str(task.config.task)))


def _as_trained(options: Options, model: Model) -> Iterator[Layer]:
    family, tuning = model.family, model.tuning
    if options.apply_chat_template and tuning.system_instruction:
        yield Layer(SetBy.MODEL, {"system_instruction": tuning.system_instruction}, "the model was trained with it")
    if family and family.block_causal and "block_length" not in family.in_mode(options.mode).unused:
        trained = "the tuned weights were" if tuning.block_length else "the model was"
        blocks = {"block_length": tuning.block_length or family.block_length}
        yield Layer(SetBy.MODEL, blocks, f"{trained} trained with it")
    if family and family.chat_temperature and is_chatting(tuning, chat=bool(options.apply_chat_template)):
        reason = f"{family.name} chat models lose many points at 0"
        yield Layer(SetBy.MODEL, {"temperature": family.chat_temperature}, reason)


def _for_the_reply(options: Options, task: Task | None, model: Model) -> Iterator[Layer]:
    thinks, end_token = _thinking(options, task, model)
    yield Layer(SetBy.MODEL, {"think_end_token": end_token}, "that ends the model's thinking")

    is_chat_table = bool(task and table_kind(task) and options.apply_chat_template)
    own = _length_named_by(task) if task else None
    lengths = [(0, "")]  # The candidates, each with its reason. The longest wins.
    if task and is_chat_table:  # A table's own length and stop string suit only answers in plain text.
        yield Layer(SetBy.MODEL, {"until": ()}, "a chat reply ends with its turn")
        lengths.append((_room_in_table(task, options, model), "a chat reply needs room"))
    if is_chat_table or not own:
        reason = "the model thinks first" if thinks else "unused length costs this model nothing"
        lengths.append((_generous_length(options, model, thinks=thinks), reason))
    length, reason = max(lengths)
    if length > (own or 0):
        yield Layer(SetBy.MODEL, {"max_new_tokens": length}, reason)
    yield from _within_context(own or DEFAULT_LENGTH, model)


def _length_is_free(model: Model) -> bool:
    """Whether unused reply length costs nothing. With full attention, every pass holds the whole canvas."""
    return not model.family or bool(model.family.block_causal)


def _generous_length(options: Options, model: Model, *, thinks: bool) -> int:
    """A length above the default, where that is cheap or the model thinks, or else 0. It leaves the prompt room."""
    if model.family and options.steps:  # Fixed steps are spread over the whole length, so a longer reply is worse.
        return 0
    usual, for_thinking = (_GENEROUS, _FOR_THINKING) if _length_is_free(model) else (0, _LONG_CANVAS)
    length = for_thinking if thinks else usual
    if model.max_length:
        length = min(length, model.max_length // (2 if thinks else 4))
    return length if length > DEFAULT_LENGTH else 0


def _within_context(asked: int, model: Model) -> Iterator[Layer]:
    """Lowers a limit such as AIME's 32,768 tokens, which leaves no room for a prompt or fills passes with masks."""
    if not model.max_length or asked < min(model.max_length, _NO_REAL_LIMIT):
        return
    half, reason = model.max_length // 2, f"the task's {asked:,} tokens is more than the model can hold"
    if _length_is_free(model) and asked < model.max_length:
        yield Layer(SetBy.MODEL, {"max_new_tokens": asked}, "the task allows them, and they cost this model nothing")
    elif _length_is_free(model):
        yield Layer(SetBy.MODEL, {"max_new_tokens": half}, reason)
    if model.family:  # This layer is a default, so that it holds even with `--max-new-tokens off`.
        yield Layer(SetBy.DEFAULT, {"max_new_tokens": min(half, _LONG_CANVAS)}, reason)


def _length_named_by(task: Task) -> int | None:
    """The reply's length that the task itself asks for, or None.

    The length that lm-eval fills in for a task without generation arguments does not count.
    """
    arguments = task.config.generation_kwargs or {}
    is_filled_in = arguments == default_gen_kwargs(task.config.fewshot_delimiter)
    if is_filled_in and type(task).construct_requests is ConfigurableTask.construct_requests:
        return None
    return SPECS["max_new_tokens"].parse("The task's max_new_tokens", length_in(arguments))


def _thinking(options: Options, task: Task | None, model: Model) -> tuple[bool, str | None]:
    """Whether the model will think, and the text that ends its thinking if we could not find that in a reply."""
    by_name = bool(options.think_end_token or options.enable_thinking) or thinks_by_name(model.names)
    ending = task and (task.config.gen_prefix or (not options.apply_chat_template and task.config.doc_to_text))
    if isinstance(ending, str) and (owed := closing_owed(ending)) in MARKERS.values():  # The task opens the thinking.
        return True, owed
    if not (options.apply_chat_template and model.has_tokenizer):
        return by_name and options.enable_thinking is not False, None
    if task and task.config.gen_prefix:  # The task begins the reply, so the model cannot begin by thinking.
        return False, None
    question, template = [{"role": "user", "content": "x"}], model.chat_template or ""
    prompt = model.render_chat(options, question)
    if owed := closing_owed(prompt, template):
        return True, owed
    closing = closing_in_template(template)
    if options.enable_thinking is False or (closing and prompt.rstrip().endswith(closing)):
        return False, None
    # SDAR and others inherit Qwen3's template, but not its thinking.
    by_template = bool(closing) and not model.family
    return by_name or by_template, closing if closing not in MARKERS.values() else None


def _room_in_table(task: Task, options: Options, model: Model) -> int:
    """The default length or, in a short context, what the longest row leaves. That is at least a quarter of it."""
    if not model.max_length or model.max_length >= 4 * DEFAULT_LENGTH:
        return DEFAULT_LENGTH
    if not model.has_tokenizer:  # Only a server knows how long the prompts are.
        return min(DEFAULT_LENGTH, model.max_length // 2)
    shots, style = task.config.num_fewshot, Style.of(options, partial(model.render_chat, options))
    rows = heapq.nlargest(_ROWS_MEASURED + shots, task.eval_docs, key=lambda row: len(row["question"].encode()))
    prompts = (table_prompt(row, rows[:shots], options.system_instruction).render(style) for row in rows)
    left = model.max_length - max(map(model.count_tokens, prompts))
    return min(DEFAULT_LENGTH, max(left, model.max_length // 4))
