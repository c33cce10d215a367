"""Warnings of options that were set and have no effect, so that nobody credits a score to one."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from dllm_runner.families.family import Family
from dllm_runner.options import Options, names_with
from dllm_runner.options.declaring import Trait
from dllm_runner.run.recipe_layers import AppliedRecipe
from dllm_runner.scoring.documents import PreparedTask
from dllm_runner.wording import some_of

_SAME_AS_UNSET = (None, 0, "none")
# A task's settings hold these in another form, or not at all. So it is enough that the setting named here is set.
_SHOWN_BY = {"chat_template": "apply_chat_template", "judge_url": "judge_model"}
_SHOWN_BY |= {name: name for name in ("judge_model", "sampler", "sampler_args", "steps", "until")}
_OF_THE_CHAT_TEMPLATE = ("chat_template", "enable_thinking", "fewshot_as_multiturn")
_CHECKED_ELSEWHERE = ("num_fewshot", "primary_metric")


def unused_option_warnings(applied: AppliedRecipe, tasks: list[PreparedTask], family: Family | None) -> Iterator[str]:
    """`family` is None for a backend."""
    yield from _unused_by_every_task(applied.given, [task.reported_settings for task in tasks], family)

    # A run's own recipe lists every setting, whether or not anyone chose it.
    is_recipe_of_a_run = applied.recipe.defaults_version is not None
    tasks_of: dict[tuple[str, str], list[str]] = defaultdict(list)
    for task in tasks:
        chosen = applied.given if is_recipe_of_a_run else task.asked
        for name, reason in dict(_overruled(task.settings, family)).items():
            if getattr(chosen, name) not in _SAME_AS_UNSET and task.settings.get(name) == getattr(chosen, name):
                tasks_of[name, reason].append(task.name)
    yield from (f"{some_of(names)}: setting {name} has no effect {why}." for (name, why), names in tasks_of.items())


def _unused_by_every_task(given: Options, resolved: list[dict[str, Any]], family: Family | None) -> Iterator[str]:
    """The user's options that reached no task's resolved settings. A recipe's need not suit every task."""

    def is_used(name: str, settings: dict[str, Any]) -> bool:
        return bool(settings.get(_SHOWN_BY[name])) if name in _SHOWN_BY else settings.get(name) == getattr(given, name)

    names_of: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys([*names_with(Trait.PER_TASK), *_SHOWN_BY]):
        if name in _CHECKED_ELSEWHERE or getattr(given, name) in (*_SAME_AS_UNSET, ()):
            continue
        if any(is_used(name, settings) for settings in resolved):
            continue
        reason = f"on {family.name} models with these tasks and settings" if family else "on these tasks"
        if name in _OF_THE_CHAT_TEMPLATE:
            reason = "without apply_chat_template"
        elif instead := {settings.get(name) for settings in resolved} - {None}:
            reason += f", where it is {' or '.join(sorted(map(str, instead)))}"
        names_of[reason].append(name)
    if given.seed and not any(map(_draws_at_random, resolved)):
        names_of["at temperature 0, where nothing is drawn at random"].append("seed")
    yield from (f"Setting {', '.join(names)} has no effect {reason}." for reason, names in names_of.items())


def _draws_at_random(settings: dict[str, Any]) -> bool:
    is_drawn = any(map(settings.get, ("max_samples", "mc_num", "temperature", "sampler", "t_max")))
    return is_drawn or settings.get("remasking") == "random"


def _overruled(settings: dict[str, Any], family: Family | None) -> Iterator[tuple[str, str]]:
    """Decoding options that the results record as set, though another setting makes them do nothing, each with why."""
    if "temperature" not in settings or settings.get("sampler"):  # A sampler has its own uses for the options.
        return
    if settings["top_k"] == 1:
        yield from ((name, "with top_k 1") for name in ("temperature", "top_p"))
    if settings["temperature"] == 0 and not (family and family.confidence_after_filters):
        yield from ((name, "at temperature 0") for name in ("top_p", "top_k"))
    if not family or "steps" in family.unused or "temperature" in family.unused:
        return
    block = settings["block_length"]
    if settings["steps"] > (most := block * math.ceil(settings["max_new_tokens"] / block)) and not family.timed_steps:
        yield "steps", f"beyond {most}, which is one token a step"
    if settings["factor"] is not None:
        yield from ((name, "with a factor") for name in ("steps", "remasking", "threshold"))
    elif settings["threshold"] is not None:
        yield "remasking", "with a threshold"
        if family.schedule not in ("at_least_even", "shifting"):  # There, steps set the fewest tokens of a pass.
            yield "steps", "with a threshold"
    if block == 1:
        yield from ((name, "with blocks of 1") for name in (*names_with(Trait.PARALLELISM), "remasking", "cache"))
