"""Completes the options with a task's own settings and the defaults, and turns them into decoding settings."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from dllm_runner.diffusion.sampling import Sampling
from dllm_runner.errors import UserError
from dllm_runner.families.family import Family
from dllm_runner.options import Options, is_approximate, names_with
from dllm_runner.options.declaring import SetBy, Trait
from dllm_runner.options.settings import Layer, resolve
from dllm_runner.samplers.loading import sampler_name
from dllm_runner.wording import flag

DEFAULT_MC_NUM = 128
DEFAULT_LENGTH = 256
LENGTH_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")  # The first one set wins.
# The decoding options that a task may set too. A task may not name a sampler, since that is code.
_SAMPLING = tuple(field.name for field in fields(Sampling) if not field.name.startswith("sampler"))


def with_task_and_defaults(options: Options, arguments: Mapping[str, Any], family: Family | None) -> Options:
    """`arguments` are a task's generation arguments. `family` is None for a backend."""
    stops = arguments.get("until") or ()
    of_task = {name: arguments.get(name) for name in _SAMPLING} | {
        "max_new_tokens": length_in(arguments),
        "until": [stops] if isinstance(stops, str) else list(map(str, stops)),
    }
    if arguments.get("do_sample") is False:
        of_task["temperature"] = 0
    defaults = {"max_new_tokens": DEFAULT_LENGTH, **(family.defaults if family else {})}
    return resolve(options, Layer(SetBy.TASK, of_task), Layer(SetBy.DEFAULT, defaults))


def length_in(arguments: Mapping[str, Any]) -> int | None:
    """The longest reply that a task's generation arguments allow, under any of its names."""
    return next(filter(None, map(arguments.get, LENGTH_NAMES)), None)


def sampling_of(options: Options, family: Family) -> Sampling:
    """The decoding settings, from resolved options. Unset steps and blocks follow from the reply's length."""
    family = family.in_mode(options.mode)
    values = {name: getattr(options, name) for name in set(_SAMPLING) - unused_by(family)}
    chosen = {name: value for name, value in values.items() if value is not None}
    if options.sampler and family.schedule == "uniform":
        raise UserError(f"A sampler fills masks, and {family.name} models have none. Leave {flag('sampler')} out.")
    if options.sampler and options.mode not in (None, "diffusion"):
        raise UserError(
            f"A sampler decodes by diffusion, and mode is {options.mode}. "
            f"Leave out {flag('sampler')} or {flag('mode')}."
        )
    if chosen.get("cache", "none") != "none" and not family.can_cache:
        raise UserError(f"{family.name} models have no cache. {flag('cache', 'none', verb='Pass')}.")
    if options.sampler:  # A sampler decides for itself how many tokens to commit.
        chosen = {name: value for name, value in chosen.items() if name not in ("threshold", "factor")}
    elif options.sampler_args:
        raise UserError(f"sampler_args is set, and there is no sampler to take it. {flag('sampler', verb='Pass')} too.")
    canvas = chosen["max_new_tokens"]
    if family.block_causal and chosen.get("cache") == "prefix":
        del chosen["cache"]  # Finished blocks are always kept, which is exact.
    chosen.setdefault(
        "block_length", canvas if family.one_block and not is_approximate(chosen) else family.block_length
    )
    family.checked_block_length(chosen["block_length"])
    blocks, block_steps = -(-canvas // chosen["block_length"]), family.block_steps or chosen["block_length"]
    chosen.setdefault("steps", blocks * block_steps if family.block_causal else canvas)
    chosen |= {"sampler": options.sampler and sampler_name(options.sampler), "sampler_args": options.sampler_args}
    if not family.block_causal:  # A block-causal model's attention needs the full block length.
        chosen["block_length"] = min(chosen["block_length"], canvas)
    return Sampling(**chosen)


def resolve_sampling(options: Options, arguments: Mapping[str, Any], family: Family) -> Sampling:
    return sampling_of(with_task_and_defaults(options, arguments, family), family)


def unused_by(family: Family) -> set[str]:
    """The decoding options that mean nothing to a family."""
    return {*family.unused, *(name for name in names_with(Trait.FAMILY) if name not in family.defaults)}


def likelihood_block_length(options: Options, family: Family) -> int | None:
    if family.in_mode(options.mode).exact_likelihood:
        return 1  # Each token is then scored from the tokens before it.
    return family.checked_block_length(options.block_length or family.block_length) if family.block_causal else None


def likelihood_guidance(options: Options, family: Family) -> float:
    return 0.0 if "cfg_scale" in family.unused else options.cfg_scale or 0.0


def thinking_switch(options: Options, family: Family) -> dict[str, bool]:
    """The chat template's `enable_thinking` variable, if the user or the family sets it."""
    thinks = family.enable_thinking if options.enable_thinking is None else options.enable_thinking
    return {} if thinks is None else {"enable_thinking": thinks}


def ignored_arguments(task_arguments: Mapping[str, Any]) -> list[str]:
    """Generation arguments of a task that have no meaning for a diffusion model."""
    return sorted(task_arguments.keys() - {*_SAMPLING, *LENGTH_NAMES, "until", "do_sample", "suffix", "add_bos_token"})


class TaskSettings:
    """Resolves the options once for each set of generation arguments. Most tasks have one for all their requests."""

    def __init__(self, options: Options, family: Family | None) -> None:
        self._options, self._family = options, family
        self._resolved: dict[str, Options] = {}

    def __call__(self, arguments: Mapping[str, Any]) -> Options:
        key = repr({name: value for name, value in arguments.items() if name != "suffix"})
        if key not in self._resolved:
            self._resolved[key] = with_task_and_defaults(self._options, arguments, self._family)
        return self._resolved[key]
