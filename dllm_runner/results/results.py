"""A run's results: what results.json holds, and how the run's tasks add up.

To store something new, add a field to `Results` or to `TaskResults`. The field is saved and loaded under its name, and
results from earlier releases get the field's default. run/finish.py fills in `Results`, and run/summary.py fills in
`TaskResults`.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from dllm_runner.atomic import replacing
from dllm_runner.errors import UserError
from dllm_runner.options import DEFAULTS_VERSION
from dllm_runner.results import lm_eval_format, upgrade
from dllm_runner.results.files import RESULTS, SAMPLES, find_results_file, name_a_run, parse_object, read_lines
from dllm_runner.results.headline import choose_headline
from dllm_runner.results.scores import (
    Scale,
    Score,
    metric_name,
    ratio_stderr,
    scale_of,
)
from dllm_runner.results.task_results import UNSAVED, AgainstPublished, TaskResults

Sample = dict[str, Any]  # A line of samples.jsonl.
ByMetric = Mapping[str, Mapping[str, str]]  # By task, then by a metric's name without its filter.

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


class AgainstRecipe(TypedDict):
    name: str
    scores: dict[str, AgainstPublished]


@dataclass
class Results:
    """One run, of ours or of lm-eval's. `dataclasses.replace` gives a copy whose tasks are its own."""

    format_version: int | None = upgrade.FORMAT_VERSION  # None for a run of lm-eval.
    status: str = "complete"  # Or "stopped", or "failed".
    tasks: dict[str, TaskResults] = field(default_factory=dict, metadata=UNSAVED)  # Groups come first.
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

    name: str = field(default="", metadata=UNSAVED)  # What a table or a comparison calls the run.
    varied: dict[str, str] = field(default_factory=dict, metadata=UNSAVED)  # If opened through its sweep: its setting.
    file: Path = field(default=Path(RESULTS), metadata=UNSAVED)  # The file that it was read from.
    lm_eval_samples: dict[str, Path] = field(default_factory=dict, metadata=UNSAVED)  # By task, lm-eval's file.

    def __post_init__(self) -> None:
        tasks, self.tasks = self.tasks, {}
        for task in tasks.values():
            self.add(replace(task))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Results":
        """Opens a run folder, lm-eval's `--output_path`, or the results file inside either. No file is changed."""
        path = Path(path).expanduser().resolve()
        file = find_results_file(path)
        saved = parse_object(file.read_bytes(), f"{file} is not a results file", f"{name_a_run()}.")
        if "format_version" not in saved and saved.keys() >= {"configs", "results"}:
            return cls._from_lm_eval(saved, file, name=file.parent.name if path == file else path.name)
        upgrade.check_version(saved.get("format_version"), file)
        if not isinstance(saved.get("results"), dict):
            raise UserError(f"{file} holds no scores. {name_a_run()}.")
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
            yield from read_lines(self.folder / SAMPLES)
        for task, file in self.lm_eval_samples.items():
            yield from lm_eval_format.convert_samples(task, read_lines(file))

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


def _log_stderr(values: Sequence[Any]) -> float | None:
    """Each document's value is its log-likelihood, alone or paired with its number of words or bytes."""
    terms = [value if isinstance(value, list) else [value, 1] for value in values]
    are_numbers = all(len(term) == 2 and all(isinstance(part, int | float) for part in term) for term in terms)
    return ratio_stderr(np.array(terms, float)) if are_numbers else None


def _saved_fields(kind: type[Results | TaskResults]) -> list[str]:
    return [declared.name for declared in fields(kind) if declared.metadata != UNSAVED]
