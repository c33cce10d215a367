"""A run's results in the shapes that the app shows: a job's scores under their full labels, and two tables."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from dllm_runner.analysis.runs import Results, Run, Sample
from dllm_runner.analysis.scores import Score, headline_tasks, metric_label, metrics_of, read_score

SCORE_COLUMNS = ("metric", "score", "stderr")
DETAIL_COLUMNS = ("test_case_id", "metric_name", "score", "input", "output", "expected_output", "model")
CELL_LENGTH = 400  # The viewers load a whole table at once, and fail on a very long cell.


def row_scores(runs: Sequence[Run]) -> dict[str, float]:
    """Every task's headline first. A group shows only its total, and a score that is not a number is left out."""
    scores = [(run, score) for run in runs for score in headlines(run.results)]
    if not runs[0].name:  # A sweep's row is long enough without.
        scores += [(run, score) for run in runs for score in other_metrics(run.results)]
    return {label(run, score): score.value for run, score in scores if score.value is not None}


def score_rows(run: Run) -> Iterator[tuple[Any, ...]]:
    for score in every_score(run.results):
        if score.value is not None:
            yield label(run, score), score.value, score.stderr


def detail_rows(run: Run) -> Iterator[tuple[Any, ...]]:
    """A row for each document and metric. The app's Compare averages them, so each average must be the true score.

    A metric that is not a mean over documents, such as perplexity, therefore gets one row for its whole task.
    """
    values: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for sample in run.samples():
        for metric in metrics_of(run.results, sample["task"]):
            values[sample["task"], metric].append(sample["metrics"].get(metric))

    means: dict[str, dict[str, str]] = defaultdict(dict)
    for (task, metric), parts in values.items():
        score = read_score(run.results, task, metric)
        if _is_mean_of(parts, score.value):
            means[task][metric] = label(run, score)
        elif score.value is not None:
            yield task, label(run, score), score.value, "", "", ""

    setting = _setting(run)  # The viewer merges rows that share an id.
    for sample in run.samples():
        texts = _texts(sample)
        for metric, name in means[sample["task"]].items():
            yield f"{sample['task']}/{sample['doc_id']}{setting}", name, float(sample["metrics"][metric]), *texts


def headlines(results: Results) -> list[Score]:
    return [read_score(results, task, metrics_of(results, task)[0]) for task in headline_tasks(results)]


def other_metrics(results: Results) -> list[Score]:
    return [read_score(results, task, key) for task in headline_tasks(results) for key in metrics_of(results, task)[1:]]


def every_score(results: Results) -> list[Score]:
    """The scores of the job's row, then those inside its groups."""
    every = (read_score(results, task, metric) for task in results["results"] for metric in metrics_of(results, task))
    return list(dict.fromkeys([*headlines(results), *other_metrics(results), *every]))


def by_task(scores: list[tuple[Run, Score]]) -> list[tuple[Run, Score]]:
    """In their order, but with a task's scores together."""
    tasks = [score.task for _, score in scores]
    return sorted(scores, key=lambda item: tasks.index(item[1].task))


def label(run: Run, score: Score) -> str:
    """The app shows nothing but a label and a number, so the label carries every caveat."""
    return f"{score.task}/{metric_label(score.metric)}{_setting(run)}{_caveats(run, score)}"


def _setting(run: Run) -> str:
    return f" at {run.name}" if run.name else ""


def _caveats(run: Run, score: Score) -> str:
    status = run.results["status"]
    marks = score.marks if status == "complete" else (f"{status} run", *score.marks)
    return f" ({', '.join(marks)})" if marks else ""


def _is_mean_of(parts: list[Any], value: float | None) -> bool:
    numbers = all(isinstance(part, int | float) for part in parts)
    return value is not None and numbers and math.isclose(fmean(parts), value, abs_tol=1e-9)


def _texts(sample: Sample) -> tuple[str, str, str]:
    """The end of the prompt, where the question is; the reply or the likeliest choice; and the target."""
    prompt, reply, target = sample["prompt"], sample["replies"][0], sample["target"]
    choices, likeliest = sample.get("choices") or [], next(iter(sample["extracted"].values()), None)
    if len(choices) > 1 and isinstance(likeliest, int):
        options = choices if len(set(choices)) > 1 else sample.get("contexts", choices)
        reply = options[likeliest]
        target = options[target] if isinstance(target, int) and 0 <= target < len(options) else target
    prompt = prompt if len(prompt) <= CELL_LENGTH else "…" + prompt[-CELL_LENGTH:]
    return _one_line(prompt), _shorten(str(reply)), _shorten(str(target))


def _shorten(text: str) -> str:
    return _one_line(text if len(text) <= CELL_LENGTH else text[:CELL_LENGTH] + "…")


def _one_line(text: str) -> str:
    """The viewers drop line breaks, which would run words together."""
    return " ↵ ".join(text.strip().splitlines())
