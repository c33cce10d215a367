"""A task's chosen documents, with the requests that the model is to answer for each."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.task import Task

from dllm_runner.engine.requests import Request
from dllm_runner.options import SPECS, Options, is_approximate
from dllm_runner.results.headline import FIRST
from dllm_runner.results.journal import Label
from dllm_runner.samplers.loading import Sampler
from dllm_runner.scoring.protocol import Scorer, scorer_of


@dataclass(eq=False, slots=True)
class Document:
    task: str
    doc_id: int
    instances: list[Instance]
    requests: dict[Label, Request] = field(default_factory=dict)  # One for each instance and repeat.
    truncated: bool = False
    scored_tokens: int = 0  # Counted only for a loss task.


@dataclass(eq=False)
class PreparedTask:
    name: str
    task: Task
    options: Options  # Resolved, so they include what the model needs, the task's own settings and the defaults.
    documents: list[Document]
    total_documents: int
    settings: dict[str, Any] = field(default_factory=dict)  # The resolved settings that affect its answers.
    warnings: list[str] = field(default_factory=list)
    sampler: Sampler | None = None
    asked: Options = field(default_factory=Options)  # Only what the user and the recipe set.
    # Shortens a document's prompts until the given test passes for each of its instances.
    shorten: Callable[[Document, Callable[[Instance], bool]], None] | None = None

    @cached_property
    def scorer(self) -> Scorer:
        return scorer_of(self.task)

    @property
    def generates(self) -> bool:
        return any(instance.request_type == "generate_until" for instance in self.documents[0].instances)

    @property
    def metric_names(self) -> set[str]:
        """The values that `primary_metric` may take: each declared metric, alone or with a pipeline, and `first`."""
        metrics = self.task.aggregation()
        with_filters = (f"{metric},{name}" for metric in metrics for name in self.scorer.pipelines)
        return {FIRST, *metrics, *with_filters}

    @property
    def origins(self) -> dict[str, str]:
        """For each reported setting, who set it: the user, the recipe, the model, the task or the default."""
        return {name: self.options.set_by(name).value for name in self.reported_settings if name in SPECS}

    @property
    def reasons(self) -> dict[str, str]:
        """For each setting that was chosen for the user, the reason."""
        choices = self.options.choices
        return {name: choices[name].reason for name in self.origins if name in choices and choices[name].reason}

    @property
    def reported_settings(self) -> dict[str, Any]:
        settings = dict(self.settings)
        if settings.get("steps"):  # Every block gets the same number of steps, so the total is rounded up.
            blocks = math.ceil(settings["max_new_tokens"] / settings["block_length"])
            settings["steps"] = blocks * math.ceil(settings["steps"] / blocks)
        return settings | {
            **({"think_end_token": self.options.think_end_token} if self.options.think_end_token else {}),
            "limit": self.options.limit,
            "max_samples": self.options.max_samples,
            "output_type": self.task.OUTPUT_TYPE or self.documents[0].instances[0].request_type,
            "repeats": self.documents[0].instances[0].repeats,
            "exact": not is_approximate(self.settings),
            **self.scorer.scoring_settings,
        }
