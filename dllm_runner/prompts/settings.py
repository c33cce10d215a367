"""Settling the decoding options: the user's and the recipe's, then the task's, then the family's defaults."""

from dataclasses import fields
from typing import Any

from dllm_runner.diffusion.sampling import Sampling
from dllm_runner.errors import UserError
from dllm_runner.families.family import Family
from dllm_runner.option_types import Trait
from dllm_runner.options import SPECS, Options, is_approximate, names_with
from dllm_runner.samplers.loading import sampler_name

DEFAULT_MC_NUM = 128
_DEFAULT_CANVAS = 256
# Those that a task may set too. It may not name a sampler, which is code.
_SAMPLING = tuple(field.name for field in fields(Sampling) if not field.name.startswith("sampler"))
LENGTH_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")  # As lm-eval ranks them.


def resolve_sampling(options: Options, task_arguments: dict[str, Any], family: Family) -> Sampling:
    from_task = {name: task_arguments.get(name) for name in _SAMPLING}
    from_task["max_new_tokens"] = next(
        (task_arguments[name] for name in LENGTH_NAMES if task_arguments.get(name)), None
    )
    if task_arguments.get("do_sample") is False:
        from_task["temperature"] = 0

    chosen: dict[str, Any] = {"max_new_tokens": _DEFAULT_CANVAS}
    for name in set(_SAMPLING) - unused_by(family):
        value = getattr(options, name)
        if value is None and not (name in options.turned_off and Trait.SWITCHES_OFF in SPECS[name].traits):
            value = SPECS[name].parse(f"The task's {name}", from_task[name])
            value = family.defaults.get(name) if value is None else value
        if value is not None:
            chosen[name] = value

    if options.sampler and family.schedule == "uniform":
        raise UserError(f"A sampler fills masks, and {family.name} models have none. Leave --sampler out.")
    if chosen.get("cache", "none") != "none" and not family.can_cache:
        raise UserError(f"{family.name} models have no cache. Pass --cache none.")
    if options.sampler:  # It takes the place of these rules.
        chosen = {name: value for name, value in chosen.items() if name not in ("threshold", "factor")}
    elif options.sampler_args:
        raise UserError("sampler_args is set, and there is no sampler to take it. Pass --sampler too.")
    canvas = chosen["max_new_tokens"]
    if family.block_causal and chosen.get("cache") == "prefix":
        del chosen["cache"]  # Finished blocks are always kept, which is exact.
    chosen.setdefault(
        "block_length", canvas if family.one_block and not is_approximate(chosen) else family.block_length
    )
    blocks, block_steps = -(-canvas // chosen["block_length"]), family.block_steps or chosen["block_length"]
    chosen.setdefault("steps", blocks * block_steps if family.block_causal else canvas)
    chosen |= {"sampler": options.sampler and sampler_name(options.sampler), "sampler_args": options.sampler_args}
    if not family.block_causal:  # There it is part of the attention, however short the reply.
        chosen["block_length"] = min(chosen["block_length"], canvas)
    return Sampling(**chosen)


def unused_by(family: Family) -> set[str]:
    """The decoding options that mean nothing to a family."""
    return {*family.unused, *(name for name in names_with(Trait.FAMILY) if name not in family.defaults)}


def likelihood_block_length(options: Options, family: Family) -> int | None:
    return (options.block_length or family.block_length) if family.block_causal else None


def thinking_switch(options: Options, family: Family) -> dict[str, bool]:
    """The chat template's variable, if the user or the family sets it."""
    thinks = family.enable_thinking if options.enable_thinking is None else options.enable_thinking
    return {} if thinks is None else {"enable_thinking": thinks}


def ignored_arguments(task_arguments: dict[str, Any]) -> list[str]:
    """Generation arguments of a task that have no meaning for a diffusion model."""
    return sorted(task_arguments.keys() - {*_SAMPLING, *LENGTH_NAMES, "until", "do_sample", "suffix", "add_bos_token"})
