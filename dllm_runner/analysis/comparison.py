"""Compares runs document by document. docs/comparing.md describes the result."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from dllm_runner.analysis.costs import cost_of
from dllm_runner.analysis.headlines import with_shared_headlines
from dllm_runner.analysis.likeness import unlike_prompts
from dllm_runner.analysis.pairing import Shared, Side, difference, load_side, shared_documents
from dllm_runner.analysis.run_sets import distinct_names
from dllm_runner.analysis.runs import Results, Run, read_run
from dllm_runner.analysis.samples import answer_of, is_right, question_of, reply_of, target_of
from dllm_runner.analysis.scales import Scale
from dllm_runner.analysis.scores import headline_tasks, higher_is_better, metrics_of, read_score, some_of
from dllm_runner.errors import UserError

FORMAT_VERSION = 1


def compare(paths: Sequence[str | os.PathLike[str]], names: Sequence[str] = ()) -> dict[str, Any]:
    """Each later run against the first. `names` replace the folders' own."""
    if len(paths) < 2:
        raise UserError("Name at least two runs: the baseline, then those to compare with it.")
    runs = [read_run(path) for path in paths]
    names = names or distinct_names(runs)
    led_alike = with_shared_headlines(runs)
    baseline = load_side(led_alike[0])
    return {
        "format_version": FORMAT_VERSION,
        "runs": [_describe(run, name) for run, name in zip(runs, names, strict=True)],
        "comparisons": [
            _compare_two(baseline, load_side(alike), (names[0], name), (runs[0].results, run.results))
            for run, alike, name in zip(runs[1:], led_alike[1:], names[1:], strict=True)
        ],
    }


def _describe(run: Run, name: str) -> dict[str, Any]:
    model, adaptor = (run.results.get(part) or {} for part in ("model", "adaptor"))
    return {"name": name, "path": str(run.folder), "model": model.get("name"), "adaptor": adaptor.get("name")}


def _compare_two(baseline: Side, other: Side, names: tuple[str, str], saved: Sequence[Results]) -> dict[str, Any]:
    """`saved` has the two runs' results with the headlines that each has by itself."""
    shared = shared_documents(baseline, other)
    scores = list(_scores(baseline, other, shared, names))
    if not scores:
        ours, theirs = ("; ".join(headline_tasks(side.results)) or "no scores" for side in (baseline, other))
        held = f"one has {ours} and the other {theirs}"
        raise UserError(f"{' and '.join(names)} have no score in common: {held}. Run both on the same task.")
    leading = {s["task"]: s["metric"] for s in scores if s["primary"] and s["scale"] == Scale.SHARE}
    prompts = _prompts_warning(baseline, other, shared, names)
    warnings = [prompts, *_missing_headlines(saved, names, scores), *_warnings(baseline, other, shared, names)]
    return {
        "baseline": names[0],
        "other": names[1],
        "same_prompts": not prompts,
        "scores": scores,
        "flips": [flip for task, metric in leading.items() for flip in _flips(baseline, other, shared, task, metric)],
        "settings": _changed_settings(baseline.results, other.results),
        "warnings": list(filter(None, warnings)),
    }


def _scores(baseline: Side, other: Side, shared: Shared, names: tuple[str, str]) -> Iterator[dict[str, Any]]:
    common = {name: values for name, values in baseline.results["results"].items() if metrics_of(other.results, name)}
    headlines = headline_tasks(baseline.results | {"results": common})
    for task in sorted(common, key=lambda task: task not in headlines):
        both = set(metrics_of(baseline.results, task)) & set(metrics_of(other.results, task))
        changes = {
            metric: change
            for metric in metrics_of(baseline.results, task)
            if metric in both and (change := difference(baseline, other, shared, task, metric))
        }
        for position, (metric, change) in enumerate(changes.items()):
            before, after = (read_score(side.results, task, metric) for side in (baseline, other))
            yield {
                "task": task,
                "metric": metric,
                "scale": Scale.common([before.scale, after.scale]).value,
                "headline": task in headlines,
                "primary": position == 0,
                "baseline": change.baseline,
                "other": change.other,
                "difference": change.other - change.baseline,
                "interval": change.interval and list(change.interval),
                "verdict": change.verdict(higher_is_better(baseline.results, task, metric)),
                "documents_to_settle": change.documents_to_settle,
                "method": change.method,
                "documents": change.documents,
                "gained": change.gained,
                "lost": change.lost,
                "marks": _marks(before.marks, after.marks, names),
                "cost": {"baseline": cost_of(baseline.results, task), "other": cost_of(other.results, task)},
            }


def _marks(before: Sequence[str], after: Sequence[str], names: tuple[str, str]) -> list[str]:
    """A sampler that only one run used is given with that run's name."""
    marks = []
    for name, own, rest in ((names[0], before, after), (names[1], after, before)):
        marks += [f"{mark} in {name}" if mark.startswith("sampler ") and mark not in rest else mark for mark in own]
    return list(dict.fromkeys(marks))


def _flips(baseline: Side, other: Side, shared: Shared, task: str, metric: str) -> Iterator[dict[str, Any]]:
    for doc_id in sorted(shared.get(task, ())):
        before, after = baseline.documents[task][doc_id], other.documents[task][doc_id]
        if {is_right(before, metric), is_right(after, metric)} == {True, False}:
            yield {
                "task": task,
                "doc_id": doc_id,
                "metric": metric,
                "change": "gained" if is_right(after, metric) else "lost",
                "question": question_of(before, whole=True),
                "baseline": answer_of(before, metric),
                "other": answer_of(after, metric),
                "target": target_of(before),
                "replies": {"baseline": reply_of(before, metric), "other": reply_of(after, metric)},
            }


def _changed_settings(baseline: Results, other: Results) -> list[dict[str, Any]]:
    """Each change once, with the tasks that it applies to; none for one that concerns the whole run."""
    # lm-eval records less, and what it leaves out is unknown rather than different.
    both_ours = "format_version" in baseline and "format_version" in other
    ours, theirs = _facts(baseline), _facts(other)
    for part in ("model", "adaptor"):
        if ours[None].get(f"{part} digest", "unknown") == theirs[None].get(f"{part} digest"):
            theirs[None][part] = ours[None][part]  # The same files under another name.
    changes: dict[str, dict[str, Any]] = {}
    for task in (task for task in ours if task in theirs):
        a, b = ours[task], theirs[task]
        for name in a | b:
            if a.get(name) != b.get(name) and (both_ours or name in a.keys() & b.keys()):
                change: dict[str, Any] = {"name": name, "baseline": a.get(name), "other": b.get(name), "tasks": []}
                changes.setdefault(repr(change), change)["tasks"] += [task] if task else []
    return list(changes.values())


def _facts(results: Results) -> dict[str | None, dict[str, Any]]:
    """By task, and under None those of the whole run."""
    facts: dict[str | None, dict[str, Any]] = {None: {"model": None, "adaptor": None}}
    for part in ("model", "adaptor", "environment"):
        for key, value in (results.get(part) or {}).items():
            if key not in ("path", "base"):
                facts[None][part if key == "name" else f"{part} {key}"] = value
    for task, settings in results.get("settings", {}).items():
        facts[task] = {name: value for name, value in settings.items() if name != "exact" and value != {}}
        facts[task]["task version"] = results.get("versions", {}).get(task)
    return facts


def _prompts_warning(baseline: Side, other: Side, shared: Shared, names: tuple[str, str]) -> str | None:
    """The samples tell whether the prompts differ. Without them, the settings do."""
    both = [task for task in baseline.results.get("settings", ()) if task in other.results.get("settings", ())]
    causes = {task: unlike_prompts(baseline.results, other.results, task) for task in both}
    counts = {
        task: sum(baseline.documents[task][i]["prompt"] != other.documents[task][i]["prompt"] for i in ids)
        for task, ids in shared.items()
    }
    if not (tasks := [task for task in causes | counts if counts.get(task, causes.get(task))]):
        return None
    documents = f"{sum(counts.values()):,} documents of " if all(task in counts for task in tasks) else ""
    warning = f"The prompts differ for {documents}{some_of(tasks)}, so the model may not be the only cause."
    phrases = dict.fromkeys(phrase for task in tasks for phrase in causes.get(task, ()))
    return f"{warning} {names[1]} has {'; '.join(phrases) or 'other text in them'}."


def _missing_headlines(
    saved: Sequence[Results], names: tuple[str, str], scores: Sequence[dict[str, Any]]
) -> Iterator[str]:
    """Where a verdict rests on another metric, because one run lacks the other's headline."""
    tasks = [score["task"] for score in scores if score["headline"] and score["primary"]]
    for own, rest, name in ((saved[0], saved[1], names[1]), (saved[1], saved[0], names[0])):
        for task in tasks:
            if (key := metrics_of(own, task)[0]) not in rest["results"][task]:
                yield f"{name} has no {key} for {task}, so another metric leads. `dllm-eval score` may add it."


def _warnings(baseline: Side, other: Side, shared: Shared, names: tuple[str, str]) -> Iterator[str]:
    for name, side, rest in ((names[0], baseline, other), (names[1], other, baseline)):
        if (status := side.results.get("status")) != "complete":
            yield f"{name} did not complete: its status is {status}."
        if not side.documents:
            yield f"{name} has no samples, so nothing is paired and intervals are wider. lm-eval needs --log_samples."
        if alone := [task for task in headline_tasks(side.results) if not metrics_of(rest.results, task)]:
            yield f"Only {name} has {some_of(alone)}."
    if baseline.results.get("bounds", {}).keys() != other.results.get("bounds", {}).keys():
        yield "A diffusion model's perplexity is an upper bound, so it may be better than it looks beside an exact one."
    settings = [side.results.get("settings", {}) for side in (baseline, other)]
    both = [task for task in settings[0] if task in settings[1]]
    for estimated, exact in ((0, 1), (1, 0)):
        bounded = (task for task in both if "mc_num" in settings[estimated][task])
        if tasks := [task for task in bounded if settings[exact][task].get("exact_likelihood")]:
            yield (
                f"In {some_of(tasks)}, the likelihoods of {names[exact]} are exact and those of {names[estimated]} "
                "are lower bounds, so a difference may come from the method."
            )

    uneven, replaced = {}, {}
    for task, ids in shared.items():
        ours, theirs = baseline.documents[task], other.documents[task]
        uneven[task] = len(ours.keys() ^ theirs.keys())
        replaced[task] = len(ours.keys() & theirs.keys()) - len(ids)
    for counts, sentence in (
        (uneven, "The document sets differ in {tasks}: {count} that only one run has are left out of the pairing."),
        (replaced, "The data differ in {tasks}: {count} ids stand for other documents, and are left out."),
    ):
        if tasks := [task for task, count in counts.items() if count]:
            yield sentence.format(tasks=some_of(tasks), count=f"{sum(counts.values()):,}")
