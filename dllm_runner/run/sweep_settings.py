"""From `--vary` and `--curve` to the settings of a sweep, each with its options and its folder."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.option_types import OFF, Trait
from dllm_runner.options import SPECS, Options, names_with
from dllm_runner.samplers.loading import load_sampler

MOST_SETTINGS = 1000
VARIABLE = names_with(Trait.SWEEP)
_ARGUMENT = "sampler_args."
_THRESHOLDS = "threshold=0.9,0.7,0.5"


def settings_of(vary: Sequence[str], curves: Sequence[Sequence[str]]) -> list[dict[str, str]]:
    """Each curve is a sampler, and then arguments such as "count=2,4". Plain decoding and `threshold` join them."""
    if not (vary or curves):
        raise UserError("Nothing is varied. Pass --vary, as in --vary threshold=0.5,0.9, or --curve SAMPLER.")
    if not curves:
        return _combinations(vary)
    if any(text.startswith("sampler") for text in vary):
        raise UserError("--curve names the samplers and their arguments. Take them out of --vary.")
    thresholds = [text for text in vary if text.startswith("threshold")]
    vary = [text for text in vary if text not in thresholds]
    settings = _combinations(vary) + _combinations([*(thresholds or [_THRESHOLDS]), *vary])
    for sampler, *arguments in curves:
        default = load_sampler(sampler).declared.curve
        if default and not any("," in text or text.startswith(default.partition("=")[0]) for text in arguments):
            arguments.append(default)
        own = _combinations([*(_ARGUMENT + text for text in arguments), *vary])
        settings += [{"sampler": sampler} | values for values in own]
    return list({_folder_name(values): values for values in settings}.values())


def _combinations(vary: Sequence[str]) -> list[dict[str, str]]:
    choices: dict[str, list[str]] = {}
    for text in vary:
        name, _, listed = text.partition("=")
        name, values = name.strip().replace("-", "_"), [value.strip() for value in listed.split(",")]
        if name == _ARGUMENT.rstrip("."):
            raise UserError("Vary one of the sampler's arguments at a time, as in sampler_args.count=1,2,4.")
        if name not in VARIABLE and not name.startswith(_ARGUMENT):
            advice = did_you_mean(name, VARIABLE) or f" Choose from {', '.join(VARIABLE)}."
            raise UserError(f"Cannot vary {name!r}.{advice}")
        if not all(values):
            raise UserError(f"{text!r} lacks a value. Write it as threshold=0.5,0.9, with `off` for no value.")
        parsed = values if name not in SPECS else [SPECS[name].parse(name, _spelled(name, value)) for value in values]
        if name in choices or len(set(map(repr, parsed))) < len(values):
            raise UserError(f"{text!r} repeats an option or a value. Name each once.")
        choices[name] = values
    if (count := math.prod(map(len, choices.values()))) > MOST_SETTINGS:
        raise UserError(f"That is {count:,} runs, and a sweep has at most {MOST_SETTINGS:,}. Vary less.")
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def _spelled(name: str, value: str) -> str | None:
    """A value as its option takes it. In a sweep, `none` also means `off`, and any option may be off."""
    if SPECS[name].kind in ("switch", "choice") or value.lower() not in (OFF, "none"):
        return value
    return OFF if SPECS[name].is_off(OFF) else None


def _folder_name(values: dict[str, str]) -> str:
    """The same whatever else is swept, so that a wider sweep reuses a narrower one's runs."""

    def safe(value: str) -> str:
        if re.fullmatch(r"[\w.-]{1,32}", value):
            return value
        ending = re.sub(r"[^\w.-]", "_", Path(value).name)[-24:]
        return f"{ending}-{xxhash.xxh32_hexdigest(value.encode())}"

    return "+".join(f"{name}={safe(value)}" for name, value in sorted(values.items())) or "plain"


def shortened(combinations: list[dict[str, str]], name: str) -> list[dict[str, str]]:
    """For labels: each value of an option by as little of the end of its path as tells them all apart."""
    paths = {values[name] for values in combinations if name in values}
    for depth in range(1, max((len(Path(path).parts) for path in paths), default=0) + 1):
        ends = {path: "/".join(Path(path).parts[-depth:]) or path for path in paths}
        if len(set(ends.values())) == len(paths):
            return [values | {name: ends[values[name]]} if name in values else values for values in combinations]
    return combinations


def options_of(texts: dict[str, str], options: Options, folder: Path) -> Options:
    values: dict[str, Any] = {name: _spelled(name, text) for name, text in texts.items() if name in SPECS}
    arguments = [f"{name.removeprefix(_ARGUMENT)}={text}" for name, text in texts.items() if name not in SPECS]
    is_plain = "sampler" in values and SPECS["sampler"].is_off(values["sampler"])
    values["sampler_args"] = None if is_plain else [options.sampler_args or {}, *arguments]
    return replace(options, **values, output=str(folder / _folder_name(texts)))
