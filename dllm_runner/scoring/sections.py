"""Reads our own sections of a task file. They stand under `metadata`, which lm-eval ignores."""

from collections.abc import Mapping
from typing import Any

import jinja2
from lm_eval.utils import apply_template

from dllm_runner.errors import UserError, did_you_mean

_TYPE_NAMES = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "a mapping"}


def read_section(config: dict[str, Any], name: str, types: dict[str, type], required: str) -> dict[str, Any] | None:
    """The checked section `metadata.NAME`, or None if the task has none. `types` has the type of each allowed key."""
    metadata = config.get("metadata")
    if not isinstance(metadata, dict) or name not in metadata:
        return None
    section = metadata[name]
    if not isinstance(section, dict) or required not in section:
        raise UserError(f"metadata.{name} in the task file needs the key `{required}`. Add it.")
    for key, value in section.items():
        if key not in types:
            raise UserError(f"metadata.{name} has the unknown key {key!r}.{did_you_mean(str(key), types)}")
        if type(value) is not types[key]:
            raise UserError(f"metadata.{name}.{key} must be {_TYPE_NAMES[types[key]]}, not {value!r}.")
    if config.get("output_type", "generate_until") != "generate_until":
        raise UserError(f"metadata.{name} scores written replies. Set output_type to generate_until.")
    return section


def fill_in(template: str, values: Mapping[str, Any], *, is_name: bool = False) -> str:
    """Renders a column's name or a Jinja template, as lm-eval does. A column of lists gives one item on each line.

    A single word that names no column is refused as a misspelling, unless `is_name` allows it as literal text.
    """
    if template in values:
        value = values[template]
        return "\n".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)
    if template.isidentifier() and not is_name:
        raise UserError(f"The data has no column {template!r}.{did_you_mean(template, values)}")
    try:
        return apply_template(template, dict(values))
    except jinja2.TemplateError as error:
        raise UserError(
            f"The task's template {template[:60]!r} failed: {error}. It can use {', '.join(values)}."
        ) from None
