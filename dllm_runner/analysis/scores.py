"""The scores in a run's results, each with its interval and what a reader must know about it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dllm_runner.analysis.scales import Scale, is_named_like_accuracy, scale_of
from dllm_runner.analysis.statistics import Interval, log_scale_interval, ratio_stderr, share_interval, stderr_interval

Results = dict[str, Any]
ByMetric = Mapping[str, Mapping[str, str]]  # By task, then by a metric's name without its filter.


@dataclass(frozen=True)
class Score:
    task: str  # Or a group, or a suite's summary.
    metric: str
    value: float | None
    stderr: float | None
    documents: int
    marks: tuple[str, ...]  # Such as "partial", "approximate", "sampler klass" and "upper bound".
    scale: Scale
    aggregation: str | None  # None where the results do not say.
    log_stderr: float | None = None  # Only a perplexity has one: the standard error of its logarithm.

    @property
    def interval(self) -> Interval | None:
        if self.value is not None and self.log_stderr is not None:
            return log_scale_interval(self.value, self.log_stderr, self.documents)
        if self.value is None or self.stderr is None or not self.documents:
            return None
        right = self.value * self.documents
        share = self.scale is Scale.SHARE
        is_count = self.aggregation not in ("f1", "median") and math.isclose(right, round(right), abs_tol=1e-6)
        # Partial credit can add up to a whole number too, but it varies less than right-or-wrong values do.
        is_graded = (
            self.aggregation == "mean" and 0 < self.stderr**2 < 0.999 * self.value * (1 - self.value) / self.documents
        )
        if share and is_count and not is_graded:
            return share_interval(round(right), self.documents)
        interval = stderr_interval(self.value, self.stderr, self.documents)
        return Interval(max(interval.low, 0), min(interval.high, 1)) if share and interval else interval

    def to_published(self) -> float | None:
        """The score as a recipe gives it: a share in percent."""
        if self.value is None:
            return None
        return round(100 * self.value if self._is_percent(100 * self.value) else self.value, 10)

    def from_published(self, figure: float) -> float:
        return figure / 100 if self._is_percent(figure) else figure

    def _is_percent(self, figure: float) -> bool:
        # Stored recipes give a share as a fraction unless it is named like an accuracy, and must keep their meaning.
        return self.scale is Scale.SHARE and (round(figure, 10) > 1 or is_named_like_accuracy(self.metric))


def read_score(results: Results, task: str, metric: str) -> Score:
    values = results["results"][task]
    subtasks = subtasks_of(results, task)
    sizes = [results.get("n-samples", {}).get(subtask, {}) for subtask in subtasks]
    marks = []
    if any(size.get("effective", 0) < size.get("original", 0) for size in sizes):
        marks.append("partial")
    settings = [results.get("settings", {}).get(subtask, {}) for subtask in subtasks]
    if not all(own.get("exact", True) for own in settings):
        marks.append("approximate")
    marks += dict.fromkeys(f"sampler {own['sampler']}" for own in settings if own.get("sampler"))
    if bound := results.get("bounds", {}).get(task, {}).get(metric.partition(",")[0]):
        marks.insert(0, bound)
    documents = sum(size.get("effective", 0) for size in sizes)
    value, stderr = _finite(values[metric]), _finite(values.get(stderr_key(metric)))
    recorded = results.get("metrics", {}).get(task, {}).get(metric, {})
    scale = Scale(recorded.get("scale") or scale_of(metric, value))
    aggregation, log_stderr = recorded.get("aggregation"), recorded.get("log_stderr")
    if log_stderr is None and value and stderr and is_perplexity(metric, aggregation):
        # A group's mean, or a log without samples. A log-normal score with this standard error has this spread.
        log_stderr = math.sqrt(math.log((1 + math.hypot(1, 2 * stderr / value)) / 2))
    return Score(task, metric, value, stderr, documents, tuple(marks), scale, aggregation, log_stderr)


def is_perplexity(metric: str, aggregation: str | None) -> bool:
    """Whether a score is the exponential of a mean, so that it is compared on the log scale."""
    is_own_function = aggregation is not None and "perplexity" not in aggregation and "of tasks" not in aggregation
    return not is_own_function and "perplexity" in f"{metric} {aggregation}"


def scores_of(results: Results, task: str) -> list[Score]:
    """The headline first."""
    return [read_score(results, task, metric) for metric in metrics_of(results, task)]


def stderr_key(metric: str) -> str:
    return metric.replace(",", "_stderr,", 1)


def metrics_of(results: Results, task: str) -> list[str]:
    """The keys of a task's scores, the headline first."""
    metrics = [key for key in results["results"].get(task, ()) if "," in key and "_stderr," not in key]
    primary = results.get("primary_metrics", {}).get(task)
    return sorted(metrics, key=lambda metric: metric != primary)


def subtasks_of(results: Results, name: str) -> list[str]:
    """The tasks whose documents a score is made from."""
    members = results.get("group_subtasks", {}).get(name)
    members = members or [task for task, _ in results.get("summaries", {}).get(name, ())]
    return list(dict.fromkeys(subtask for member in members for subtask in subtasks_of(results, member))) or [name]


def add_metrics(results: Results, samples: Iterable[Any], aggregations: ByMetric, declared: ByMetric) -> None:
    """Adds `metrics`: each score's scale and aggregation, and the standard error of a perplexity's logarithm.

    `declared` has the scales that task files give.
    """
    values = values_by_key(samples)

    def scale(name: str, key: str) -> Scale:
        if parts := results.get("summaries", {}).get(name):
            return Scale.common(scale(*part) for part in parts)
        if (subtasks := subtasks_of(results, name)) != [name]:
            return Scale.common(scale(task, key) for task in subtasks if key in results["results"].get(task, ()))
        score = _finite(results["results"][name][key])
        found = scale_of(key, score, aggregation(name, key), values.get((name, key), ()))
        return Scale(declared.get(name, {}).get(key.partition(",")[0], found))

    def aggregation(name: str, key: str) -> str | None:
        return aggregations.get(name, {}).get(key.partition(",")[0])

    results["metrics"] = {
        name: {key: {"scale": scale(name, key).value, "aggregation": aggregation(name, key)} for key in keys}
        for name in results["results"]
        if (keys := metrics_of(results, name))
    }
    add_log_stderrs(results, values)


def add_log_stderrs(results: Results, values: Mapping[tuple[str, str], Sequence[Any]]) -> None:
    """`values` are the documents', by task and key: a log-likelihood, alone or with its number of words or bytes."""
    for task, key in perplexities_of(results):
        terms = [value if isinstance(value, list) else [value, 1] for value in values.get((task, key), ())]
        if all(len(term) == 2 and all(isinstance(part, int | float) for part in term) for term in terms):
            results["metrics"][task][key]["log_stderr"] = ratio_stderr(np.array(terms, float))


def perplexities_of(results: Results) -> list[tuple[str, str]]:
    """The task and key of each."""
    records = ((task, key, record) for task, own in results["metrics"].items() for key, record in own.items())
    return [(task, key) for task, key, record in records if is_perplexity(key, record.get("aggregation"))]


def values_by_key(samples: Iterable[Any]) -> dict[tuple[str, str], list[Any]]:
    """The documents' values, by task and key."""
    return grouped(((sample["task"], key), value) for sample in samples for key, value in sample["metrics"].items())


def add_intervals(results: Results) -> None:
    """Adds `intervals`: by task and metric, the ends of the 95% interval, or None."""
    results["intervals"] = {
        task: {score.metric: score.interval and list(score.interval) for score in scores}
        for task in results["results"]
        if (scores := scores_of(results, task))
    }


def is_finished(results: Results, name: str) -> bool:
    """Whether a score covers every document that was asked for. What became of the run's other tasks has no say."""
    if "scored_from" in results and "family" not in results["model"]:  # A file of replies asks for those that it has.
        return bool(results["status"] == "complete")
    return all(
        task not in results.get("failures", ()) and _has_every_document(results, task)
        for task in subtasks_of(results, name)
    )


def _has_every_document(results: Results, task: str) -> bool:
    if not (size := results.get("n-samples", {}).get(task)):
        return False
    total, settings = size["original"], results.get("settings", {}).get(task, {})
    limit = settings.get("limit") or total
    asked = min(total, math.ceil(total * limit) if isinstance(limit, float) else limit)
    return bool(size["effective"] >= min(asked, settings.get("max_samples") or asked))


def headline_tasks(results: Results) -> list[str]:
    """What has a score and is not part of a larger one: `mmlu`, but not its 57 subjects."""
    inside = {member for group in results["results"] if metrics_of(results, group) for member in _below(results, group)}
    return [name for name in results["results"] if name not in inside and metrics_of(results, name)]


def _below(results: Results, group: str) -> Iterator[str]:
    for member in results.get("group_subtasks", {}).get(group, ()):
        yield member
        yield from _below(results, member)


def higher_is_better(results: Results, task: str, metric: str) -> bool | None:
    directions = results.get("higher_is_better", {})
    for name in (task, *subtasks_of(results, task)):
        if (direction := directions.get(name, {}).get(metric.partition(",")[0])) is not None:
            return bool(direction)
    return True if is_named_like_accuracy(metric) else None


def metric_label(metric: str) -> str:
    return metric.removesuffix(",none").replace(",", ", ")


def grouped(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    """Groups (key, value) pairs into {key: [values]}."""
    groups: dict[Any, list[Any]] = {}
    for key, member in pairs:
        groups.setdefault(key, []).append(member)
    return groups


def some_of(tasks: Sequence[str]) -> str:
    return ", ".join(tasks) if len(tasks) <= 4 else f"{', '.join(tasks[:3])} and {len(tasks) - 3} more"


def _finite(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
