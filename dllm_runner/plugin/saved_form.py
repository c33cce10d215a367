"""Reads a saved form: its fields, the values of fields that the form once had, and More options."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.options import SPECS
from dllm_runner.options.declaring import OFF, split_pairs
from dllm_runner.plugin.fields import (
    AUTO,
    FIELDS,
    IGNORE_DATASET,
    NO_RECIPE,
    SHOWN,
    SPEEDS,
    TYPED_TASKS,
    field_name,
    is_tristate,
)
from dllm_runner.results import upgrade

_QUOTES = {'"': '"', "'": "'", "“": "”"}
_SYNTAX = 'Write pairs such as seed=1 system_instruction="Be brief.", with quotes around a value that has spaces.'


def read_form(saved: dict[str, Any]) -> dict[str, Any]:
    """The typed value of every option that the form sets. The apps' other keys are left out."""
    more = read_more_options(saved.get("more_options") or "")
    values = _read_fields(saved, skip=(*more, "more_options"))
    values |= SPEEDS.get(more.get("speed") or values.get("speed", ""), {}) | more
    values = {name: value for name, value in values.items() if name != "speed" and value is not None}
    values = upgrade.experiments(values)
    if further := (*values.pop("other_tasks", ()), *values.pop(TYPED_TASKS, ())):
        values["tasks"] = (*values.get("tasks", ()), *further)
    if values.pop(IGNORE_DATASET, False):
        values.pop("dataset_name", None)
    if recipe_file := values.pop("recipe_file", None):
        if "recipe" in values:
            raise UserError(
                f"This job has two recipes, {values['recipe']} and {recipe_file}. "
                f"Set {field_name('recipe')} to {NO_RECIPE}, or put recipe_file= in More options."
            )
        values["recipe"] = recipe_file
    return values


def without_declarations(parameters: dict[str, Any]) -> dict[str, Any]:
    """A job that is launched through 0.40's API gets a field's whole declaration where it has no value."""
    return {name: value.get("default") if isinstance(value, dict) else value for name, value in parameters.items()}


def resumed_form(saved: dict[str, Any], form_of_job: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    """With resume=JOB in More options, that job's form. Further pairs in More options override it."""
    text = saved.get("more_options") or ""
    if not (job_id := (more := read_more_options(text)).get("resume")):
        return saved
    earlier = resumed_form(without_declarations(form_of_job(job_id.removeprefix("#"))), form_of_job)

    def pairs(text: str, *left_out: str) -> list[str]:
        return [f"{name}={value}" for name, value in split_pairs(text, ";") if name.replace("-", "_") not in left_out]

    kept = pairs(earlier.get("more_options") or "", *more, "overwrite")  # Overwriting again would lose the answers.
    return earlier | {"overwrite": False, "more_options": "\n".join([*kept, *pairs(text, "resume")])}


def hidden_values(saved: dict[str, Any]) -> dict[str, Any]:
    """The saved values that still apply, though the form has no field for them."""
    overridden = read_more_options(saved.get("more_options") or "")
    overridden |= SPEEDS.get(overridden.get("speed") or _read_field("speed", saved.get("speed")), {})
    return upgrade.experiments(_read_fields(saved, skip=(*SHOWN, *overridden)))


def read_more_options(text: str) -> dict[str, Any]:
    """Reads each value as the command line would. An empty value gives None, which drops a saved value."""
    texts: dict[str, str] = {}
    for name, value in _pairs(text):
        if name not in FIELDS or name == "more_options":
            raise UserError(f"More options: there is no option {name!r}.{did_you_mean(name, FIELDS) or f' {_SYNTAX}'}")
        if name in texts and name != "vary":
            raise UserError(f"More options sets {name} twice. Keep one. {_SYNTAX}")
        texts[name] = f"{texts[name]}; {value}" if name in texts else value
    try:
        return {name: _read_flag(name, value) for name, value in texts.items()}
    except UserError as error:
        raise UserError(f"More options: {error}") from None


def as_pairs(values: dict[str, Any]) -> str:
    """Writes options in the syntax of More options."""

    def write(value: Any) -> str:
        if isinstance(value, bool):
            return "on" if value else "off"
        if isinstance(value, str):
            return value if re.fullmatch(r"[^\s;]+", value) else f"'{value}'" if '"' in value else f'"{value}"'
        return json.dumps(value, ensure_ascii=False)

    return " ".join(f"{name}={write(value)}" for name, value in values.items())


def _pairs(text: str) -> Iterator[tuple[str, str]]:
    """Each option's name, and its value without the quotes around it."""
    try:
        for name, value in split_pairs(text, ";"):
            closing = _QUOTES.get(value[:1])
            if closing and value.find(closing, 1) != len(value) - 1:
                raise UserError(f"the quotes around the value of {name} do not match.")
            yield name.replace("-", "_"), value[1:-1] if closing else value
    except UserError as error:
        raise UserError(f"More options: {error} {_SYNTAX}") from None


def _read_flag(name: str, text: str) -> Any:
    spec = replace(SPECS.get(name, FIELDS[name]), aliases=FIELDS[name].aliases)
    return OFF if spec.is_off(text) else spec.parse(name, text) if text else None


def _read_fields(saved: dict[str, Any], skip: tuple[str, ...]) -> dict[str, Any]:
    """Leaves out the fields that have their default value, since those must not override a recipe."""
    values = {name: _read_field(name, saved.get(name)) for name in FIELDS if name not in skip}
    return upgrade.saved_form(
        {name: value for name, value in values.items() if value not in (FIELDS[name].default, None)}
    )


def _read_field(name: str, value: Any) -> Any:
    spec = FIELDS[name]
    is_blank = isinstance(value, str) and not value.strip(" ")  # A lone newline is a stop string.
    if is_blank or (is_tristate(spec) and value == AUTO):
        return spec.default
    if spec.is_off(value):
        return OFF
    if name != "limit":
        return spec.parse(field_name(name) if name in SHOWN else name, value)
    try:
        share = spec.parse(name, value)
    except UserError:
        raise UserError(
            f"{field_name(name)} must be a share above 0 and up to 1, not {value!r}. "
            "For a count of questions, put max_samples=50 in More options."
        ) from None
    return round(share, 9)  # lm-eval rounds up, so a slider's 0.15000000000000002 would add a document.
