"""Decides a run's settings by merging layers of values. Each value keeps a record of who set it.

The order is that of `SetBy`: the user, the recipe, what the model needs, the task, the default. The first layer that
sets an option decides it. `off` skips the recipe and the model, and leaves the option to the task and the default. For
an option with the trait SWITCHES_OFF, such as `threshold`, `off` skips the task and the default too.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from dllm_runner.options import SPECS, Options
from dllm_runner.options.declaring import OFF, Choice, SetBy, Trait


class Layer(NamedTuple):
    set_by: SetBy
    values: Mapping[str, Any]  # By option. None sets nothing.
    reason: str = ""  # Shown to the user, after "since".


def resolve(options: Options, *layers: Layer) -> Options:
    """Fills in the options that are not set yet. Pass the layers in order of precedence, with the highest first."""
    choices, values = dict(options.choices), {}
    for layer in layers:
        for name, given in layer.values.items():
            if given is not None and _is_open(name, choices.get(name), layer.set_by):
                spec = SPECS[name]
                values[name] = spec.parse(f"The {layer.set_by}'s {name}", given)
                choices[name] = Choice(OFF if spec.is_off(given) else values[name], layer.set_by, layer.reason)
    return replace(options, **values, choices=choices) if values else options


def _is_open(name: str, held: Choice | None, to: SetBy) -> bool:
    if held is None:
        return True
    if held.value != OFF or to not in (SetBy.TASK, SetBy.DEFAULT):
        return False
    return Trait.SWITCHES_OFF not in SPECS[name].traits or held.set_by not in (SetBy.USER, SetBy.RECIPE)
