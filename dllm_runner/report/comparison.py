"""Compares runs document by document. docs/comparing.md describes the result."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from dllm_runner.errors import UserError
from dllm_runner.report.likeness import every_change, unlike_prompts
from dllm_runner.report.pairing import difference, shared_documents
from dllm_runner.report.run_sets import distinct_names, with_shared_headlines
from dllm_runner.report.samples import answer_of, is_right, question_of, reply_of, target_of
from dllm_runner.report.speed import time_caveats
from dllm_runner.results import Results, Sample, Scale, Score
from dllm_runner.wording import advice, some_of

FORMAT_VERSION = 1

SamplePairs = dict[str, dict[int, tuple[Sample, Sample]]]  # By task and doc_id: the baseline's sample, and the other's.


def compare(paths: Sequence[str | os.PathLike[str]], names: Sequence[str] = ()) -> dict[str, Any]:
    """Compares each later run with the first. `names` replace the names of the folders."""
    if len(paths) < 2:
        raise UserError("Name at least two runs: the baseline, then those to compare with it.")
    saved = list(map(Results.load, paths))
    saved = [replace(run, name=name) for run, name in zip(saved, names or distinct_names(saved), strict=True)]
    baseline, *others = with_shared_headlines(saved)
    return {
        "format_version": FORMAT_VERSION,
        "runs": [
            {"name": run.name, "path": str(run.folder), "model": run.weights[0], "adaptor": run.weights[1]}
            for run in saved
        ],
        "comparisons": [
            _compare_two(baseline, other, (saved[0], own)) for other, own in zip(others, saved[1:], strict=True)
        ],
    }


def _compare_two(baseline: Results, other: Results, saved: tuple[Results, Results]) -> dict[str, Any]:
    """`baseline` and `other` share their headline metrics. `saved` has the same runs with their own headlines."""
    scores = list(_scores(baseline, other))
    if not scores:
        ours, theirs = ("; ".join(task.name for task in run.headline_tasks) or "no scores" for run in saved)
        raise UserError(
            f"{baseline.name} and {other.name} have no score in common: one has {ours} and the other {theirs}. "
            "Run both on the same task."
        )
    pairs = _sample_pairs(baseline, other)
    shares = (score for score in scores if score["primary"] and score["scale"] == Scale.SHARE)
    prompts = _prompts_warning(baseline, other, pairs)
    warnings = [
        prompts,
        *_missing_headlines(*saved, scores),
        *_run_warnings(baseline, other),
        *_likelihood_warnings(baseline, other),
        *_document_warnings(baseline, other, pairs),
        _times_warning(baseline, other, scores),
    ]
    return {
        "baseline": baseline.name,
        "other": other.name,
        "same_prompts": not prompts,
        "scores": scores,
        "flips": [flip for score in shares for flip in _flips(pairs, score["task"], score["metric"])],
        "settings": _changed_settings(baseline, other),
        "warnings": list(filter(None, dict.fromkeys(warnings))),
    }


def _scores(baseline: Results, other: Results) -> Iterator[dict[str, Any]]:
    # A group's tasks lead in its place if only one run has the group's total.
    common = replace(baseline)
    for task in common.scored_tasks:
        if not other.task(task.name).keys:
            task.values = {}
    headlines = [task.name for task in common.headline_tasks]
    for task in sorted(common.scored_tasks, key=lambda task: task.name not in headlines):
        theirs = other.tasks[task.name]
        changes = {key: change for key in task.keys if (change := difference([baseline], [other], task.name, key))}
        for position, (metric, change) in enumerate(changes.items()):
            before, after = task.score(metric), theirs.score(metric)
            yield {
                "task": task.name,
                "metric": metric,
                "scale": Scale.common([before.scale, after.scale]).value,
                "headline": task.name in headlines,
                "primary": position == 0,
                "baseline": change.baseline,
                "other": change.other,
                "difference": change.other - change.baseline,
                "interval": change.interval and list(change.interval),
                "verdict": change.verdict(task.higher_wins(metric)),
                "documents_to_settle": change.documents_to_settle,
                "method": change.method,
                "documents": change.documents,
                "gained": change.gained,
                "lost": change.lost,
                "marks": list(
                    dict.fromkeys([*_marks(baseline.name, before, after), *_marks(other.name, after, before)])
                ),
                "cost": {"baseline": task.mean_cost, "other": theirs.mean_cost},
            }


def _marks(run_name: str, score: Score, compared: Score) -> Iterator[str]:
    """A score's marks. A sampler that only this run used is given with the run's name."""
    for mark in score.marks:
        yield f"{mark} in {run_name}" if mark.startswith("sampler ") and mark not in compared.marks else mark


def _sample_pairs(baseline: Results, other: Results) -> SamplePairs:
    """The whole samples of the documents that the runs share."""
    ours, theirs = ({(line["task"], line["doc_id"]): line for line in run.samples()} for run in (baseline, other))
    return {
        task: {doc_id: (ours[task, doc_id], theirs[task, doc_id]) for doc_id in sorted(ids)}
        for task, ids in shared_documents([baseline, other], baseline.documents).items()
    }


def _flips(pairs: SamplePairs, task: str, metric: str) -> Iterator[dict[str, Any]]:
    """The documents that one run got right and the other wrong."""
    for doc_id, (before, after) in pairs.get(task, {}).items():
        if {is_right(before, metric), is_right(after, metric)} == {True, False}:
            yield {
                "task": task,
                "doc_id": doc_id,
                "metric": metric,
                "change": "gained" if is_right(after, metric) else "lost",
                "question": question_of(before),
                "baseline": answer_of(before, metric),
                "other": answer_of(after, metric),
                "target": target_of(before),
                "replies": {"baseline": reply_of(before, metric), "other": reply_of(after, metric)},
            }


def _changed_settings(baseline: Results, other: Results) -> list[dict[str, Any]]:
    """Lists each change once, with the tasks that it applies to. A change to the whole run has no tasks."""
    changes: dict[str, dict[str, Any]] = {}
    for change, task in every_change(baseline, other):
        entry: dict[str, Any] = {"name": change.name, "baseline": change.before, "other": change.after, "tasks": []}
        changes.setdefault(repr(change), entry)["tasks"] += [task] if task else []
    return list(changes.values())


def _prompts_warning(baseline: Results, other: Results, pairs: SamplePairs) -> str | None:
    """The samples tell whether the prompts differ. For a task without samples, the settings have to tell."""
    both = [name for name, task in baseline.tasks.items() if task.settings and other.task(name).settings]
    causes = {task: unlike_prompts(baseline, other, task) for task in both}
    counts = {task: sum(ours["prompt"] != theirs["prompt"] for ours, theirs in pairs[task].values()) for task in pairs}
    if not (tasks := [task for task in causes | counts if counts.get(task, causes.get(task))]):
        return None
    documents = f"{sum(counts.values()):,} documents of " if all(task in counts for task in tasks) else ""
    warning = f"The prompts differ for {documents}{some_of(tasks)}, so the model may not be the only cause."
    phrases = dict.fromkeys(phrase for task in tasks for phrase in causes.get(task, ()))
    return f"{warning} {other.name} has {'; '.join(phrases) or 'other text in them'}."


def _missing_headlines(baseline: Results, other: Results, scores: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Warns where a verdict rests on a second-best metric, because one run lacks the other's headline."""
    tasks = [score["task"] for score in scores if score["headline"] and score["primary"]]
    for run, lacking in ((baseline, other), (other, baseline)):
        for task in tasks:
            if (key := run.tasks[task].keys[0]) not in lacking.tasks[task].values:
                remedy = advice("`dllm-eval score` may add it.", app="Queuing its task again may add it.")
                yield f"{lacking.name} has no {key} for {task}, so another metric leads. {remedy}"


def _run_warnings(baseline: Results, other: Results) -> Iterator[str]:
    for run, compared in ((baseline, other), (other, baseline)):
        if run.status != "complete":
            yield f"{run.name} did not complete: its status is {run.status}."
        yield from (warning for warning in run.warnings if re.match("The adaptor .+ was trained on ", warning))
        if not run.documents:
            yield (
                f"{run.name} has no samples, so nothing is paired and intervals are wider. lm-eval needs --log_samples."
            )
        if alone := [task.name for task in run.headline_tasks if not compared.task(task.name).keys]:
            yield f"Only {run.name} has {some_of(alone)}."


def _scored_tokens(run: Results) -> dict[tuple[str, int], int]:
    """For each document of a loss task, by task and doc_id, how many tokens its loss covers."""
    scores = (task.score("loss,none") for task in run.tasks_run)
    losses = (score.task for score in scores if score.aggregation == "ratio_of_sums")
    samples = ((task, row, sample) for task in losses for row, sample in run.documents.get(task, {}).items())
    return {(task, row): sample["metrics"]["loss,none"][1] for task, row, sample in samples}


def _likelihood_warnings(baseline: Results, other: Results) -> Iterator[str]:
    ours, theirs = ({name for name, task in run.tasks.items() if task.bounds} for run in (baseline, other))
    if ours != theirs:
        yield "A diffusion model's perplexity is an upper bound, so it may be better than it looks beside an exact one."
    counts, other_counts = _scored_tokens(baseline), _scored_tokens(other)
    if tasks := sorted(
        {task for (task, row), count in counts.items() if other_counts.get((task, row), count) != count}
    ):
        yield (
            f"In {some_of(tasks)}, the two runs split the same text into different numbers of tokens, so their losses "
            "a token cannot be compared."
        )
    for estimated, exact in ((baseline, other), (other, baseline)):
        bounded = (name for name, task in estimated.tasks.items() if "mc_num" in task.settings)
        if tasks := [name for name in bounded if exact.task(name).settings.get("exact_likelihood")]:
            yield (
                f"In {some_of(tasks)}, the likelihoods of {exact.name} are exact and those of {estimated.name} "
                "are lower bounds, so a difference may come from the method."
            )


def _times_warning(baseline: Results, other: Results, scores: Sequence[dict[str, Any]]) -> str | None:
    timed = dict.fromkeys(score["task"] for score in scores if score["headline"] and all(score["cost"].values()))
    by_task = (time_caveats({run.name: [run.tasks[task]] for run in (baseline, other)}) for task in timed)
    caveats = dict.fromkeys(caveat for own in by_task for caveat in own)
    return f"The ratio of the times is no like-for-like speed-up: {'; '.join(caveats)}." if caveats else None


def _document_warnings(baseline: Results, other: Results, pairs: SamplePairs) -> Iterator[str]:
    uneven, replaced = {}, {}
    for task, shared in pairs.items():
        ours, theirs = baseline.documents[task].keys(), other.documents[task].keys()
        uneven[task], replaced[task] = len(ours ^ theirs), len(ours & theirs) - len(shared)
    for counts, sentence in (
        (uneven, "The document sets differ in {tasks}: {count} that only one run has are left out of the pairing."),
        (replaced, "The data differ in {tasks}: {count} ids stand for other documents, and are left out."),
    ):
        if tasks := [task for task, count in counts.items() if count]:
            yield sentence.format(tasks=some_of(tasks), count=f"{sum(counts.values()):,}")
