"""Warnings of options that have no effect, given the other options, the tasks and the model."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from dllm_runner.analysis.scores import some_of
from dllm_runner.families.family import Family
from dllm_runner.option_types import Trait
from dllm_runner.options import SPECS, Options, names_with
from dllm_runner.prompts.settings import unused_by
from dllm_runner.recipes.applying import AppliedRecipe
from dllm_runner.scoring.documents import PreparedTask

Reasons = Iterator[tuple[str, str]]  # Each is an option's name, and the circumstance in which it does nothing.
_SAME_AS_UNSET = (None, 0, "none")


def unused_option_warnings(applied: AppliedRecipe, tasks: list[PreparedTask], family: Family | None) -> Iterator[str]:
    """A recipe's general options need not suit every task, so only its clashes count. A run's recipe has them all."""
    given, is_of_a_run = applied.given, applied.recipe.defaults_version is not None
    names_of: dict[str, list[str]] = defaultdict(list)
    for name, reason in _unused_by_every_task(given, tasks, family):
        if getattr(given, name) not in _SAME_AS_UNSET:
            names_of[reason].append(name)
    yield from (f"Setting {', '.join(names)} has no effect {reason}." for reason, names in names_of.items())

    tasks_of: dict[tuple[str, str], list[str]] = defaultdict(list)
    for task in tasks:
        for name, reason in dict(_overruled(task.settings, family)).items():
            if getattr(given if is_of_a_run else task.asked, name) not in _SAME_AS_UNSET:
                tasks_of[name, reason].append(task.name)
    yield from (f"{some_of(names)}: setting {name} has no effect {why}." for (name, why), names in tasks_of.items())


def _unused_by_every_task(given: Options, tasks: list[PreparedTask], family: Family | None) -> Reasons:
    settings = [task.reported_settings for task in tasks]
    generating = [task.settings for task in tasks if task.generates]
    if not generating:
        decoding = (name for name, spec in SPECS.items() if spec.section == "Decoding" and name not in settings[0])
        yield from ((name, "on tasks that only score likelihoods") for name in (*decoding, "repeats"))
    if not any("mc_num" in used for used in settings):
        yield from ((name, "on tasks that only generate") for name in ("mc_num", "first_token_score"))
    if not any(used["apply_chat_template"] for used in settings):
        yield "chat_template", "without apply_chat_template"
    if not any("judge_model" in used for used in settings):
        yield from ((name, "without a judged task") for name in ("judge_url", "judge_model"))
    if (
        generating
        and not (family and family.block_causal)
        and all(used["max_new_tokens"] < (given.block_length or 0) for used in generating)
    ):
        yield "block_length", "beyond max_new_tokens: the reply is one block"
    if not any(used["max_samples"] or "mc_num" in used or _may_be_random(used) for used in settings):
        yield "seed", "at temperature 0, where nothing is drawn at random"


def _may_be_random(settings: dict[str, Any]) -> bool:
    return any(map(settings.get, ("temperature", "sampler", "t_max"))) or settings.get("remasking") == "random"


def _overruled(settings: dict[str, Any], family: Family | None) -> Reasons:
    """Of two reasons for one option, the later is the plainer."""
    if not settings["num_fewshot"]:
        yield "fewshot_as_multiturn", "without examples"
    if not settings["apply_chat_template"]:
        yield "fewshot_as_multiturn", "without apply_chat_template"
    if "enable_thinking" not in settings:
        yield "enable_thinking", "without apply_chat_template"
    if not family:  # A backend.
        if settings.get("temperature") == 0:
            yield from ((name, "at temperature 0") for name in ("top_p", "top_k"))
        return
    if "steps" in settings:
        yield from ((name, f"on {family.name} models") for name in sorted(unused_by(family)))
    if settings.get("cache") == "none" and family.block_causal:
        yield "cache", f"on {family.name} models, which always keep their finished blocks"
    if settings.get("sampler"):  # It has its own uses for the other options.
        yield from ((name, "with a sampler") for name in ("threshold", "factor"))
    elif "steps" in settings and "temperature" not in family.unused:
        yield from _overruled_in_drawing(settings, family)
        yield from () if "steps" in family.unused else _overruled_in_scheduling(settings, family)


def _overruled_in_drawing(settings: dict[str, Any], family: Family) -> Reasons:
    if settings["top_k"] == 1:
        yield from ((name, "with top_k 1") for name in ("temperature", "top_p"))
    if not settings["temperature"] and not family.confidence_after_filters:
        yield from ((name, "at temperature 0") for name in ("top_p", "top_k"))


def _overruled_in_scheduling(settings: dict[str, Any], family: Family) -> Reasons:
    canvas, block, steps = settings["max_new_tokens"], settings["block_length"], settings["steps"]
    threshold, factor, blocks = settings["threshold"], settings["factor"], math.ceil(canvas / block)
    adaptive = threshold is not None or factor is not None
    choosing = ("remasking", "confidence_eos_eot_inf")  # These choose among the masks of a block.
    if steps > blocks * block and not family.timed_steps:
        yield "steps", f"beyond {blocks * block}, which is one token a step"
    if steps < blocks:
        yield "steps", f"below {blocks}, which is one step a block"
    if steps <= blocks and not adaptive:
        # With a shift, a cached block takes a second pass even so.
        yield from ((name, "with one step a block") for name in (*choosing, *(() if family.shift else ("cache",))))
    if adaptive:
        keeps_steps = family.schedule == "at_least_even" and factor is None
        yield from (
            (name, "with a threshold or a factor") for name in ("remasking", *(() if keeps_steps else ("steps",)))
        )
    if factor is not None:
        yield "threshold", "with a factor, which wins"
    if block == 1:
        yield from ((name, "with blocks of 1") for name in (*names_with(Trait.PARALLELISM), *choosing, "cache"))
