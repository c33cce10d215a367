"""Loads a selected task: reads its config, finds its data, and builds the lm-eval task."""

import glob
import inspect
from collections.abc import Callable
from copy import deepcopy
from functools import wraps
from pathlib import Path
from typing import Any

import xxhash
from lm_eval import defaults
from lm_eval.api.task import Task

from dllm_runner.errors import TaskError, UserError
from dllm_runner.lm_eval_internals import BUILTIN_TASKS, load_yaml, upgrading_function_names
from dllm_runner.models.sources import digest_files
from dllm_runner.options import Options
from dllm_runner.options.declaring import SetBy
from dllm_runner.scoring.code.builtin import builtin_code_defused
from dllm_runner.scoring.repeats import add_repeats
from dllm_runner.tasks.building import build_task
from dllm_runner.tasks.catalog.selection import SelectedTask
from dllm_runner.tasks.catalog.tracing import check_loaded, check_syntax, users_file
from dllm_runner.tasks.data import check_sentence_splitter, loading_data, without_script
from dllm_runner.tasks.tables.task import table_task
from dllm_runner.tasks.targets import mend_targets
from dllm_runner.wording import copy_the_task, flag


def check_task(selected: SelectedTask, options: Options) -> None:
    """Makes the checks that need only the task's file, before any of its code or data is loaded."""
    check_syntax(selected)
    config = read_config(selected, resolve_functions=False)
    if config.get("unsafe_code") and not options.allow_code_execution:
        consent = flag("allow_code_execution", True, verb="pass")
        raise UserError(f"{selected.task_name} runs code that the model writes. To allow that, {consent}.")
    if config.get("doc_to_image") or config.get("doc_to_audio"):
        raise UserError(f"{selected.task_name} needs images or sound, and these models read only text. Leave it out.")
    # RULER would load the model's tokenizer with the checkpoint's own code.
    if selected.path and selected.path.parent == BUILTIN_TASKS / "ruler":
        raise UserError(
            f"{selected.task_name} sizes its prompts with a tokenizer. First {copy_the_task()}, and "
            "name one that transformers can load under `metadata: {tokenizer: ...}`."
        )


def read_config(selected: SelectedTask, *, resolve_functions: bool) -> dict[str, Any]:
    """Without `resolve_functions`, each `!function` stays a string, and its module is not imported."""
    config = {} if selected.inline or selected.is_table else load_yaml(selected.path, resolve_func=resolve_functions)
    return config | deepcopy(selected.overrides) | {"task": selected.task_name}


def load_task(selected: SelectedTask, options: Options, warn: Callable[[str], None]) -> Task:
    check_sentence_splitter(read_config(selected, resolve_functions=False))
    with builtin_code_defused(), upgrading_function_names():
        config = read_config(selected, resolve_functions=True)
    if selected.path:
        config |= table_task(selected.path, options, warn, as_loss=selected.as_loss) if selected.is_table else {}
        _anchor_data_paths(config, selected.path.parent)
        for part in (config, config.get("fewshot_config") or {}):
            if inspect.isfunction(part.get("process_docs")) and BUILTIN_TASKS not in selected.path.parents:
                part["process_docs"] = _tied_to_its_source(part["process_docs"])
    if config.get("dataset_path"):
        name, arguments = config["dataset_path"], config.get("dataset_kwargs") or {}
        config["dataset_path"] = options.locate_dataset(name)
        if config["dataset_path"] != name and options.set_by("data_dir") != SetBy.USER:
            arguments.pop("trust_remote_code", None)  # The task trusts the Hub's script, and not a recipe's folder.
        config = without_script(config) | config
    with loading_data():
        task = _build_from_its_splits(selected, config, options)
    check_loaded(selected, task)
    mend_targets(task)
    add_repeats(task, options, warn)
    task.set_config("num_fewshot", _shots(task.get_config("num_fewshot"), options))
    task.set_fewshot_seed(defaults.DEFAULT_OTHER_SEED)
    return task


def _shots(own: int | None, options: Options) -> int:
    """The number of few-shot examples. As in lm-eval, a task that says 0 keeps 0, whatever the option says."""
    return options.num_fewshot if own != 0 and options.num_fewshot is not None else own or 0


def _build_from_its_splits(selected: SelectedTask, config: dict[str, Any], options: Options) -> Task:
    """Builds the task, and explains a missing split, for which lm-eval raises a bare KeyError.

    lm-eval opens the split of the few-shot examples even for 0 shots. If it is missing then, the task is built without.
    """
    scored = config.get("test_split") or config.get("validation_split")
    examples = (config.get("fewshot_config") or {}).get("split") or config.get("fewshot_split")
    examples = examples or config.get("training_split") or config.get("validation_split")
    try:
        return build_task(config, options)
    except KeyError as error:
        lacks = f"{config.get('dataset_path')} has no split {error}"
        if error.args == (scored,) and not users_file(selected):  # For a user's file, the caller names the line.
            raise TaskError(f"{lacks}, which is the one to score. Add it.") from error
        if error.args == (scored,) or error.args != (examples,):
            raise
        if shots := _shots(config.get("num_fewshot"), options):
            raise TaskError(
                f"{lacks}, from which the {shots} examples come. Add it, or {flag('num_fewshot', 0, verb='pass')}."
            ) from error
    unused: dict[str, Any] = {"fewshot_split": None, "training_split": None, "fewshot_config": {"samples": []}}
    unused |= {"validation_split": None} if config.get("test_split") else {}
    return _build_from_its_splits(selected, config | unused, options)


def _tied_to_its_source(process_docs: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Makes datasets' cache depend on the task's Python files.

    datasets caches a `map` under its function's name, so an edit to the task's code would otherwise have no effect.
    """
    modules = sorted(Path(inspect.getfile(process_docs)).parent.glob("*.py"))
    code = digest_files(modules)

    @wraps(process_docs)
    def process(docs: Any) -> Any:
        fingerprint = xxhash.xxh3_64_hexdigest(f"{docs._fingerprint} {code}".encode())
        return process_docs(docs.select(range(len(docs)), new_fingerprint=fingerprint))

    return process


def _anchor_data_paths(config: dict[str, Any], folder: Path) -> None:
    """Makes data paths relative to the task's folder. A path that is not found there is left as it is."""

    def anchor(value: Any, base: Path = folder) -> Any:
        if isinstance(value, dict):
            return {split: anchor(files, base) for split, files in value.items()}
        if isinstance(value, list):
            return [anchor(file, base) for file in value]
        return str(base / value) if isinstance(value, str) and glob.glob(value, root_dir=folder) else value  # noqa: PTH207

    arguments = config.get("dataset_kwargs") or {}
    for key in arguments.keys() & {"data_files", "data_dir"}:
        # Files are glob patterns, and a folder's name can hold brackets.
        arguments[key] = anchor(arguments[key], Path(glob.escape(str(folder))) if key == "data_files" else folder)
    # A built-in task means the Hub's data set, even where one of lm-eval's own folders has its name.
    if (
        not arguments.keys() & {"data_files", "data_dir"}
        and BUILTIN_TASKS not in folder.parents
        and "dataset_path" in config
    ):
        config["dataset_path"] = anchor(config["dataset_path"])
