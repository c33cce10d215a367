"""recipe.yaml: the recipe that repeats a run."""

import json
import shlex
from pathlib import Path
from typing import Any

import yaml

from dllm_runner.analysis.runs import Results
from dllm_runner.analysis.scores import headline_tasks, is_finished, read_score, subtasks_of
from dllm_runner.atomic import replacing
from dllm_runner.options import Options
from dllm_runner.recipes.applying import AppliedRecipe
from dllm_runner.recipes.reading import PER_TASK, RUN_WIDE, anchored
from dllm_runner.recipes.reproduction import task_versions
from dllm_runner.samplers.loading import COPIES
from dllm_runner.secrecy import storable_arguments, storable_options
from dllm_runner.tasks.catalog.selection import Selection
from dllm_runner.user_functions import UNTRUSTED

RECIPE = "recipe.yaml"


def write_recipe(folder: Path, applied: AppliedRecipe, selection: Selection, results: Results) -> None:
    chosen = {
        name: _resolved(applied.options_for(task), results["settings"].get(name, {}))
        for name, task in selection.tasks.items()
    }
    for name, options in chosen.items():
        options |= _sampler_to_repeat(folder, options.get("sampler"), results["settings"].get(name, {}))
    everywhere = _common(list(chosen.values()))
    entries: dict[str, dict[str, Any]] = {}
    covered: dict[str, dict[str, Any]] = {}  # By task, what it gets without an entry of its own.
    for name in headline_tasks(results):
        if name not in results.get("summaries", ()):
            shared = _common([chosen[task] for task in subtasks_of(results, name)])
            entries[name] = _without(shared, everywhere) | _score(results, name)
            covered |= dict.fromkeys(subtasks_of(results, name), shared)
    for task, options in chosen.items():
        if options != covered.get(task):
            entries[task] = _without(options, covered.get(task, everywhere))

    model, adaptor = results["model"], results["adaptor"] or {}
    run_wide = storable_options(applied.options.explicit()) | {"tasks": applied.names}
    if "digest" in model:  # Replies from a file have no model.
        checkpoint = {"model": model["name"], "adaptor": adaptor.get("name"), "revision": model["revision"]}
        # A scored run's own recipe has these as absolute paths, which hold in any working folder.
        run_wide = checkpoint | run_wide if "scored_from" in results else run_wide | checkpoint
    measured_on = {
        "dtype": model.get("dtype"),
        "model_digest": model.get("digest"),
        "adaptor_digest": adaptor.get("digest"),
    }
    recipe = {
        "description": f"Repeats the run of {results['started']}",
        "source": str(folder.resolve()),
        "defaults_version": applied.options.defaults_version,
        "measured_on": {key: value for key, value in measured_on.items() if value},
        "options": {name: anchored(Path(), name, run_wide[name]) for name in RUN_WIDE if run_wide.get(name) is not None}
        | everywhere,
        "tasks": entries,
    }
    with replacing(folder / RECIPE) as file:
        file.write(
            f"# dllm-eval run --recipe {RECIPE}{_backend_flags(applied.options, model)} --output ANOTHER_FOLDER\n"
        )
        yaml.safe_dump(recipe, file, sort_keys=False, allow_unicode=True)


def _resolved(asked: Options, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that a task ran with, so that a later default or another name of the model changes nothing.

    Steps, and a block that is the whole reply, follow from the reply's length. They are left to follow another one.
    """
    follows = {"steps", *(["block_length"] if settings.get("block_length") == settings.get("max_new_tokens") else [])}
    left_out = {*follows, "repeats", "sampler", "sampler_args"}  # A task's own repeats are not those of the option.
    ran = {name: value for name, value in settings.items() if name in PER_TASK and name not in left_out}
    explicit = {name: value for name, value in asked.explicit().items() if name in PER_TASK}
    resolved = {name: value for name, value in ran.items() if value is not None} | explicit
    return {name: list(value) if isinstance(value, tuple) else value for name, value in resolved.items()}


def _backend_flags(options: Options, model: dict[str, Any]) -> str:
    """What no recipe may set."""
    flags = {
        "--model": model.get("url"),
        "--backend": options.backend,
        "--backend-args": options.backend_args and json.dumps(storable_arguments(options.backend_args)),
    }
    return "".join(f" {flag} {shlex.quote(value)}" for flag, value in flags.items() if value)


def _sampler_to_repeat(folder: Path, value: str | None, settings: dict[str, Any]) -> dict[str, str]:
    """The folder's own copy of a sampler's file, since the original may be edited."""
    if not value or ".py:" not in value:
        return {}
    copies = [*folder.glob(f"{COPIES}/{Path(value.rpartition(':')[0]).name}")]
    copy = next((path for path in copies if settings.get("sampler_digest") in (None, path.parent.name)), None)
    return {
        "sampler": f"{copy.parent.relative_to(folder)}/{Path(value).name}" if copy else value.removeprefix(UNTRUSTED)
    }


def _score(results: Results, name: str) -> dict[str, Any]:
    metric = results["primary_metrics"].get(name)
    value = results["results"][name].get(metric)
    if not isinstance(value, int | float) or not is_finished(results, name):
        return {}
    score = {"primary_metric": metric, "published": read_score(results, name, metric).to_published()}
    versions = task_versions(results, name)
    return score | {"task_version": versions.pop()} if len(versions) == 1 else score


def _common(choices: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in choices[0].items() if all(other.get(name) == value for other in choices)}


def _without(options: dict[str, Any], inherited: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in inherited}
