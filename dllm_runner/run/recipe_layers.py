"""Applying a recipe: the user's options over the recipe's, for the whole run and for each task."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.options import Options, names_with
from dllm_runner.options.declaring import SetBy, Trait
from dllm_runner.options.recipes.reading import PER_TASK, RUN_WIDE, Entry, Recipe, load_recipe, recipes_for
from dllm_runner.options.recipes.suites import expand_suites
from dllm_runner.options.settings import Layer, resolve
from dllm_runner.results import upgrade
from dllm_runner.run.log import RunLog
from dllm_runner.samplers.loading import sampler_name
from dllm_runner.scoring.documents import PreparedTask
from dllm_runner.tasks.catalog.selection import SelectedTask, Selection, select
from dllm_runner.tasks.catalog.trust import Trust
from dllm_runner.wording import advice, flag, some_of

# The words by which a task's name tells one form of a benchmark from another.
_FORM = re.compile(
    r"^(?:d1|dream|minerva|hendrycks)_|-valid$"
    r"|_(?:cot|letter|chat|instruct|sanitized|dream|bert|openai|generative|n_shot|zeroshot|diamond|main|mc2)(?=_|$)"
)


@dataclass
class AppliedRecipe:
    """The options of a run, with its recipe's filled in. A run without a recipe has an empty one."""

    given: Options
    recipe: Recipe
    names: tuple[str, ...]  # The tasks as they were asked for, suites included.
    options: Options  # For the whole run.
    entries: dict[str, Entry]  # By the name that each has in the results.
    trust: Trust  # Which task files may run their Python.
    forms: dict[str, str] = field(default_factory=dict)  # By the benchmark that was asked for, the recipe's task.
    # By task, the names of the entries that apply to it, with the most specific last.
    entries_of: dict[str, list[str]] = field(default_factory=dict)

    @property
    def general_options(self) -> Options:
        """The options of a task that has no entry in the recipe."""
        return self.with_entry({})

    def select(self) -> Selection:
        return select(self.options.tasks, self.options.include_path, self.trust)

    def options_for(self, task: SelectedTask) -> Options:
        """A task's entry beats its group's, which beats the recipe's `options`."""
        if task.task_name not in self.entries_of:
            names = (*task.reached_through, task.task_name)
            self.entries_of[task.task_name] = [name for name in names if name in self.entries] or self._enclosing(task)
        return self.with_entry(self.entry_options(task.task_name))

    def entry_options(self, task_name: str) -> dict[str, Any]:
        return {name: value for key in self.entries_of[task_name] for name, value in self.entries[key].options.items()}

    def check(self, tasks: list[PreparedTask], model: str, log: RunLog) -> None:
        """Checks the recipe against the loaded tasks, or suggests a recipe to a run that has none."""
        if not self.given.recipe:
            if known := recipes_for(model):
                log.note(f"To use the published settings of {model}, {flag('recipe', ' or '.join(known), verb='pass')}")
            return
        if self.forms:
            forms = ", ".join(f"{name} as {form}" for name, form in self.forms.items())
            log.note(f"Running the recipe's forms of these benchmarks: {forms}")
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

    def with_entry(self, entry: dict[str, Any]) -> Options:
        values = {name: value for name, value in (self.recipe.options | entry).items() if name in PER_TASK}
        options, inherited = self.options, values.pop("sampler_args", None)
        # A recipe's arguments are for its own sampler, and the user's are added to them.
        if not options.is_off("sampler") and sampler_name(options.sampler or "") in ("", _sampler_in(values)):
            if options.sampler_args and isinstance(inherited, dict):
                options = replace(options, sampler_args=inherited | dict(options.sampler_args))
            values["sampler_args"] = inherited
        return resolve(options, Layer(SetBy.RECIPE, values))

    def _enclosing(self, task: SelectedTask) -> list[str]:
        """Finds the entry of a group that contains the task, so that one subject alone gets its group's settings."""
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
                members[key] = select(expand_suites([key]), self.options.include_path, self.trust)
        return members


def apply_recipe(given: Options, recipe: Recipe | None = None) -> AppliedRecipe:
    """`recipe` takes the place of the one that the options name."""
    recipe = recipe or (load_recipe(given.recipe) if given.recipe else Recipe())
    if (recipe.vary or recipe.curves) and not given.in_sweep:
        remedy = advice(
            f"Run it with `dllm-eval sweep --recipe {given.recipe}`.", app=f"Copy those values to {flag('vary')}."
        )
        raise UserError(f"The recipe is a sweep's: it varies {', '.join(recipe.vary) or 'samplers'}. {remedy}")
    values = {name: value for name, value in recipe.options.items() if name in RUN_WIDE}
    if given.model:  # On the user's model, the recipe's adaptor would be a surprise and its revision wrong.
        values = {name: value for name, value in values.items() if name not in names_with(Trait.CHECKPOINT)}
    if given.choices.keys() & {"limit", "max_samples"}:
        values = {name: value for name, value in values.items() if name not in ("limit", "max_samples")}
    options = resolve(given, Layer(SetBy.RECIPE, values))
    version = upgrade.recipe_defaults(recipe.defaults_version, repeats_a_run=recipe.repeats_a_run)
    options = replace(options, defaults_version=min(given.defaults_version, version or given.defaults_version))
    forms = {} if upgrade.has_first_defaults(options) else _forms_of(given.tasks, recipe)
    names = tuple(dict.fromkeys(forms.get(name, name) for name in options.tasks)) or tuple(recipe.entries)
    options = replace(options, tasks=expand_suites(names))
    trust = Trust(given.tasks, given.include_path, options.include_path)
    return AppliedRecipe(given, recipe, names, options, dict(recipe.entries), trust, forms)


def _forms_of(names: tuple[str, ...], recipe: Recipe) -> dict[str, str]:
    """Maps each benchmark that the recipe has only in another form to that form, such as gsm8k to gsm8k_cot."""
    forms = {_FORM.sub("", entry): entry for entry in reversed(recipe.entries)}
    return {name: forms[name] for name in names if name in forms and name not in recipe.entries}


def _sampler_in(values: dict[str, Any]) -> str:
    return sampler_name(values.get("sampler") or "")
