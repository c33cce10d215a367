"""Finds mistakes in the text of a user's YAML task, and reports each with its file, line and key."""

from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from lm_eval.api import registry
from lm_eval.api.task import ALL_OUTPUT_TYPES
from lm_eval.config.group import GroupConfig
from lm_eval.config.task import TaskConfig

from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.lm_eval_internals import load_yaml
from dllm_runner.tasks.catalog.yaml_keys import Key, read_keys

_TASK_KEYS = {field.name for field in fields(TaskConfig)} | {"include", "task_list"}
_GROUP_KEYS = {field.name for field in fields(GroupConfig)}
_KINDS: dict[type, tuple[str, tuple[str, ...]]] = {
    str: ("text", ("task", "dataset_path", "output_type", "target_delimiter", "fewshot_delimiter", "gen_prefix")),
    int: ("a whole number", ("num_fewshot", "repeats")),
    list: ("a list, each item led by a dash", ("metric_list", "filter_list")),
    dict: ("indented keys and values", ("dataset_kwargs", "generation_kwargs", "fewshot_config")),
}


def check_readable(path: Path) -> None:
    read_keys(path)
    try:
        load_yaml(path, resolve_func=False)
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path}: lm-eval cannot read it ({' '.join(str(error).split())}). Correct that.") from None


def check_task_file(path: Path, overrides: dict[str, Any] | None = None) -> None:
    """Makes every check that needs neither the data nor the task's code. `overrides` are keys that a group adds."""
    written = read_keys(path)
    _check_no_repeats(written)
    keys = {key.name: key for key in written}
    config = load_yaml(path, resolve_func=False)
    if "class" in config:
        return  # The class decides what its keys mean.

    is_group = "group" in config
    known = _TASK_KEYS | _GROUP_KEYS if is_group else _TASK_KEYS
    for name, key in keys.items():
        if name not in known and name != "<<":
            raise UserError(f"{key}: lm-eval has no such key.{did_you_mean(name, known)} Correct or delete it.")
        if config.get(name) is not None and not any(key.functions()) and not (is_group and name == "task"):
            try:
                _check_value(name, config)
            except UserError as error:
                raise UserError(f"{key}: {error}") from None
    _check_complete(path, config | (overrides or {}))


def _check_no_repeats(keys: list[Key]) -> None:
    first: dict[tuple[Path, str], Key] = {}
    for key in keys:
        earlier = first.setdefault((key.path, key.name), key)
        if earlier.line != key.line and str(earlier.value.value) != str(key.value.value):
            raise UserError(f"{key}: line {earlier.line} sets this key too. Keep one of them.")


def _check_value(name: str, config: dict[str, Any]) -> None:
    value = config[name]
    for kind, (words, names) in _KINDS.items():
        if name in names and not isinstance(value, kind):
            raise UserError(f"expected {words}, not {value!r}.")
    if name == "output_type":
        _check_known("output type", value, ALL_OUTPUT_TYPES)
    # A task with code of its own can register metrics and filters. A `!function` reads as an absolute path here.
    if any(isinstance(other, str) and Path(other).is_absolute() for other in config.values()):
        return
    for metric in _items(value, "metric") if name == "metric_list" else ():
        # lm-eval looks up an unknown metric in Hugging Face's `evaluate`, so only a near miss of a known name is
        # refused.
        if did_you_mean(str(metric["metric"]), registry.metric_registry.keys()) and not metric.get("hf_evaluate"):
            _check_known("metric", metric["metric"], registry.metric_registry.keys())
        _check_known("aggregation", metric.get("aggregation", "mean"), registry.aggregation_registry.keys())
    for pipeline in _items(value, "name", "filter") if name == "filter_list" else ():
        for step in _items(pipeline["filter"], "function"):
            _check_known("filter", step["function"], registry.filter_registry.keys())


def _check_known(what: str, value: Any, known: Collection[str]) -> None:
    if not isinstance(value, str) or (value not in known and not Path(value).is_absolute()):
        advice = did_you_mean(str(value), known) or f" Choose from {', '.join(sorted(known))}."
        raise UserError(f"there is no {what} {value!r}.{advice}")


def _items(items: Any, *names: str) -> list[dict[str, Any]]:
    if not isinstance(items, list) or not all(isinstance(item, dict) and item.keys() >= set(names) for item in items):
        raise UserError(f"expected a list whose items have {' and '.join(names)}, not {items!r}.")
    return items


def _check_complete(path: Path, config: dict[str, Any]) -> None:
    needed: list[tuple[str, ...]] = [("task",)]
    if "group" not in config:
        has_pinned_data = isinstance(config.get("metadata"), dict) and "paper_protocol" in config["metadata"]
        needed += [] if has_pinned_data else [("dataset_path", "custom_dataset")]
        needed += [("test_split", "validation_split")]
        needed += [("doc_to_text", "use_prompt"), ("doc_to_target", "use_prompt")]
        needed += [("doc_to_choice", "use_prompt")] if config.get("output_type") == "multiple_choice" else []
    for names in needed:
        if all(config.get(name) is None for name in names):
            raise UserError(f"{path}: the key {names[0]!r} is missing or empty. Add it.")
