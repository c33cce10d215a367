"""Applying a recipe: the user's options over the recipe's, for the whole run and for each task."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from dllm_runner.analysis.scores import some_of
from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.log import RunLog
from dllm_runner.option_types import Trait
from dllm_runner.options import Options, names_with
from dllm_runner.recipes.reading import PER_TASK, RUN_WIDE, Entry, Recipe, load_recipe, recipes_for
from dllm_runner.recipes.suites import expand_suites
from dllm_runner.samplers.loading import sampler_name
from dllm_runner.scoring.documents import PreparedTask
from dllm_runner.tasks.catalog.selection import SelectedTask, Selection, select


@dataclass
class AppliedRecipe:
    """The options of a run, with its recipe's filled in. A run without a recipe has an empty one."""

    given: Options
    recipe: Recipe
    names: tuple[str, ...]  # The tasks as they were asked for, suites included.
    options: Options  # For the whole run.
    entries: dict[str, Entry]  # By the name that each has in the results.
    entries_of: dict[str, list[str]] = field(default_factory=dict)  # By task, the most specific last.

    @property
    def general_options(self) -> Options:
        """Those of a task that has no entry."""
        return _under(self.options, {name: value for name, value in self.recipe.options.items() if name in PER_TASK})

    def options_for(self, task: SelectedTask) -> Options:
        """What the user sets beats a task's entry, which beats its group's, which beats the recipe's `options`."""
        if task.task_name not in self.entries_of:
            names = (*task.reached_through, task.task_name)
            self.entries_of[task.task_name] = [name for name in names if name in self.entries] or self._enclosing(task)
        values = self.recipe.options | self.entry_options(task.task_name)
        return _under(self.options, {name: value for name, value in values.items() if name not in RUN_WIDE})

    def entry_options(self, task_name: str) -> dict[str, Any]:
        return {name: value for key in self.entries_of[task_name] for name, value in self.entries[key].options.items()}

    def check(self, tasks: list[PreparedTask], model: str, log: RunLog) -> None:
        """Once the tasks are loaded, and before the weights are."""
        if not self.given.recipe:
            if known := recipes_for(model):
                log.note(f"To use the published settings of {model}, pass --recipe {' or '.join(known)}")
            return
        if self.recipe.entries and (unknown := [task.name for task in tasks if not self.entries_of[task.name]]):
            log.warn(
                f"The recipe has no entry for {some_of(unknown)}, so only its general options apply. "
                f"It has {', '.join(self.recipe.entries)}."
            )
        for name, entry in self.entries.items():
            offered = {key for task in tasks if name in self.entries_of[task.name] for key in task.metric_names}
            if offered and entry.metric and entry.metric not in offered:
                raise UserError(
                    f"{name} lacks the recipe's metric {entry.metric!r}.{did_you_mean(entry.metric, offered)}"
                )

    def _enclosing(self, task: SelectedTask) -> list[str]:
        """One subject that is asked for by itself still gets its group's settings."""
        for key, members in self._members.items():
            if task.task_name in members.tasks:
                # An entry for a task file goes by the name inside the file.
                name = next(iter(members.groups), task.task_name if len(members.tasks) == 1 else key)
                self.entries[name] = self.recipe.entries[key]
                return [name]
        return []

    @cached_property
    def _members(self) -> dict[str, Selection]:
        members = {}
        for key in self.recipe.entries:
            # It may name a task in a file that this run does not load. `check` warns of tasks with no entry.
            with suppress(UserError):
                members[key] = select(expand_suites([key]), self.options.include_path)
        return members


def apply_recipe(given: Options) -> AppliedRecipe:
    recipe = load_recipe(given.recipe) if given.recipe else Recipe()
    values = {name: value for name, value in recipe.options.items() if name in RUN_WIDE}
    if given.model:  # On the user's model, the recipe's adaptor would be a surprise and its revision wrong.
        values = {name: value for name, value in values.items() if name not in names_with(Trait.CHECKPOINT)}
    if given.explicit().keys() & {"limit", "max_samples"}:
        values = {name: value for name, value in values.items() if name not in ("limit", "max_samples")}
    options = _under(given, values)
    names = options.tasks or tuple(recipe.entries)
    return AppliedRecipe(given, recipe, names, replace(options, tasks=expand_suites(names)), dict(recipe.entries))


def _under(options: Options, values: dict[str, Any]) -> Options:
    """The options, with these values for those that are not set."""
    chosen = values | options.explicit()
    if (
        "sampler_args" not in options.turned_off
    ):  # A recipe's arguments are its own sampler's, and the user adds to them.
        is_its_sampler = sampler_name(chosen.get("sampler") or "") == sampler_name(values.get("sampler") or "")
        inherited = values.get("sampler_args") if is_its_sampler else None
        chosen["sampler_args"] = [inherited if isinstance(inherited, dict) else {}, options.sampler_args or {}]
    return replace(options, **chosen) if values else options
