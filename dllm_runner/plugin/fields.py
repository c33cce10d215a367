"""The fields of the hosts' forms: the evaluator's options, fitted to a form, and a few of the plugin's own."""

import re
from dataclasses import replace
from typing import Any

from dllm_runner.errors import UserError
from dllm_runner.option_types import Spec, Trait
from dllm_runner.options import SPECS
from dllm_runner.recipes.reading import recipe_names

AUTO = "auto"  # A switch or a choice cannot be left empty, so this stands for "not set".
NO_RECIPE = "none"

# The built-in plugin's fields, which lead the form.
BUILTIN_FIELDS = (
    "model_type", "tasks", "limit", "num_fewshot", "steps", "max_new_tokens", "block_length",
    "cfg_scale", "temperature", "top_p", "mc_num", "apply_chat_template",
)  # fmt: skip

# What most jobs need next.
_NEXT = ("other_tasks", "dataset_name", "max_samples", "allow_code_execution", "recipe", "recipe_file")

# A job has its own folder and its own log.
_SET_BY_THE_PLUGIN = ("output", "show_progress")

_FITTED = {
    "model": replace(SPECS["model"], help="One of the app's models, a Hub id or a folder."),
    "adaptor": replace(SPECS["adaptor"], help="A LoRA adaptor: its name in the app, a Hub id or a folder."),
    # A slider saves 1.0 as 1, which elsewhere means one document.
    "limit": replace(
        SPECS["limit"],
        kind="number",
        help="The share of each task's documents, from its start. 1 is everything.",
        default=1.0,
        maximum=1,
    ),
    "recipe": replace(
        SPECS["recipe"],
        help="A paper's settings, for the fields that you leave empty. With no tasks picked, it runs all its own.",
        choices=(NO_RECIPE, *recipe_names()),
        aliases={NO_RECIPE: ""},
        unset="",
    ),
    "steps": replace(SPECS["steps"], maximum=2048),
    "overwrite": replace(SPECS["overwrite"], help="Start afresh, even if a stopped or failed job could be resumed."),
}

_OWN = {
    "other_tasks": Spec(
        section="Tasks",
        kind="names",
        help="Tasks that the list lacks: lm-eval names, globs or the paths of task files, separated by commas.",
        default=(),
    ),
    "dataset_name": Spec(
        title="Data set",
        section="Tasks",
        kind="text",
        help="One of the app's data sets, to score as a task. It needs the columns question and answer.",
        unset="none",
    ),
    "recipe_file": Spec(section="Tasks", kind="text", help="The path of a recipe of your own.", unset="none"),
    "compare_with": Spec(
        title="Compare with jobs",
        traits=Trait.NEUTRAL,
        section="Run",
        kind="names",
        help="The ids of earlier jobs, separated by commas. The log says whether this job's scores really differ.",
        default=(),
    ),
    "vary": Spec(
        title="Vary (a sweep)",
        section="Run",
        kind="text",
        help="Makes the job a sweep, with a run for each combination: threshold=0.5,0.9; cache=none,dual",
    ),
    "y_max": Spec(
        title="Best known accuracy",
        traits=Trait.NEUTRAL,
        section="Run",
        kind="number",
        help="For a sweep's AUP: the best accuracy of any method, in percent.",
        unset="the sweep's best",
        minimum=1,
        maximum=100,
    ),
}

FIELDS: dict[str, Spec] = {
    name: _FITTED.get(name) or _OWN.get(name) or SPECS[name]
    for name in ("model", "adaptor", *BUILTIN_FIELDS, *_NEXT, *_OWN, *SPECS)
    if name not in _SET_BY_THE_PLUGIN
}


def is_tristate(spec: Spec) -> bool:
    """Whether a field is a switch or a choice that may be left to the recipe, the task or the model."""
    return spec.kind in ("switch", "choice") and spec.default is None


def read_form(saved: dict[str, Any]) -> dict[str, Any]:
    """The typed value of every field that differs from its default. The hosts' other keys are left out."""
    values = {}
    for name, spec in FIELDS.items():
        value = saved.get(name)
        is_blank = isinstance(value, str) and not value.strip(" ")  # A lone newline is a stop string.
        if is_blank or (is_tristate(spec) and value == AUTO):
            continue
        if name == "limit":
            value = _read_limit(value)
        if (parsed := spec.parse(name, value)) != spec.default:
            values[name] = parsed
    if other_tasks := values.pop("other_tasks", ()):
        values["tasks"] = (*values.get("tasks", ()), *other_tasks)
    if recipe_file := values.pop("recipe_file", None):
        if "recipe" in values:
            raise UserError(f"Both recipe and recipe_file are set. Set recipe to {NO_RECIPE}, or empty recipe_file.")
        values["recipe"] = recipe_file
    return values


def name_fields(message: str) -> str:
    """A message that was worded for the command line, with each flag turned into the name of its field."""

    def rename(flag: re.Match[str]) -> str:
        return name if (name := flag[1].replace("-", "_")) in FIELDS else flag[0]

    return re.sub(r"(?<![\w-])--([a-z][a-z0-9-]*)", rename, message)


def _read_limit(value: Any) -> float:
    try:
        share = FIELDS["limit"].parse("limit", value)
    except UserError:
        raise UserError(
            f"limit must be a share above 0 and up to 1, not {value!r}. For a count of documents, use max_samples."
        ) from None
    return round(share, 9)  # lm-eval rounds up, so a slider's 0.15000000000000002 would add a document.
