"""The sentences on a job's row: what ran, its scores, and how they compare."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dllm_runner.errors import redact
from dllm_runner.plugin.charts import Points
from dllm_runner.plugin.labels import with_short_paths
from dllm_runner.plugin.saved_form import as_pairs
from dllm_runner.plugin.series import SeriesPoint
from dllm_runner.report.ranking import is_undecided
from dllm_runner.results import Results, Scale, Score
from dllm_runner.results.scores import metric_label

_MOST_TASKS = 8
_LONGEST_SETTINGS = 200  # In characters. The log has all the settings.

Pair = dict[str, Any]  # One of a comparison's `comparisons`.


def settings_line(given: Mapping[str, Any], runs: Sequence[Results] = ()) -> str:
    """The options that the form set. If every task adjusted one to the same value, that value is shown instead."""
    resolved = [task.settings for run in runs for task in run.tasks_run]
    values = dict(given)
    for name in given:
        ran = [settings[name] for settings in resolved if name in settings]
        if ran and type(ran[0]) is type(given[name]) and ran.count(ran[0]) == len(ran):
            values[name] = ran[0]
    return textwrap.shorten(with_short_paths(redact(as_pairs(values))), _LONGEST_SETTINGS, placeholder=" …")


def scores_line(run: Results, pairs: Sequence[Pair] = ()) -> str:
    """Each task's headline score, and its verdict against each baseline."""
    scores = [task.headline for task in run.headline_tasks]
    has_same_marks = len(scores) > 1 and len({score.marks for score in scores}) == 1
    parts = []
    for score in scores:
        metric = "" if score.scale is Scale.SHARE else f" {metric_label(score.metric)}"
        marks = f" ({', '.join(score.marks)})" if score.marks and not has_same_marks else ""
        verdicts = "".join(_verdict(pair, score) for pair in pairs)
        parts.append(f"{score.task}{metric} {score.scale.score(score.value)}{marks}{verdicts}")
    shared_marks = f" All scores are {', '.join(scores[0].marks)}." if has_same_marks and scores[0].marks else ""
    return f"{_first_few(parts)}.{shared_marks}"


def series_line(points: Points) -> str:
    """For each task, the best setting or checkpoint. The job's table has the others."""
    return _first_few([f"{task}: {', '.join(_conclusions(own))}" for task, own in points.items()]) + "."


def _first_few(parts: list[str]) -> str:
    rest = len(parts) - _MOST_TASKS
    return "; ".join(parts if rest <= 0 else [*parts[:_MOST_TASKS], f"and {rest} more"])


def _verdict(pair: Pair, score: Score) -> str:
    """A verdict is about the documents that both runs have, so it comes with both scores on those documents."""
    candidates = [compared for compared in pair["scores"] if compared["task"] == score.task]
    if not candidates:
        return f", which {pair['baseline']} lacks"
    compared = next((one for one in candidates if one["metric"] == score.metric), candidates[0])
    scale, count = Scale(compared["scale"]), compared["documents"]
    ours, theirs = scale.score(compared["other"]), scale.score(compared["baseline"])
    verdict = f"({scale.change(compared['difference'])}{' points' * (scale is Scale.SHARE)}, {compared['verdict']})"
    documents = f"{count:,} shared document{'s' * (count != 1)}" if count else "documents that cannot be paired"
    if compared["metric"] == score.metric and count in (None, score.documents):
        return f", against {theirs} for {pair['baseline']} on {documents} {verdict}"
    metric = "" if compared["metric"] == score.metric else f" by {metric_label(compared['metric'])}"
    return f", and on {documents}{metric} {ours} against {theirs} for {pair['baseline']} {verdict}"


def _conclusions(points: Sequence[SeriesPoint]) -> Iterator[str]:
    roles = {point.role: point for point in points}
    if not (best := roles.get("best")):  # Only the seed was varied.
        [mean] = points
        yield f"{mean.scale.score(mean.figures['score'])} as a mean over {len(mean.figures['seeds'])} seeds"
        return
    is_open = is_undecided([point.figures["verdict"] for point in points])
    yield f"{'highest' if is_open else 'best'} at {best}"
    if base := roles.get("base"):
        yield f"against {base.scale.score(base.figures['score'])} for the base"
    if is_open:
        yield "but the documents are too few to tell which is best"
    elif fastest := roles.get("fastest"):
        yield f"and fastest within its noise at {fastest}{_speed_up(fastest, best, 'the best')}"
    elif best.figures.get("seconds") and len(points) > 1:
        slowest = max(points, key=lambda point: point.figures["seconds"])
        yield "which is also the fastest within its noise" + _speed_up(best, slowest, slowest.name)


def _speed_up(point: SeriesPoint, slower: SeriesPoint, name: str) -> str:
    if point is slower or not point.figures["seconds"]:
        return ""
    return f", {slower.figures['seconds'] / point.figures['seconds']:.1f}x as fast as {name}"
