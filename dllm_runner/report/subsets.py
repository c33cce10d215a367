"""Splits a score by a column of the task's documents, such as MATH's level."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.report.pairing import FORMULAS, aggregation_of
from dllm_runner.report.samples import as_text
from dllm_runner.report.statistics import grouped
from dllm_runner.results import Results, Sample, TaskResults
from dllm_runner.results.scores import is_perplexity, ratio_stderr, stderr_key

NO_VALUE = "(none)"


def find_column(tasks: Iterable[TaskResults], wanted: str) -> set[str]:
    """The names under which the tasks' documents have this column, whatever its capitals, spaces and dashes."""
    names = dict.fromkeys(name for task in tasks for sample in _samples(task).values() for name in sample["doc"])
    if not names:
        raise UserError("These runs have no samples to split. lm-eval writes them under --log_samples.")
    if not (found := {name for name in names if _simplified(name) == _simplified(wanted)}):
        hint = did_you_mean(wanted, names) or f" They have {', '.join(names)}."
        raise UserError(f"No document has the column {wanted!r}.{hint}")
    return found


def split(task: TaskResults, metric: str, names: set[str]) -> dict[str, Results]:
    """By the column's value, a run that has this task on just those documents. A group's documents are pooled.

    Returns nothing if the documents lack the column, or if the score does not follow from their values, as with BLEU.
    """
    samples = {key: own for key, own in _samples(task).items() if own["metrics"].get(metric) is not None}
    has_column = any(names & own["doc"].keys() for own in samples.values())
    if not has_column or not (aggregation := aggregation_of(task, metric)):
        return {}
    by_value = grouped((_value(own["doc"], names), (key, own)) for key, own in samples.items())
    return {value: _run_on(dict(own), task, metric, aggregation) for value, own in by_value.items()}


def _samples(task: TaskResults) -> dict[tuple[str, int], Sample]:
    documents = task.run.documents
    return {(own.name, i): sample for own in task.subtasks for i, sample in documents.get(own.name, {}).items()}


def _simplified(name: str) -> Sequence[str]:
    return name.casefold().replace("_", " ").replace("-", " ").split()


def _value(doc: dict[str, Any], names: set[str]) -> str:
    value = next((doc[name] for name in sorted(names) if name in doc), None)
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return NO_VALUE if value is None else " ".join(as_text(value).split()) or NO_VALUE


def _run_on(samples: dict[Any, Sample], whole: TaskResults, metric: str, aggregation: str) -> Results:
    formula = FORMULAS[aggregation]
    terms = np.array([formula.terms(sample["metrics"][metric]) for sample in samples.values()], float)
    error = ratio_stderr(terms) or 0.0
    task = TaskResults(whole.name, size={"original": len(terms), "effective": len(terms)})
    task.values = {metric: float(formula.finish(terms[:, 0].sum() / terms[:, 1].sum()))}
    task.higher_is_better = {metric.partition(",")[0]: whole.higher_wins(metric)}
    task.metrics = {metric: {"scale": whole.score(metric).scale, "aggregation": aggregation}}
    if is_perplexity(metric, aggregation):
        task.metrics[metric]["log_stderr"] = error
    else:  # The other formulas only scale the ratio.
        task.values[stderr_key(metric)] = abs(float(formula.finish(error)))
    run = Results(name=whole.run.name, tasks={whole.name: task})
    run.documents = {whole.name: samples}
    return run
