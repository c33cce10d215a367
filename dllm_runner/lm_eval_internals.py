"""Every private name of lm-eval that we use, and every patch that we apply to lm-eval, each with its reason.

lm-eval is pinned to one release. Its public entry point makes one blocking call for all tasks, and scores only at the
end. Streaming scores, resuming, and checking tasks before the weights load therefore need its internals.
tests/test_lm_eval_internals.py checks each of these against the pinned release.
"""

import logging
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import datasets
import lm_eval
import numpy as np
import torch
from jinja2.sandbox import SandboxedEnvironment
from lm_eval import defaults, utils
from lm_eval._cli import HarnessCLI  # lm-eval's command line, which `dllm-eval harness` runs unchanged.
from lm_eval.api import metrics
from lm_eval.api import task as task_module
from lm_eval.api.filter import FilterEnsemble
from lm_eval.api.task import Task
from lm_eval.evaluator_utils import _compute_task_aggregations

# The public TaskManager parses 14,000 files to find one task, and loads every task's data to expand a group. Using its
# parts directly avoids both.
from lm_eval.tasks import _yaml_loader, manager
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._index import Entry, Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from dllm_runner.patching import patched
from dllm_runner.results import upgrade

__all__ = ["Entry", "HarnessCLI", "Kind", "TaskFactory", "TaskIndex", "load_yaml"]

BUILTIN_TASKS = Path(lm_eval.__file__).resolve().parent / "tasks"  # Resolved, as lm-eval resolves a task's modules.

# Warnings of lm-eval that we drop. They advise task authors or users of its own flags, and do not concern the scores.
_NOISE = ("Custom kwargs can be passed", "is defined, but", "using preconfigured rule", "using test_docs as fewshot")


def filters_of(task: Task) -> list[FilterEnsemble]:
    """The task's filters. The public `apply_filters` takes all documents at once, but we score each when it is done."""
    return task._filters


def apply_filter(ensemble: FilterEnsemble, by_request: list[list[Any]], doc: Mapping[str, Any]) -> list[Any]:
    """The filter's output for each of one document's requests. lm-eval passes both through attributes of requests."""
    requests = [SimpleNamespace(resps=responses, doc=doc, filtered_resps={}) for responses in by_request]
    ensemble.apply(requests)
    return [request.filtered_resps[ensemble.name] for request in requests]


def declare_shares(task: Task, names: Sequence[str]) -> None:
    """Adds metrics that are averaged, and for which higher is better. A task class may have no table to add them to."""
    task.aggregation = (task.aggregation() | dict.fromkeys(names, metrics.mean)).copy
    task.higher_is_better = (task.higher_is_better() | dict.fromkeys(names, True)).copy


def counting_any_sign_in_ifeval(task: Task) -> AbstractContextManager[None]:
    """Where a prompt asks for a character outside a to z, such as # or !, IFEval counts a random letter instead.

    Within this block it counts that character. The checkers are found through the task's grader, so this holds for
    every variant and copy of IFEval, and changes nothing for another task.
    """
    registry = getattr(task.config.process_results, "__globals__", {}).get("instructions_registry")
    checkers = getattr(registry, "INSTRUCTION_DICT", {})
    return patched(checkers, **{name: _sign_checker(checkers[name]) for name in checkers if "letter_frequency" in name})


@cache
def _sign_checker(letter_checker: Any) -> type:
    class SignFrequencyChecker(letter_checker):
        """Has the original checker count the letter a, in a text with one a for each occurrence of the sign."""

        def build_description(self, *, letter: str | None = None, **others: Any) -> str:
            self.sign = (letter or "").strip().lower()
            return super().build_description(letter="a" if self.sign else None, **others)

        def check_following(self, value: str) -> bool:
            return super().check_following("a" * value.lower().count(self.sign) if self.sign else value)

    return SignFrequencyChecker


def aggregate(task: Task, values: dict[tuple[str, str], list[Any]], resamples: int) -> tuple[dict[str, Any], int]:
    """A task's scores and standard errors as lm-eval computes them, and the number of documents."""
    # lm-eval's bootstrap prints its progress, and forks, which is unsafe in a process that holds threads and a GPU.
    with patched(metrics, _bootstrap_internal_no_mp=_resample), patched(os.environ, DISABLE_MULTIPROC="1"):
        return _compute_task_aggregations(task, values, resamples)


def _resample(aggregation: Callable[[list[Any]], float], values: list[Any], resamples: int) -> list[float]:
    """Makes the same bootstrap draws as lm-eval, which seeds one generator per thousand, but prints nothing."""
    size = min(resamples, 1000)
    generators = map(random.Random, range(resamples // size))
    return [aggregation(generator.choices(values, k=len(values))) for generator in generators for _ in range(size)]


def bootstrapping_with(own: Callable[[Callable[..., float], Any], float | None]) -> AbstractContextManager[None]:
    """`own` is tried first for each standard error that lm-eval would bootstrap. If it returns None, lm-eval's runs."""
    usual = metrics.bootstrap_stderr

    def stderr(aggregation: Callable[..., float], values: Any, iters: int) -> float:
        return usual(aggregation, values, iters) if (error := own(aggregation, values)) is None else error

    return patched(metrics, bootstrap_stderr=stderr)


def task_files(folder: Path) -> list[Path]:
    """The files that lm-eval would index. Its own index skips a broken file without a word, so we need the list."""
    return list(TaskIndex._iter_yaml_files(folder))


class GroupExpander(TaskFactory):
    """Expands groups and tags as lm-eval does, but does not build the tasks, since that would load their data.

    Each task is replaced by the result of `indexed(name, path, overrides)`. A member that is not in the index is
    replaced by the result of `unindexed(member, group, overrides, index)`. `check` is called with each file before the
    file is read, since reading a group's file imports its `!function` modules.
    """

    def __init__(
        self, indexed: Callable[..., Any], unindexed: Callable[..., Any], check: Callable[[Path], None] | None = None
    ) -> None:
        super().__init__()
        self._indexed, self._unindexed, self._check = indexed, unindexed, check
        self._group_file: Path | None = None

    def build(self, entry: Entry, **arguments: Any) -> Any:
        if self._check and entry.yaml_path:
            self._check(entry.yaml_path)
        if entry.kind is Kind.GROUP:
            self._group_file = entry.yaml_path
        return super().build(entry, **arguments)

    def _build_task(self, entry: Entry, overrides: dict[str, Any] | None) -> Any:
        if self._check and entry.yaml_path:  # A tag's tasks do not pass through `build`.
            self._check(entry.yaml_path)
        return self._indexed(entry.name, entry.yaml_path, {k: v for k, v in (overrides or {}).items() if k != "task"})

    def _build_group_members(
        self, members: list[Any], group_name: str, overrides: dict[str, Any], registry: MutableMapping[str, Entry]
    ) -> list[Any]:
        children, group = [], Entry(group_name, Kind.GROUP, self._group_file)
        for member in members:
            if member in registry if isinstance(member, str) else "group" in member or member.get("task") in registry:
                children += super()._build_group_members([member], group_name, overrides, registry)
            else:
                children.append(self._unindexed(member, group, overrides, registry))
        return children


def loading_modules_with(load: Callable[[Path], ModuleType | None]) -> AbstractContextManager[None]:
    """`load` is tried first for each module that a `!function` names, since some modules run a program on import.

    If it returns None, lm-eval loads the module as usual.
    """
    usual = _yaml_loader._load_module_with_cache
    return patched(_yaml_loader, _load_module_with_cache=lambda path: load(path) or usual(path))


def upgrading_function_names() -> AbstractContextManager[None]:
    """A user's copy of one of our tasks may name a `!function` by the module that it had in an earlier release."""
    usual = _yaml_loader._import_func_in_yml
    return patched(_yaml_loader, _import_func_in_yml=lambda name, folder: usual(upgrade.task_function(name), folder))


def compiling_templates_once() -> AbstractContextManager[None]:
    """Caches compiled Jinja templates, and renders them in Jinja's sandbox.

    lm-eval compiles a template again for each use, which is nearly all the time that building prompts takes. Its
    templates can also reach any Python object, and so could run a program.
    """
    usual = utils.env
    sandbox = SandboxedEnvironment(undefined=usual.undefined, keep_trailing_newline=usual.keep_trailing_newline)
    sandbox.filters |= usual.filters
    return patched(usual, from_string=cache(sandbox.from_string))


def indexing_tasks_with(index: Callable[[Path], dict[str, Entry]]) -> AbstractContextManager[None]:
    """Makes the TaskManager of lm-eval's command line use `index`, which lists the tasks in one folder."""

    class Index(TaskIndex):
        @staticmethod
        def build(folders: Iterable[Path]) -> dict[str, Entry]:
            return {name: entry for folder in folders for name, entry in index(folder).items()}

    return patched(manager, TaskIndex=Index)


def configuring_tasks_with(change: Callable[[dict[str, Any]], dict[str, Any]]) -> AbstractContextManager[None]:
    """Passes each task's config through `change` before lm-eval's command line builds the task."""

    class Factory(TaskFactory):
        def _load_full_config(self, entry: Entry, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
            with upgrading_function_names():
                config = super()._load_full_config(entry, overrides)
            return config if entry.kind is Kind.GROUP else change(config)

    return patched(manager, TaskFactory=Factory)


def evaluating_with(evaluate: Callable[..., dict[str, Any]]) -> AbstractContextManager[None]:
    """Replaces `simple_evaluate`. That is the only way to give lm-eval's command line a model that is already built."""
    return patched(lm_eval, simple_evaluate=evaluate)


@contextmanager
def lm_eval_seeds() -> Iterator[None]:
    """Seeds the global random generators as lm-eval does, and restores them afterwards.

    Some tasks shuffle their choices with those generators, so a prompt would otherwise depend on the tasks before it.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(defaults.DEFAULT_RANDOM_SEED)
            np.random.seed(defaults.DEFAULT_OTHER_SEED)
            torch.default_generator.manual_seed(defaults.DEFAULT_OTHER_SEED)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def quiet_lm_eval(warn: Callable[[str], None]) -> Iterator[None]:
    """Turns off the progress bars and download counting of lm-eval and datasets. lm-eval's warnings go to `warn`."""

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            message = record.getMessage().splitlines()[0]
            if not any(noise in message for noise in _NOISE):
                warn(f"lm-eval: {message}")

    logger = logging.getLogger("lm_eval")
    with ExitStack() as stack:
        stack.enter_context(patched(logger, handlers=[Forward(logging.WARNING)], propagate=False))
        stack.enter_context(patched(task_module, tqdm=lambda items, **_: items))
        stack.enter_context(patched(datasets.config, HF_UPDATE_DOWNLOAD_COUNTS=False))
        if datasets.is_progress_bar_enabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        yield
