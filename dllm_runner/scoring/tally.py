"""A task's scored documents so far, and lm-eval's aggregation of them."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.api import metrics

from dllm_runner.errors import TaskError
from dllm_runner.lm_eval_internals import aggregate
from dllm_runner.results.answers import Cost
from dllm_runner.results.headline import choose_headline
from dllm_runner.results.scores import ratio_stderr
from dllm_runner.scoring.diagnosis import Diagnosis
from dllm_runner.scoring.documents import PreparedTask
from dllm_runner.scoring.loss import ratio_of_sums
from dllm_runner.scoring.mismatch import mismatch_warning
from dllm_runner.scoring.scorer import ScoredDocument
from dllm_runner.scoring.standard_errors import quick_standard_errors
from dllm_runner.wording import run_again

_FROM_LIKELIHOODS = (metrics.perplexity, metrics.weighted_perplexity, metrics.bits_per_byte, ratio_of_sums)
# lm-eval resamples 100,000 times for a standard error that has no formula, which takes minutes on a large task.
# 1,000 resamples already give it to about 2%.
_MOST_RESAMPLES, _FEWEST_RESAMPLES, _RESAMPLED_VALUES = 100_000, 1_000, 20_000_000


class Tally:
    def __init__(self, prepared: PreparedTask) -> None:
        self.prepared = prepared
        self.scored: list[ScoredDocument] = []
        self._refused: dict[int, str] = {}  # The server's reason for each document that it refused, by doc_id.
        self._lowered_limits: list[int] = []  # The max_new_tokens of each reply that a server had less room for.
        self.diagnosis = Diagnosis(prepared.name, prepared.scorer.is_finished, prepared.options.think_end_token)
        self.keys: list[str] = []  # The names of its scores, such as "acc,none", in the order of the task's metrics.
        self.primary = ""
        self.running_score: float | None = None
        self._primary_values: list[Any] = []
        self._next_estimate = 1

    @property
    def complete(self) -> bool:
        """Whether every document has been scored, or else refused by the server."""
        return len(self.scored) + len(self._refused) == len(self.prepared.documents)

    @property
    def benchmark(self) -> str:
        """The names of the task and its data set. The second identifies a renamed copy of a benchmark."""
        return f"{self.prepared.name} {Path(self.prepared.task.get_config('dataset_path') or '').name}"

    @property
    def bounds(self) -> dict[str, str]:
        """The metrics that are only bounds.

        A diffusion model's likelihood is a lower bound, so the loss and the perplexity are upper bounds.
        """
        if self.prepared.settings.get("exact_likelihood"):
            return {}
        aggregations = self.prepared.task.aggregation()
        return {name: "upper bound" for name, how in aggregations.items() if how in _FROM_LIKELIHOODS}

    @property
    def counts(self) -> dict[str, int]:
        counts = {"truncated_prompts": sum(scored.document.truncated for scored in self.scored)}
        of_a_server = {"refused_documents": len(self._refused), "shortened": len(self._lowered_limits)}
        counts |= {name: count for name, count in of_a_server.items() if count}
        return counts | (self.diagnosis.counts if self.prepared.generates else {})

    @property
    def cost(self) -> dict[str, Any]:
        total = Cost()
        for answer in (answer for scored in self.in_order() for answer in scored.answers):
            total.add(answer.cost)
        return total.to_result(of_replies=self.prepared.generates)

    def add(self, scored: ScoredDocument) -> None:
        self.scored.append(scored)
        if not self.primary:
            declared = list(self.prepared.task.aggregation())
            pairs = [*scored.values, *self.prepared.scorer.optional_values]
            pairs.sort(key=lambda pair: declared.index(pair[0]) if pair[0] in declared else len(declared))
            self.keys = list(dict.fromkeys(map(",".join, pairs)))
            self.primary = choose_headline(self.keys, [self.benchmark], self.prepared.options.primary_metric) or ""
        metric, _, filter_name = self.primary.rpartition(",")
        self.diagnosis.add(scored.sample, filter_name)
        if (metric, filter_name) in scored.values:
            self._update_running_score(metric, scored.values[metric, filter_name])
        for answer in scored.answers:
            if answer.sent_instead:
                self._record_what_ran(answer.sent_instead)
        if self.complete:
            self._conclude()

    def leave_out(self, doc_id: int, rejection: str) -> None:
        """Counts a document that the server refused. Raises TaskError once it has refused most of them."""
        self._refused[doc_id] = rejection
        if 2 * len(self._refused) > len(self.prepared.documents):
            raise TaskError(
                f"The server refused most of the task's documents, such as document {doc_id}: {rejection}. "
                f"Correct that, and {run_again()}."
            )
        if self.complete:
            self._conclude()

    def in_order(self) -> list[ScoredDocument]:
        return sorted(self.scored, key=lambda scored: scored.document.doc_id)

    def aggregate(self) -> dict[str, Any]:
        """The task's entry in `results`, as lm-eval makes it."""
        values = defaultdict(list)
        for scored in self.in_order():
            for key, value in scored.values.items():
                values[key].append(value)
        resamples = min(max(_RESAMPLED_VALUES // len(self.scored), _FEWEST_RESAMPLES), _MOST_RESAMPLES)
        task, name = self.prepared.task, self.prepared.name
        with quick_standard_errors():
            scores, length = aggregate(task, values, resamples)
        for (metric, pipeline), pairs in values.items():
            if task.aggregation().get(metric) is ratio_of_sums:
                scores[f"{metric}_stderr,{pipeline}"] = ratio_stderr(np.array(pairs, float)) or "N/A"
        for key in self.prepared.scorer.optional_values:
            scores.setdefault(",".join(key), math.nan)
        return {"name": name, "alias": task.get_config("task_alias") or name, "sample_len": length, **scores}

    def _record_what_ran(self, sent_instead: dict[str, Any]) -> None:
        """Corrects the settings that the results report. The journal keeps the planned ones, so the run resumes."""
        changes, settings = dict(sent_instead), self.prepared.settings
        if limit := changes.pop("max_new_tokens", None):
            self._lowered_limits.append(limit)
        if changes:
            settings["refused_fields"] = sorted({*settings.get("refused_fields", ()), *changes})
            settings |= {name: None for name in ("temperature", "top_p", "top_k") if name in changes}
        if dropped := [name for name, new_name in changes.items() if not new_name and name != "stop"]:
            warning = f"the server refuses the request's {', '.join(dropped)}, so its own defaults applied instead."
            self.diagnosis.note(warning, warning)

    def _conclude(self) -> None:
        """Adds the warnings that need every document."""
        prepared, limits = self.prepared, self._lowered_limits
        if prepared.generates and prepared.task.higher_is_better().get(self.primary.rpartition(",")[0]):
            self.diagnosis.note("mismatch", mismatch_warning([done.sample for done in self.in_order()], self.primary))
        if self._refused:
            first = min(self._refused)
            self.diagnosis.note(
                "refused_documents",
                f"the server refused {len(self._refused)} of {len(prepared.documents)} documents, which are left out "
                f"of the score. Document {first}: {self._refused[first]}. To ask for them again, {run_again()}.",
            )
        if limits:
            self.diagnosis.note(
                "shortened",
                f"the server had no room for the whole of max_new_tokens, so {len(limits)} replies had a lower limit. "
                f"The lowest was {min(limits):,} tokens.",
            )
            if len(limits) == self.diagnosis.counts["replies"]:
                prepared.settings["max_new_tokens"] = max(limits)

    def _update_running_score(self, metric: str, value: Any) -> None:
        aggregation = self.prepared.task.aggregation().get(metric, metrics.mean)
        self._primary_values.append(value)
        count = len(self._primary_values)
        if aggregation in (metrics.mean, *_FROM_LIKELIHOODS) and (count >= self._next_estimate or self.complete):
            self._next_estimate = count + count // 50 + 1  # Each estimate reads every value, so space them out.
            self.running_score = float(aggregation(self._primary_values))
