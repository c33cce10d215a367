"""How close a run came to its recipe's published scores, and every way in which it departed from the recipe."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from dllm_runner.analysis.runs import Results
from dllm_runner.analysis.scores import is_finished, metrics_of, read_score, subtasks_of
from dllm_runner.option_types import Trait
from dllm_runner.options import SPECS, Options, names_with
from dllm_runner.recipes.applying import AppliedRecipe
from dllm_runner.recipes.reading import Entry
from dllm_runner.scoring.documents import PreparedTask

Resolve = Callable[[PreparedTask, Options], dict[str, Any]]  # The settings that a task would have under other options.


def against_recipe(
    applied: AppliedRecipe, tasks: list[PreparedTask], resolve: Resolve, results: Results
) -> dict[str, Any] | None:
    """The `recipe` entry of results.json."""
    if not applied.given.recipe:
        return None
    scores = {}
    for name, entry in applied.entries.items():
        wanted = entry.metric
        metric = next((key for key in metrics_of(results, name) if wanted in (key, key.partition(",")[0])), None)
        if entry.published is None or metric is None:
            continue
        score = read_score(results, name, metric)
        published = score.from_published(entry.published)
        gap = None if score.value is None else round(score.value - published, 8)
        own_tasks = [task for task in tasks if task.name in subtasks_of(results, name)]
        other_version = _other_version(entry, task_versions(results, name))
        within_noise = gap == 0 or (score.interval and score.interval.holds(published))
        scores[name] = {
            "metric": metric,
            "score": score.value,
            "published": round(published, 10),
            "gap": gap,
            "within_noise": None if other_version else within_noise,  # An interval knows only of sampling.
            "other_version": other_version,
            "source": entry.origin.source,
            "deviations": list(dict.fromkeys(_deviations(applied, own_tasks, resolve, results, name))),
        }
    return {"name": applied.given.recipe, "scores": scores}


def task_versions(results: Results, name: str) -> set[float]:
    """The versions of a task, or of a group's tasks, where they are numbers."""
    versions = (str(results["versions"].get(task)) for task in subtasks_of(results, name))
    return {float(version) for version in versions if re.fullmatch(r"\d+(\.\d+)?", version)}


def _other_version(entry: Entry, ours: set[float]) -> str | None:
    """Why the published score is not of the same task and scorer, if it is not."""
    causes = [entry.origin.measured_with] if entry.origin.measured_with else []
    if entry.task_version is not None and (others := ours - {entry.task_version}):
        causes.append(f"version {entry.task_version:g} of the task, and this is {max(others):g}")
    return f"measured with {' and '.join(causes)}" if causes else None


def _deviations(
    applied: AppliedRecipe, tasks: list[PreparedTask], resolve: Resolve, results: Results, name: str
) -> Iterator[str]:
    entry = applied.entries[name]
    yield from _other_checkpoint(results, entry)
    if "url" in results["model"]:
        yield "A server answered, with its own way of decoding."
    for task in tasks:
        values = entry.origin.options | applied.entry_options(task.name)
        reference = Options(**values, tuning=task.asked.tuning, defaults_version=task.asked.defaults_version)
        yield from _other_settings(resolve, task, reference)

    sizes = [results["n-samples"][task.name] for task in tasks]
    scored, total = (sum(size[key] for size in sizes) for key in ("effective", "original"))
    their_part = _part(Options(**entry.origin.options))
    if their_part != _part(applied.options) or not is_finished(results, name):
        if scored < total:
            yield f"A partial run: {scored:,} of {total:,} documents."
        elif their_part:
            yield "The recipe's score is of only some of the documents."
    if cut := sum(results["counts"][task.name]["truncated_prompts"] for task in tasks):
        yield f"{cut:,} prompts were cut to fit the model."
    yield from entry.origin.deviations


def _part(options: Options) -> list[str]:
    """What leaves documents out, as text: a limit of 1 is one document, and 1.0 is all of them."""
    given = (f"{name}={getattr(options, name)}" for name in ("limit", "max_samples") if getattr(options, name))
    return [setting for setting in given if setting != "limit=1.0"]


def _other_checkpoint(results: Results, entry: Entry) -> Iterator[str]:
    options, measured_on = Options(**entry.origin.options), entry.origin.measured_on
    for part in ("model", "adaptor"):
        ours, theirs = results[part] or {}, getattr(options, part)
        named_alike = theirs in (ours.get("name"), ours.get("path"))
        digest = measured_on.get(f"{part}_digest")
        if digest == ours.get("digest", "") or (named_alike and not digest) or (part == "model" and not theirs):
            continue
        if named_alike:
            yield f"The {part} {theirs} has changed since the recipe was written."
        else:
            yield f"Another checkpoint: the {part} is {ours.get('name', 'none')}, not {theirs or 'none'}."
    dtype = results["model"]["dtype"]
    if dtype and measured_on.get("dtype", dtype) != dtype:
        yield f"dtype is {dtype}, not {measured_on['dtype']}."


def _other_settings(resolve: Resolve, task: PreparedTask, reference: Options) -> Iterator[str]:
    """Settings are compared as resolved, so spelling out a default is no deviation."""
    ours = {name: value for name, value in task.settings.items() if name in SPECS}
    theirs = resolve(task, reference)
    for name in names_with(Trait.FIXED_ON_LOADING):
        chosen, published = getattr(task.asked, name), getattr(reference, name)
        is_set = chosen is not None or task.asked.is_off(name)
        if is_set and chosen != published and (name, chosen, published) != ("load_in_4bit", False, None):
            ours[name], theirs[name] = chosen, published
    for name, value in ours.items():
        if value != theirs.get(name):
            yield f"{name} is {_in_words(name, value)}, not {_in_words(name, theirs.get(name))}."


def _in_words(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return SPECS[name].unset if value is None else str(value)
