"""Traces an error in a user's YAML task back to the file and key that caused it."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from dllm_runner.errors import WORDED, TaskError, UserError, did_you_mean, explain
from dllm_runner.lm_eval_internals import BUILTIN_TASKS, filters_of
from dllm_runner.patching import patched
from dllm_runner.tasks.catalog.checks import check_readable, check_task_file
from dllm_runner.tasks.catalog.index import OWN_TASKS
from dllm_runner.tasks.catalog.selection import SelectedTask
from dllm_runner.tasks.catalog.yaml_keys import Key, read_keys

# The key that each of lm-eval's methods acts on.
_KEY_OF_METHOD = {
    "doc_to_text": "doc_to_text",
    "doc_to_target": "doc_to_target",
    "doc_to_choice": "doc_to_choice",
    "download": "dataset_path",
    "test_docs": "test_split",
    "validation_docs": "validation_split",
    "training_docs": "training_split",
    "fewshot_docs": "fewshot_split",
    "resolve_field": "description",
    "doc_to_prefix": "gen_prefix",
    "build_filter_ensemble": "filter_list",
    "apply_filters": "filter_list",
    "process_results": "metric_list",
}


def check_syntax(selected: SelectedTask) -> None:
    if path := users_file(selected):
        check_readable(path)


@contextmanager
def naming_the_key(selected: SelectedTask) -> Iterator[None]:
    """Use this around loading a task. A mistake in the task's file becomes a TaskError, which fails only that task."""
    if (path := users_file(selected)) and not selected.inline:
        try:
            check_task_file(path, selected.overrides)
        except UserError as error:
            raise TaskError(str(error)) from None
    try:
        # Importing a task's module would leave __pycache__ in the folder that holds its data.
        with patched(sys, dont_write_bytecode=True) if path else nullcontext():
            yield
    except Exception as error:
        if (located := locate_error(selected, error)) is error:
            raise
        raise located from error


def locate_error(selected: SelectedTask, error: Exception) -> Exception:
    """Prefixes the error with the file and key that caused it. Our own errors, and built-in tasks', are unchanged."""
    if isinstance(error, WORDED) or not (path := users_file(selected)):
        return error
    located = TaskError(_locate(path, error))
    located.__cause__ = error
    return located


def check_loaded(selected: SelectedTask, task: Any) -> None:
    """Checks a loaded task for mistakes that lm-eval accepts, or would notice only when it scores the replies."""
    if not (path := users_file(selected)) or "class" in (keys := {key.name: key for key in read_keys(path)}):
        return
    try:
        for build in (build for ensemble in filters_of(task) for build in ensemble.filters):
            build()
    except Exception as error:
        raise TaskError(f"{keys.get('filter_list', path)}: {explain(error)}") from error
    # A misspelt column is a valid template with no variables, so replies would be scored against its name.
    if task.config.process_results is not None:  # Its own scorer may never read the target.
        keys.pop("doc_to_target", None)
    for name in sorted(keys.keys() & {"doc_to_text", "doc_to_target"}):
        value, fixed_choices = task.get_config(name), task.get_config("doc_to_choice")
        is_a_choice = isinstance(fixed_choices, list) and value in fixed_choices
        if isinstance(value, str) and value.isidentifier() and value not in task.features and not is_a_choice:
            raise TaskError(
                f"{keys[name]}: the data has no column {value!r}, only {', '.join(task.features)}."
                f"{did_you_mean(value, task.features)} For fixed text, write \"{{{{ '{value}' }}}}\"."
            )


def _locate(path: Path, error: Exception) -> str:
    keys = {key.name: key for key in read_keys(path)}
    functions = {(file, name): key for key in keys.values() for _, file, name in key.functions()}
    functions |= {(file, "<module>"): key for (file, _), key in functions.items()}
    # A module or function that cannot be imported leaves no frame, so only the message shows which it was.
    named = (
        key for (file, name), key in functions.items() if re.search(rf"'({name}|{file.stem})'|{file.name}", str(error))
    )
    place: Key | Path = next(named, path) if isinstance(error, ImportError | AttributeError | SyntaxError) else path
    for frame in traceback.extract_tb(error.__traceback__):
        if key := functions.get((Path(frame.filename), frame.name)):
            return f"{key}: {explain(error)} ({Path(frame.filename).name}, line {frame.lineno})"
        if "lm_eval" in Path(frame.filename).parts:
            place = keys.get(_KEY_OF_METHOD.get(frame.name, ""), place)
    if isinstance(place, Key) and place.name.endswith("_split") and isinstance(error, KeyError):
        return f"{place}: the data has no split {error}. Name one that it has; a lone data file is the split 'train'."
    if isinstance(place, Key) and place.name == "dataset_path" and isinstance(error, FileNotFoundError):
        place = keys.get("dataset_kwargs", place) if "Unable to find" in str(error) else place
    return f"{place}: {explain(error)}"


def users_file(selected: SelectedTask) -> Path | None:
    """The task's YAML file, unless it is lm-eval's or ours."""
    if selected.path is None or selected.is_table or any(map(selected.path.is_relative_to, (BUILTIN_TASKS, OWN_TASKS))):
        return None
    return selected.path
