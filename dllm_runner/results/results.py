"""A run's results: what results.json holds, with its types, and the scores that follow from it.

To store something new, add a field to `Results` or to `TaskResults`. It is saved and loaded under its name, and its
default stands for it in the results of earlier releases. run/finish.py fills in the former, and run/summary.py the
latter.
"""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from dllm_runner.atomic import replacing
from dllm_runner.errors import UserError
from dllm_runner.options import DEFAULTS_VERSION
from dllm_runner.results import lm_eval_format, upgrade
from dllm_runner.results.answers import Timing
from dllm_runner.results.headline import choose_headline
from dllm_runner.results.scores import (
    Scale,
    Score,
    is_named_like_accuracy,
    is_perplexity,
    metric_name,
    ratio_stderr,
    scale_of,
    stderr_key,
)
from dllm_runner.wording import advice

RESULTS, SAMPLES = "results.json", "samples.jsonl"
BY_SIZE, PLAIN = "weighted mean of tasks", "mean of tasks"  # The `aggregation` of a group's total.

Sample = dict[str, Any]  # A line of samples.jsonl.
ByMetric = Mapping[str, Mapping[str, str]]  # By task, then by a metric's name without its filter.

_UNSAVED = {"unsaved": True}
# results.json has a table by task for each field of TaskResults. These tables are not named after their field.
_TABLES = {
    "values": "results",
    "primary_metric": "primary_metrics",
    "members": "group_subtasks",
    "size": "n-samples",
    "version": "versions",
    "averaged": "summaries",
}
# These tables list every task that was run. The others leave out a task that has nothing to say.
_FOR_EVERY_TASK = ("version", "settings", "origins", "reasons", "cost", "counts")
_ONLY_IF_SET = ("summaries", "scored_from")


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


class AgainstRecipe(TypedDict):
    name: str
    scores: dict[str, AgainstPublished]


@dataclass
class TaskResults:
    """The results of one task, of a group of tasks, or of a suite's summary."""

    name: str = field(metadata=_UNSAVED)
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
    run: "Results" = field(init=False, repr=False, compare=False, metadata=_UNSAVED)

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


@dataclass
class Results:
    """One run, of ours or of lm-eval's. `dataclasses.replace` gives a copy whose tasks are its own."""

    format_version: int | None = upgrade.FORMAT_VERSION  # None for a run of lm-eval.
    status: str = "complete"  # Or "stopped", or "failed".
    tasks: dict[str, TaskResults] = field(default_factory=dict, metadata=_UNSAVED)  # Groups come first.
    defaults_version: int = DEFAULTS_VERSION
    failures: dict[str, str] = field(default_factory=dict)  # By task, the cause.
    warnings: list[str] = field(default_factory=list)
    model: dict[str, Any] = field(default_factory=dict)
    adaptor: dict[str, Any] | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    scored_from: str | None = None  # The run or the file of replies that `dllm-eval score` read.
    options: dict[str, Any] = field(default_factory=dict)  # What the user set.
    started: str | None = None
    seconds: float = 0.0
    recipe: AgainstRecipe | None = None

    name: str = field(default="", metadata=_UNSAVED)  # What a table or a comparison calls the run.
    varied: dict[str, str] = field(default_factory=dict, metadata=_UNSAVED)  # If opened through its sweep: its setting.
    file: Path = field(default=Path(RESULTS), metadata=_UNSAVED)  # The file that it was read from.
    lm_eval_samples: dict[str, Path] = field(default_factory=dict, metadata=_UNSAVED)  # By task, lm-eval's file.

    def __post_init__(self) -> None:
        tasks, self.tasks = self.tasks, {}
        for task in tasks.values():
            self.add(replace(task))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Results":
        """Opens a run folder, lm-eval's `--output_path`, or the results file inside either. No file is changed."""
        path = Path(path).expanduser().resolve()
        file = _results_file(path)
        saved = parse_object(file.read_bytes(), f"{file} is not a results file", f"{_name_a_run()}.")
        if "format_version" not in saved and saved.keys() >= {"configs", "results"}:
            return cls._from_lm_eval(saved, file, name=file.parent.name if path == file else path.name)
        upgrade.check_version(saved.get("format_version"), file)
        if not isinstance(saved.get("results"), dict):
            raise UserError(f"{file} holds no scores. {_name_a_run()}.")
        results = cls.from_json(upgrade.results(saved), name=file.parent.name, file=file)
        upgrade.metric_kinds(results)
        upgrade.group_totals(results)
        return results

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], **place: Any) -> "Results":
        """From results in today's format, as `evaluate` returns them. Unknown keys are ignored."""
        results = cls(**{name: saved[name] for name in _saved_fields(cls) if name in saved}, **place)
        tables = {name: saved.get(_TABLES.get(name, name)) or {} for name in _saved_fields(TaskResults)}
        for task in dict.fromkeys(task for table in (tables["members"], *tables.values()) for task in table):
            results.add(TaskResults(task, **{name: table[task] for name, table in tables.items() if task in table}))
        return results

    @classmethod
    def _from_lm_eval(cls, logged: dict[str, Any], file: Path, name: str) -> "Results":
        place = {"name": name, "file": file, "lm_eval_samples": lm_eval_format.sample_files(file, logged)}
        results = cls.from_json(lm_eval_format.convert_results(logged), **place)
        results.describe_metrics(results.samples(), lm_eval_format.aggregations(logged))
        for task in results.tasks.values():
            task.primary_metric = choose_headline(task.keys, [subtask.name for subtask in task.subtasks])
        return results

    def to_json(self) -> dict[str, Any]:
        """results.json, as a dict."""
        saved: dict[str, Any] = {"format_version": self.format_version, "status": self.status, "partial": self.partial}
        for name in _saved_fields(TaskResults):
            listed = (t for t in self.tasks.values() if getattr(t, name) or (t.size and name in _FOR_EVERY_TASK))
            saved[_TABLES.get(name, name)] = {task.name: getattr(task, name) for task in listed}
        saved["intervals"] = {
            task.name: {score.metric: score.interval and list(score.interval) for score in task.scores}
            for task in self.scored_tasks
        }
        saved |= {name: getattr(self, name) for name in _saved_fields(Results)}
        return {key: value for key, value in saved.items() if value or key not in _ONLY_IF_SET}

    def save(self, folder: Path, samples: Iterable[Sample]) -> None:
        """Both files are written before either is replaced, so a full disk cannot mix two runs' files."""
        with replacing(folder / RESULTS) as results_file:
            results_file.write(json.dumps(self.to_json(), indent=2, ensure_ascii=False, allow_nan=False) + "\n")
            results_file.flush()
            with replacing(folder / SAMPLES) as samples_file:
                samples_file.writelines(json.dumps(sample, ensure_ascii=False) + "\n" for sample in samples)

    @property
    def folder(self) -> Path:
        return self.file.parent

    @property
    def is_ours(self) -> bool:
        return self.format_version is not None

    @property
    def partial(self) -> bool:
        """Whether any document was left out."""
        return bool(self.failures) or any(task.scored_documents < task.total_documents for task in self.tasks_run)

    @property
    def weights(self) -> tuple[str, str | None]:
        """The names of the model and of its adaptor."""
        return self.model.get("name") or "", (self.adaptor or {}).get("name")

    @property
    def seed(self) -> int | None:
        seeds = (task.settings.get("seed") for task in self.tasks.values())
        return next((seed for seed in seeds if seed is not None), self.options.get("seed"))

    @property
    def tasks_run(self) -> list[TaskResults]:
        """The tasks that have documents of their own, which groups and summaries do not."""
        return [task for task in self.tasks.values() if task.size]

    @property
    def scored_tasks(self) -> list[TaskResults]:
        """The tasks, groups and summaries that have a score."""
        return [task for task in self.tasks.values() if task.keys]

    @property
    def headline_tasks(self) -> list[TaskResults]:
        """What has a score and is not part of a larger total: `mmlu`, but not its 57 subjects."""
        inside = {member.name for group in self.scored_tasks for member, _ in self._walk(group.members)}
        return [task for task in self.scored_tasks if task.name not in inside]

    def task(self, name: str) -> TaskResults:
        """Like `tasks[name]`, but a task that the run lacks gets empty results."""
        if not (task := self.tasks.get(name)):
            task = TaskResults(name)
            task.run = self
        return task

    def add(self, task: TaskResults) -> TaskResults:
        task.run, self.tasks[task.name] = self, task
        return task

    def scores(self) -> list[Score]:
        """Every score, as tables list them: a group before its members, and a task's headline before its others."""
        members = {member for task in self.tasks.values() for member in task.members}
        scores: dict[str, list[Score]] = {}
        for task, depth in self._walk(name for name in self.tasks if name not in members):
            scores.setdefault(task.name, [replace(score, depth=depth) for score in task.scores])
        return [score for own in scores.values() for score in own]

    def led_by(self, headlines: Mapping[str, str]) -> "Results":
        """A copy in which the tasks in `headlines` have those keys as their headline metrics."""
        copy = replace(self)
        for name, key in headlines.items():
            copy.task(name).primary_metric = key
        return copy

    def samples(self) -> Iterator[Sample]:
        """Reads the samples from the folder each time, since MMLU's prompts alone take 50 MB."""
        if self.is_ours:
            yield from _read_lines(self.folder / SAMPLES)
        for task, file in self.lm_eval_samples.items():
            yield from lm_eval_format.convert_samples(task, _read_lines(file))

    @cached_property
    def documents(self) -> dict[str, dict[int, Sample]]:
        """By task and doc_id, only the `doc` and `metrics` of each sample, so that many runs fit in memory."""
        documents: dict[str, dict[int, Sample]] = {}
        for sample in self.samples():
            documents.setdefault(sample["task"], {})[sample["doc_id"]] = {
                key: sample[key] for key in ("doc", "metrics")
            }
        return documents

    def describe_metrics(
        self, samples: Iterable[Sample], aggregations: ByMetric, scales: ByMetric | None = None
    ) -> None:
        """Fills in each task's `metrics` from its documents' values. `scales` are those that task files declare."""
        values = defaultdict(list)
        for sample in samples:
            for key, value in sample["metrics"].items():
                values[sample["task"], key].append(value)

        def aggregation(task: TaskResults, key: str) -> str | None:
            return aggregations.get(task.name, {}).get(metric_name(key))

        def scale(task: TaskResults, key: str) -> Scale:
            if task.averaged:
                return Scale.common(scale(self.task(name), part) for name, part in task.averaged)
            if task.members:
                return Scale.common(scale(subtask, key) for subtask in task.subtasks if key in subtask.values)
            found = scale_of(key, task.value(key), aggregation(task, key), values[task.name, key])
            return Scale((scales or {}).get(task.name, {}).get(metric_name(key), found))

        for task in self.scored_tasks:
            for key in task.keys:
                if key not in task.metrics:
                    task.metrics[key] = {"scale": scale(task, key).value, "aggregation": aggregation(task, key)}
                if not task.has_described(key):
                    task.metrics[key]["log_stderr"] = _log_stderr(values[task.name, key])

    def _walk(self, names: Iterable[str], depth: int = 0) -> Iterator[tuple[TaskResults, int]]:
        """Yields these tasks and all that they contain, each with the number of totals above it."""
        for task in map(self.task, names):
            yield task, depth
            yield from self._walk(task.members, depth + bool(task.keys))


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


def parse_object(text: bytes, complaint: str, remedy: str) -> dict[str, Any]:
    """Parses a JSON object. If that fails, the error has the complaint, the parser's own words, and the remedy."""
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError) as error:
        raise UserError(f"{complaint}: {error}. {remedy}") from error


def _latency(costs: Sequence[dict[str, Any]]) -> dict[str, float | None]:
    """The mean latency and the mean number of requests in flight, over the costs of several tasks."""
    if not all(cost.get("latency") for cost in costs):
        return {"latency": None, "in_flight": None}
    waited = [cost["in_flight"] * cost["seconds"] for cost in costs]  # For each task, the sum of its latencies.
    requests = sum(total / cost["latency"] for total, cost in zip(waited, costs, strict=True))
    return {"latency": sum(waited) / requests, "in_flight": sum(waited) / sum(cost["seconds"] for cost in costs)}


def _log_stderr(values: Sequence[Any]) -> float | None:
    """Each document's value is its log-likelihood, alone or paired with its number of words or bytes."""
    terms = [value if isinstance(value, list) else [value, 1] for value in values]
    are_numbers = all(len(term) == 2 and all(isinstance(part, int | float) for part in term) for term in terms)
    return ratio_stderr(np.array(terms, float)) if are_numbers else None


def _saved_fields(kind: type[Results | TaskResults]) -> list[str]:
    return [declared.name for declared in fields(kind) if declared.metadata != _UNSAVED]


def _name_a_run() -> str:
    return advice("Name the --output folder of a run", app="Name a job")


def _results_file(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(f"{path} does not exist. {_name_a_run()}.")
    if (path / RESULTS).exists():
        return path / RESULTS
    # lm-eval writes into a subfolder that is named after the model.
    found = sorted([*path.glob(lm_eval_format.RESULTS), *path.glob(f"*/{lm_eval_format.RESULTS}")])
    if not found:
        raise UserError(f"{path} holds no results.json. {_name_a_run()} that has ended.")
    if len(found) > 1:
        raise UserError(f"{path} holds several lm-eval runs. Name one of: {', '.join(map(str, found))}.")
    return found[0]


def _read_lines(file: Path) -> Iterator[dict[str, Any]]:
    """Yields nothing if the file is absent, as after a run of lm-eval without `--log_samples`."""
    if file.exists():
        with file.open("rb") as lines:
            for number, line in enumerate(lines, start=1):
                if line.strip():
                    yield parse_object(line, f"Line {number} of {file} is damaged", "Run the evaluation again.")
