"""The results of one task or group within a run, and the scores and costs that follow from them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from dllm_runner.results.answers import Timing
from dllm_runner.results.scores import (
    Scale,
    Score,
    is_named_like_accuracy,
    is_perplexity,
    metric_name,
    scale_of,
    stderr_key,
)

if TYPE_CHECKING:
    from dllm_runner.results.results import Results

BY_SIZE, PLAIN = "weighted mean of tasks", "mean of tasks"  # The `aggregation` of a group's total.
UNSAVED = {"unsaved": True}  # Marks a field that results.json does not hold.


class Size(TypedDict):
    original: int  # The documents that the task has.
    effective: int  # The documents that were scored.


class MetricKind(TypedDict):
    scale: str
    aggregation: str | None
    log_stderr: NotRequired[float | None]


class AgainstPublished(TypedDict):
    """One score beside the recipe's. docs/recipes.md describes the keys."""

    metric: str
    score: float | None
    published: float
    gap: float | None
    within_noise: bool | None
    other_version: NotRequired[str | None]
    source: str | None
    deviations: list[str]


@dataclass
class TaskResults:
    """The results of one task, of a group of tasks, or of a suite's summary."""

    name: str = field(metadata=UNSAVED)
    values: dict[str, Any] = field(default_factory=dict)  # lm-eval's entry: scores and standard errors, by key.
    primary_metric: str | None = None  # The key of the headline score.
    members: list[str] = field(default_factory=list)  # A group's tasks and subgroups.
    size: Size | None = None  # Only a task that was run has one.
    higher_is_better: dict[str, bool | None] = field(default_factory=dict)  # By a metric's name.
    version: Any = None
    bounds: dict[str, str] = field(default_factory=dict)  # By a metric's name, such as "upper bound".
    settings: dict[str, Any] = field(default_factory=dict)
    cost: dict[str, Any] = field(default_factory=dict)
    # The conditions of its answers' times. None stands for answers of a release that did not record them.
    timings: list[Timing | None] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    metrics: dict[str, MetricKind] = field(default_factory=dict)  # By key.
    origins: dict[str, str] = field(default_factory=dict)  # By setting, who set it.
    reasons: dict[str, str] = field(default_factory=dict)  # By setting, why we chose its value.
    averaged: list[list[str]] = field(default_factory=list)  # A summary's parts, each as [task, key].
    run: "Results" = field(init=False, repr=False, compare=False, metadata=UNSAVED)

    @property
    def keys(self) -> list[str]:
        """The keys of its scores, the headline first."""
        keys = [key for key in self.values if "," in key and "_stderr," not in key]
        return sorted(keys, key=lambda key: key != self.primary_metric)

    @property
    def scores(self) -> list[Score]:
        return list(map(self.score, self.keys))

    @property
    def headline(self) -> Score:
        return self.score(self.keys[0])

    @property
    def subtasks(self) -> list["TaskResults"]:
        """The tasks whose documents make up its scores. For a task, that is the task itself."""
        parts = map(self.run.task, self.members or [name for name, _ in self.averaged])
        return list({task.name: task for part in parts for task in part.subtasks}.values()) or [self]

    @property
    def scored_documents(self) -> int:
        return sum(task.size["effective"] for task in self.subtasks if task.size)

    @property
    def total_documents(self) -> int:
        return sum(task.size["original"] for task in self.subtasks if task.size)

    @property
    def finished(self) -> bool:
        """Whether it covers every document that was asked for, whatever became of the run's other tasks."""
        if self.run.scored_from and "family" not in self.run.model:  # A file of replies asks for those that it has.
            return self.run.status == "complete"
        return all(task.name not in self.run.failures and task._has_every_document() for task in self.subtasks)

    @property
    def published(self) -> AgainstPublished | None:
        return self.run.recipe["scores"].get(self.name) if self.run.recipe else None

    @property
    def mean_cost(self) -> dict[str, float | None] | None:
        """Its cost in the measures that papers on decoding give, or None where no model ran.

        A request is one reply, or one document of a likelihood task. A shared pass counts for each request that
        needed it, so that sharing flatters no setting.
        """
        costs = [task.cost for task in self.subtasks]
        if not all(costs):
            return None
        passes = sum(cost["forward_passes"] + cost["shared_passes"] for cost in costs)  # 0 if a backend does not say.
        seconds = sum(cost["seconds"] for cost in costs)
        if not (passes or seconds):
            return None
        requests = sum(task.counts.get("replies") or task.scored_documents for task in self.subtasks)
        has_replies = passes and all("tokens_per_forward" in cost for cost in costs)
        tokens = sum(cost.get("reply_tokens", 0) for cost in costs)
        return {
            "passes_per_request": passes / requests or None,
            "tokens_per_forward": tokens / passes if has_replies else None,
            "seconds_per_request": seconds / requests,
            "seconds": seconds,
            "tokens_per_second": tokens / seconds if seconds and (has_replies or tokens) else None,
            **_latency(costs),
            "peak_bytes": max(cost.get("peak_bytes", 0) for cost in costs) or None,
        }

    def value(self, key: str) -> float | None:
        """The number under a key, or None if it is missing or not finite."""
        value = self.values.get(key)
        return float(value) if isinstance(value, int | float) and math.isfinite(value) else None

    def score(self, key: str) -> Score:
        value, stderr = self.value(key), self.value(stderr_key(key))
        kind = self.metrics.get(key) or MetricKind(scale=scale_of(key, value), aggregation=None)
        aggregation, log_stderr = kind["aggregation"], kind.get("log_stderr")
        if log_stderr is None and value and stderr and is_perplexity(key, aggregation):
            # A group's mean, or a log without samples. A log-normal score with this standard error has this spread.
            log_stderr = math.sqrt(math.log((1 + math.hypot(1, 2 * stderr / value)) / 2))
        figures = value, stderr, self.scored_documents, tuple(self._marks(key))
        return Score(self.name, key, *figures, Scale(kind["scale"]), aggregation, log_stderr, key == self.keys[0])

    def higher_wins(self, key: str) -> bool | None:
        """None where the task names no direction, and the metric's name does not tell."""
        for task in (self, *self.subtasks):
            if (direction := task.higher_is_better.get(metric_name(key))) is not None:
                return bool(direction)
        return True if is_named_like_accuracy(key) else None

    def has_described(self, key: str) -> bool:
        """Whether `metrics` has all that `Results.describe_metrics` would record about a score."""
        kind = self.metrics.get(key)
        return kind is not None and ("log_stderr" in kind or not is_perplexity(key, kind["aggregation"]))

    def add_shared_totals(self, aggregation: str) -> None:
        """Totals every mean that all of a group's tasks report. No group file names the tolerant score, for one."""
        tasks = self.subtasks
        for key in tasks[0].keys:
            are_means = all(key in task.metrics and task.metrics[key]["aggregation"] == "mean" for task in tasks)
            if are_means and key not in self.values:
                self.values |= total_of([task.values for task in tasks], key, aggregation)
                scale = Scale.common(task.metrics[key]["scale"] for task in tasks)
                self.metrics[key] = {"scale": scale.value, "aggregation": aggregation}

    def _marks(self, key: str) -> Iterator[str]:
        subtasks = self.subtasks
        if bound := self.bounds.get(metric_name(key)):
            yield bound
        if self.scored_documents < self.total_documents:
            yield "partial"
        if not all(task.settings.get("exact", True) for task in subtasks):
            yield "approximate"
        yield from dict.fromkeys(f"sampler {name}" for task in subtasks if (name := task.settings.get("sampler")))

    def _has_every_document(self) -> bool:
        """A document that a server refused counts as done, since asking again would get the same refusal."""
        total = self.total_documents
        limit = self.settings.get("limit") or total
        asked = min(total, math.ceil(total * limit) if isinstance(limit, float) else limit)
        done = self.scored_documents + self.counts.get("refused_documents", 0)
        return self.size is not None and done >= min(asked, self.settings.get("max_samples") or asked)


def total_of(tasks: Sequence[dict[str, Any]], key: str, aggregation: str) -> dict[str, Any]:
    """A group's score and its standard error, by lm-eval's formulas. `tasks` has the `values` of its tasks."""
    values = [task[key] for task in tasks]
    errors = [error for task in tasks if isinstance(error := task.get(stderr_key(key)), int | float)]
    sizes = [task["sample_len"] if aggregation == BY_SIZE else 1 for task in tasks]
    score = None if None in values else sum(v * size for v, size in zip(values, sizes, strict=True)) / sum(sizes)
    stderr: float | str = "N/A"
    if len(errors) == len(tasks) and aggregation == BY_SIZE:
        squares = sum((size - 1) * size * error**2 for error, size in zip(errors, sizes, strict=True))
        stderr = math.sqrt(squares / (sum(sizes) - len(sizes)) / sum(sizes))
    elif len(errors) == len(tasks):
        stderr = math.hypot(*errors) / len(errors)
    return {key: score, stderr_key(key): stderr}


def _latency(costs: Sequence[dict[str, Any]]) -> dict[str, float | None]:
    """The mean latency and the mean number of requests in flight, over the costs of several tasks."""
    if not all(cost.get("latency") for cost in costs):
        return {"latency": None, "in_flight": None}
    waited = [cost["in_flight"] * cost["seconds"] for cost in costs]  # For each task, the sum of its latencies.
    requests = sum(total / cost["latency"] for total, cost in zip(waited, costs, strict=True))
    return {"latency": sum(waited) / requests, "in_flight": sum(waited) / sum(cost["seconds"] for cost in costs)}
