"""What a sweep varies, from its flags and its recipe, and the settings that follow from that."""

import itertools
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.options import SPECS, Options, names_with
from dllm_runner.options.declaring import OFF, SetBy, Trait
from dllm_runner.options.recipes.reading import Recipe
from dllm_runner.options.user_functions import UNTRUSTED
from dllm_runner.report.tradeoff import Varied
from dllm_runner.results.secrecy import is_address
from dllm_runner.samplers.loading import load_sampler, sampler_name
from dllm_runner.wording import flag

MOST_SETTINGS = 1000
VARIABLE = names_with(Trait.SWEEP)
_ARGUMENT = "sampler_args."
_THRESHOLDS = ["0.9", "0.7", "0.5"]  # The curve that samplers are compared with, unless `threshold` is varied.

Axes = dict[str, list[str]]  # By option, the values that it takes, as text.


@dataclass(frozen=True)
class Grid:
    axes: Axes
    curves: list[list[str]]  # Each is a sampler, followed by its arguments, such as "count=2,4".

    @classmethod
    def of(cls, vary: Sequence[str], curves: Sequence[Sequence[str]], recipe: Recipe, options: Options) -> "Grid":
        """What the user varies or sets takes the place of what the recipe varies, one option or sampler at a time."""
        fixed = {name for name in SPECS if options.set_by(name) == SetBy.USER}
        fixed |= {_ARGUMENT + name for name in options.sampler_args or {}}
        axes = {name: values for name, values in recipe.vary.items() if name not in fixed} | _parse_axes(vary)
        saved = {sampler_name(sampler): arguments for sampler, *arguments in recipe.curves}
        typed = [[sampler, *(arguments or saved.get(sampler_name(sampler), []))] for sampler, *arguments in curves]
        replaced = {sampler_name(curve[0]) for curve in typed}
        grid = cls(axes, [*(curve for curve in recipe.curves if sampler_name(curve[0]) not in replaced), *typed])
        grid._refuse_untrusted_samplers()
        return grid

    def settings(self) -> list[Varied]:
        """Every setting to run. Those of one model come together, so that each model is loaded once."""
        _check(self.axes)
        axes = dict(self.axes)
        models = _combinations({"model": axes.pop("model")} if "model" in axes else {})
        methods = _with_sampler_curves(axes, self.curves) if self.curves else _combinations(axes)
        _refuse_too_many(len(models) * len(methods))
        return [{**model, **method} for model in models for method in methods]

    def _refuse_untrusted_samplers(self) -> None:
        """A recipe alone never runs Python. The message has the flags by which the user can name the same files."""
        flags = [["--curve", sampler] for sampler, *_ in self.curves if sampler.startswith(UNTRUSTED)]
        if UNTRUSTED in (samplers := ",".join(self.axes.get("sampler", []))):
            flags.append(["--vary", f"sampler={samplers}"])
        if flags:
            words = shlex.join(word.replace(UNTRUSTED, "") for own in flags for word in own)
            raise UserError(
                "The recipe's samplers are Python code, which would run with all your rights. "
                f"If you trust them, pass {words}"
            )


def _parse_axes(texts: Sequence[str]) -> Axes:
    """Each text is like "threshold=0.5,0.9"."""
    axes: Axes = {}
    for text in texts:
        name, _, listed = text.partition("=")
        if (name := name.strip().replace("-", "_")) in axes:
            raise UserError(f"The sweep repeats an option, {name}. Give all its values in one list.")
        axes[name] = [value.strip() for value in listed.split(",")]
    return axes


def _check(axes: Axes) -> None:
    for name, values in axes.items():
        if name == _ARGUMENT.rstrip("."):
            raise UserError("Vary one of the sampler's arguments at a time, as in sampler_args.count=1,2,4.")
        if name not in VARIABLE and not name.startswith(_ARGUMENT):
            advice = did_you_mean(name, VARIABLE) or f" Choose from {', '.join(VARIABLE)}."
            raise UserError(f"Cannot vary {name!r}.{advice}")
        if not (values and all(values)):
            raise UserError(f"{name} lacks a value. Write it as threshold=0.5,0.9, with `off` for no value.")
        if name == "model" and any(map(is_address, values)):  # An address may hold a key, and labels are stored.
            raise UserError(f"A sweep cannot vary a server. Give its address as {flag('model')}, in a run of its own.")
        parsed = values if name not in SPECS else [SPECS[name].parse(name, _as_option(name, value)) for value in values]
        if len(set(map(repr, parsed))) < len(values):
            raise UserError(f"{name}={','.join(values)} repeats a value. Name each once.")


def _combinations(axes: Axes) -> list[Varied]:
    _refuse_too_many(math.prod(map(len, axes.values())))
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _refuse_too_many(count: int) -> None:
    if count > MOST_SETTINGS:
        raise UserError(f"That is {count:,} runs, and a sweep has at most {MOST_SETTINGS:,}. Vary less.")


def _with_sampler_curves(axes: Axes, curves: Sequence[Sequence[str]]) -> list[Varied]:
    """The settings of each sampler's curve, after those of plain decoding and of a few thresholds to compare with."""
    if any(name.startswith("sampler") for name in axes):
        raise UserError("--curve names the samplers and their arguments. Take them out of --vary.")
    others = {name: values for name, values in axes.items() if name != "threshold"}
    settings = _combinations(others) + _combinations({"threshold": axes.get("threshold", _THRESHOLDS)} | others)
    for sampler, *arguments in curves:
        default = load_sampler(sampler).declared.curve
        if default and not any("," in text or text.startswith(default.partition("=")[0]) for text in arguments):
            arguments.append(default)
        _check(own := _parse_axes([_ARGUMENT + text for text in arguments]))
        settings += [{"sampler": sampler, **values} for values in _combinations(own | others)]
    return list({folder_name(values): values for values in settings}.values())


def options_of(setting: Varied, options: Options, folder: Path) -> Options:
    """The options of one setting's run, whose output is `folder`."""
    values: dict[str, Any] = {name: _as_option(name, text) for name, text in setting.items() if name in SPECS}
    arguments = [f"{name.removeprefix(_ARGUMENT)}={text}" for name, text in setting.items() if name not in SPECS]
    is_plain = "sampler" in values and SPECS["sampler"].is_off(values["sampler"])
    values["sampler_args"] = None if is_plain else [options.sampler_args or {}, *arguments]
    return replace(options, **values, output=str(folder), in_sweep=True)


def _as_option(name: str, value: str) -> str | None:
    """A varied value in the form that its option takes. In a sweep, any option can be `off`, or equally `none`."""
    if SPECS[name].kind in ("switch", "choice") or value.lower() not in (OFF, "none"):
        return value
    return OFF if SPECS[name].is_off(OFF) else None


def folder_name(setting: Varied) -> str:
    """The name depends on this setting alone, so that a sweep over more values finds the runs of an earlier one."""

    def safe(value: str) -> str:
        if re.fullmatch(r"[\w.-]{1,32}", value):
            return value
        ending = re.sub(r"[^\w.-]", "_", Path(value).name)[-24:]
        return f"{ending}-{xxhash.xxh32_hexdigest(value.encode())}"

    return "+".join(f"{name}={safe(value)}" for name, value in sorted(setting.items())) or "plain"


def with_short_paths(settings: list[Varied]) -> list[Varied]:
    """For labels: cuts the paths of models, adaptors and samplers to the fewest last parts that tell them apart."""
    for name in ("model", "adaptor", "sampler"):
        ends = _distinct_ends({values[name] for values in settings if name in values})
        settings = [{**values, name: ends[values[name]]} if name in values else values for values in settings]
    return settings


def _distinct_ends(paths: set[str]) -> dict[str, str]:
    fewest = {path: 2 if re.fullmatch(r"v\d+", Path(path).name) else 1 for path in paths}  # A registry's NAME/v1.
    for depth in range(1, max((len(Path(path).parts) for path in paths), default=0) + 1):
        ends = {path: "/".join(Path(path).parts[-max(depth, fewest[path]) :]) or path for path in paths}
        if len(set(ends.values())) == len(paths):
            return ends
    return {path: path for path in paths}
