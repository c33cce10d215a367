"""A finished run and recipes: how close it came to the one that it followed, and the recipe.yaml that repeats it."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from dllm_runner.atomic import replacing
from dllm_runner.options import SPECS, Options, names_with
from dllm_runner.options.declaring import Trait
from dllm_runner.options.recipes.reading import PER_TASK, RUN_WIDE, Entry, anchored
from dllm_runner.options.user_functions import UNTRUSTED
from dllm_runner.results import Results, TaskResults
from dllm_runner.results.differences import changed_settings
from dllm_runner.results.folder import COPIES, RECIPE
from dllm_runner.results.results import AgainstRecipe
from dllm_runner.results.scores import metric_name
from dllm_runner.results.secrecy import storable_arguments, storable_options
from dllm_runner.run.plan import Plan
from dllm_runner.run.recipe_layers import AppliedRecipe
from dllm_runner.samplers.loading import Sampler
from dllm_runner.scoring.documents import PreparedTask
from dllm_runner.tasks.catalog.selection import Selection


def against_recipe(plan: Plan, results: Results) -> AgainstRecipe | None:
    """Sets each score beside the recipe's published one, and lists every way in which the run departed from it."""
    if not plan.applied.given.recipe:
        return None
    against = AgainstRecipe(name=plan.applied.given.recipe, scores={})
    for name, entry in plan.applied.entries.items():
        task = results.task(name)
        metric = next((key for key in task.keys if entry.metric in (key, metric_name(key))), None)
        if entry.published is None or metric is None:
            continue
        score = task.score(metric)
        published = score.from_published(entry.published)
        gap = None if score.value is None else round(score.value - published, 8)
        other_version = _other_version(entry, _versions(task))
        within_noise = gap == 0 or (score.interval.holds(published) if score.interval else None)
        against["scores"][name] = {
            "metric": metric,
            "score": score.value,
            "published": round(published, 10),
            "gap": gap,
            "within_noise": None if other_version else within_noise,  # An interval does not cover another version.
            "other_version": other_version,
            "source": entry.publication.source,
            "deviations": list(dict.fromkeys(_deviations(plan, task))),
        }
    return against


def _versions(task: TaskResults) -> set[float]:
    """The version of a task, or those of a group's tasks, as far as they are numbers."""
    versions = (str(subtask.version) for subtask in task.subtasks)
    return {float(version) for version in versions if re.fullmatch(r"\d+(\.\d+)?", version)}


def _other_version(entry: Entry, ours: set[float]) -> str | None:
    """Why the published score is not of the same task and scorer, if it is not."""
    causes = [entry.publication.measured_with] if entry.publication.measured_with else []
    if entry.task_version is not None and (others := ours - {entry.task_version}):
        causes.append(f"version {entry.task_version:g} of the task, and this is {max(others):g}")
    return f"measured with {' and '.join(causes)}" if causes else None


def _deviations(plan: Plan, task: TaskResults) -> Iterator[str]:
    applied, subtasks = plan.applied, {subtask.name for subtask in task.subtasks}
    entry = applied.entries[task.name]
    yield from _other_checkpoint(task.run, entry)
    if "url" in task.run.model:
        yield "A server answered, with its own way of decoding."
    for prepared in (prepared for prepared in plan.tasks if prepared.name in subtasks):
        values, asked = entry.publication.options | applied.entry_options(prepared.name), prepared.asked
        reference = Options(**values, tuning=asked.tuning, defaults_version=asked.defaults_version)
        yield from _other_settings(plan, prepared, reference)

    their_limits = _limits(Options(**entry.publication.options))
    if their_limits != _limits(applied.options) or not task.finished or _count(task, "refused_documents"):
        if task.scored_documents < task.total_documents:
            yield f"A partial run: {task.scored_documents:,} of {task.total_documents:,} documents."
        elif their_limits:
            yield "The recipe's score is of only some of the documents."
    if cut := _count(task, "truncated_prompts"):
        yield f"{cut:,} prompts were cut to fit the model."
    yield from entry.publication.deviations


def _count(task: TaskResults, name: str) -> int:
    return sum(subtask.counts.get(name, 0) for subtask in task.subtasks)


def _limits(options: Options) -> list[str]:
    """The options that leave documents out. They are text, since a limit of 1 is one document and 1.0 is all."""
    given = (f"{name}={getattr(options, name)}" for name in ("limit", "max_samples") if getattr(options, name))
    return [setting for setting in given if setting != "limit=1.0"]


def _other_checkpoint(results: Results, entry: Entry) -> Iterator[str]:
    options, measured_on = Options(**entry.publication.options), entry.publication.measured_on
    for part, ours in (("model", results.model), ("adaptor", results.adaptor or {})):
        theirs = getattr(options, part)
        named_alike = theirs in (ours.get("name"), ours.get("path"))
        digest = measured_on.get(f"{part}_digest")
        if digest == ours.get("digest", "") or (named_alike and not digest) or (part == "model" and not theirs):
            continue
        if named_alike:
            yield f"The {part} {theirs} has changed since the recipe was written."
        else:
            yield f"Another checkpoint: the {part} is {ours.get('name', 'none')}, not {theirs or 'none'}."
    dtype = results.model["dtype"]
    if dtype and measured_on.get("dtype", dtype) != dtype:
        yield f"dtype is {dtype}, not {measured_on['dtype']}."


def _other_settings(plan: Plan, task: PreparedTask, reference: Options) -> Iterator[str]:
    """Settings are compared as they were resolved, so that spelling out a default is no deviation."""
    ours = {name: value for name, value in task.settings.items() if name in SPECS}
    theirs = dict.fromkeys(ours) | plan.settings_under(task, reference)
    for name in names_with(Trait.FIXED_ON_LOADING):  # These cannot be resolved again, and are compared as given.
        chosen, published = getattr(task.asked, name), getattr(reference, name)
        is_set = chosen is not None or task.asked.is_off(name)
        if is_set and chosen != published and (name, chosen, published) != ("load_in_4bit", False, None):
            ours[name], theirs[name] = _in_words(name, chosen), _in_words(name, published)
    for name, published, chosen in changed_settings(theirs, ours, only_shared=True):
        yield f"{name} is {_in_words(name, chosen)}, not {_in_words(name, published)}."


def _in_words(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return SPECS[name].unset if value is None else str(value)


def keep_samplers(folder: Path, samplers: Iterable[Sampler]) -> None:
    """Copies the source of the user's samplers into the run folder. Nothing that reads a run executes a copy."""
    for sampler in samplers:
        for name, source in sampler.sources.items():
            path = folder / sampler.copy_folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(source)


def write_recipe(folder: Path, applied: AppliedRecipe, selection: Selection, results: Results) -> None:
    """Writes recipe.yaml. An option goes under `options` if every task shares it, and else under a group or a task."""
    chosen = {}
    for name, selected in selection.tasks.items():
        settings = results.task(name).settings
        options = _resolved(applied.options_for(selected), settings)
        chosen[name] = options | _sampler_to_repeat(folder, options.get("sampler"), settings)
    everywhere = _common(list(chosen.values()))
    entries: dict[str, dict[str, Any]] = {}
    covered: dict[str, dict[str, Any]] = {}  # By task, what it gets without an entry of its own.
    for headline in results.headline_tasks:
        if not headline.averaged:
            subtasks = [subtask.name for subtask in headline.subtasks]
            shared = _common([chosen[name] for name in subtasks])
            entries[headline.name] = _without(shared, everywhere) | _as_published(headline)
            covered |= dict.fromkeys(subtasks, shared)
    for task, options in chosen.items():
        if options != covered.get(task):
            entries[task] = _without(options, covered.get(task, everywhere))

    model, adaptor = results.model, results.adaptor or {}
    run_wide = storable_options(applied.options.explicit()) | {"tasks": applied.names}
    if "digest" in model:  # Replies from a file have no model.
        checkpoint = {"model": model["name"], "adaptor": adaptor.get("name"), "revision": model["revision"]}
        # A scored run's own recipe has these as absolute paths, which hold in any working folder.
        run_wide = checkpoint | run_wide if results.scored_from else run_wide | checkpoint
    measured_on = {
        "dtype": model.get("dtype"),
        "model_digest": model.get("digest"),
        "adaptor_digest": adaptor.get("digest"),
    }
    recipe = {
        "description": f"Repeats the run of {results.started}",
        "source": str(folder.resolve()),
        "defaults_version": applied.options.defaults_version,
        "measured_on": {key: value for key, value in measured_on.items() if value},
        "options": {name: anchored(Path(), name, run_wide[name]) for name in RUN_WIDE if run_wide.get(name) is not None}
        | everywhere,
        "tasks": entries,
    }
    flags = backend_flags(applied.options, model.get("url"))
    with replacing(folder / RECIPE) as file:
        file.write(f"# dllm-eval run --recipe {RECIPE}{flags} --output ANOTHER_FOLDER\n")
        yaml.safe_dump(recipe, file, sort_keys=False, allow_unicode=True)


def _resolved(asked: Options, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that a task ran with, so that a later default or another name of the model changes nothing.

    Steps, and a block that is the whole reply, follow from the reply's length. They are left out, so that
    they also follow another length.
    """
    follows = {"steps", *(["block_length"] if settings.get("block_length") == settings.get("max_new_tokens") else [])}
    left_out = {*follows, "repeats", "sampler", "sampler_args"}  # A task's own repeats are not those of the option.
    ran = {name: value for name, value in settings.items() if name in PER_TASK and name not in left_out}
    explicit = {name: value for name, value in asked.explicit().items() if name in PER_TASK}
    resolved = {name: value for name, value in ran.items() if value is not None} | explicit
    return {name: list(value) if isinstance(value, tuple) else value for name, value in resolved.items()}


def backend_flags(options: Options, url: str | None) -> str:
    """The flags that a repeat needs beside the recipe, since no recipe may name a backend or an address."""
    flags = {
        "--model": url,
        "--backend": options.backend,
        "--backend-args": options.backend_args and json.dumps(storable_arguments(options.backend_args)),
    }
    return "".join(f" {flag} {shlex.quote(value)}" for flag, value in flags.items() if value)


def _sampler_to_repeat(folder: Path, value: str | None, settings: dict[str, Any]) -> dict[str, str]:
    """Names the run folder's copy of a sampler's file, since the original may be edited later."""
    if not value or ".py:" not in value:
        return {}
    copies = [*folder.glob(f"{COPIES}/{Path(value.rpartition(':')[0]).name}")]
    copy = next((path for path in copies if settings.get("sampler_digest") in (None, path.parent.name)), None)
    return {
        "sampler": f"{copy.parent.relative_to(folder)}/{Path(value).name}" if copy else value.removeprefix(UNTRUSTED)
    }


def _as_published(task: TaskResults) -> dict[str, Any]:
    """The headline score as an entry's published one, so that a repeat of the run is held against it."""
    if task.headline.value is None or not task.finished:
        return {}
    score = {"primary_metric": task.headline.metric, "published": task.headline.to_published()}
    versions = _versions(task)
    return score | {"task_version": versions.pop()} if len(versions) == 1 else score


def _common(choices: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in choices[0].items() if all(other.get(name) == value for other in choices)}


def _without(options: dict[str, Any], inherited: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in inherited}
