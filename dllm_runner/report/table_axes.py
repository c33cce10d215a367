"""Which rows and columns a table of scores has."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from dllm_runner.analysis.run_sets import by_seed
from dllm_runner.analysis.runs import Results, Run
from dllm_runner.analysis.scales import Scale
from dllm_runner.analysis.scores import grouped, headline_tasks, higher_is_better, metric_label, metrics_of, read_score
from dllm_runner.errors import UserError, did_you_mean


@dataclass(frozen=True)
class Column:
    title: str
    task: str = ""  # Empty for the mean and the costs.
    metric: str = ""
    scale: Scale = Scale.NUMBER
    higher_wins: bool | None = None
    style: str = ""  # The format of a cost.

    def figure(self, value: float) -> str:
        return format(value, self.style) if self.style else self.scale.figure(value)


class PublishedScore(NamedTuple):
    task: str
    metric: str | None  # With or without its filter.
    figure: float
    as_in_recipe: bool  # Rather than on the scale of results.json.
    caveat: str | None


def name_rows(runs: Sequence[Run], names: Sequence[str]) -> dict[str, list[Run]]:
    """`names` has one for each row, or one for each run. Runs of the same name share a row."""
    rows = by_seed(runs)
    if not names:
        return rows
    if len(names) == 1 < len(rows):
        names = [name.strip() for name in names[0].split(",")]
    if len(names) not in (len(runs), len(rows)):
        either = f", or one for each of the {len(runs)} runs" * (len(runs) > len(rows))
        raise UserError(
            f"--names has {len(names)}, and needs one for each of the {len(rows)} rows ({'; '.join(rows)}){either}."
        )
    members = [[run] for run in runs] if len(names) == len(runs) else rows.values()
    return grouped((name, run) for name, group in zip(names, members, strict=True) for run in group)


def led_by_published(run: Run, scores: Iterable[PublishedScore]) -> Run:
    """The run with a recipe's metrics as its headlines, so that the columns can hold the published scores."""
    headlines = {score.task: key for score in scores if (key := published_key(run.results, score))}
    return replace(run, results=run.results | {"primary_metrics": run.results.get("primary_metrics", {}) | headlines})


def published_key(results: Results, score: PublishedScore) -> str | None:
    """The run's score that a published one stands beside. A metric without a filter is the task's own."""
    keys = results["results"].get(score.task, ())
    return next((key for key in keys if "," in key and score.metric in (key, key.partition(",")[0])), None)


def choose_columns(runs: Sequence[Run], wanted: Sequence[str]) -> list[Column]:
    """Each of `wanted` is TASK, TASK:METRIC or either with =TITLE. By default, each headline task."""
    words = [part.strip() for word in wanted for part in ([word] if ":" in word or "=" in word else word.split(","))]
    if words:
        columns = [_asked_column(runs, word) for word in words]
    else:
        tasks = dict.fromkeys(task for run in runs for task in headline_tasks(run.results))
        columns = [column for task in tasks for column in _headline_columns(runs, task)]
    if not columns:
        raise UserError(f"{', '.join(run.name for run in runs)}: no task has a score. Finish a run first.")
    columns = list(dict.fromkeys(columns))
    titles = Counter(column.title for column in columns)
    return [replace(c, title=f"{c.title} ({metric_label(c.metric)})") if titles[c.title] > 1 else c for c in columns]


def _headline_columns(runs: Sequence[Run], task: str) -> list[Column]:
    """One metric that every run has, so that a column never mixes two. Failing that, each run's own."""
    offered = [own for run in runs if (own := _scored(run, task))]
    common = [metric for own in offered for metric in own if all(metric in other for other in offered)]
    return [_column(runs, task, metric) for metric in common[:1] or [own[0] for own in offered]]


def _asked_column(runs: Sequence[Run], word: str) -> Column:
    name, _, title = word.partition("=")
    task, _, wanted = name.partition(":")
    metrics = list(dict.fromkeys(metric for run in runs for metric in _scored(run, task)))
    if not metrics:
        known = list(dict.fromkeys(task for run in runs for task in headline_tasks(run.results)))
        advice = did_you_mean(task, known) or f" They have {', '.join(known) or 'none'}."
        raise UserError(f"No run has a score for {task!r}.{advice}")
    matching = [metric for metric in metrics if wanted in (metric, *metric.split(","))]
    if wanted and not matching:
        raise UserError(f"{task} has no metric {wanted!r}. Choose from: {'; '.join(metrics)}.")
    column = _column(runs, task, matching[0]) if wanted else _headline_columns(runs, task)[0]
    return replace(column, title=title or task)


def _scored(run: Run, task: str) -> list[str]:
    return [key for key in metrics_of(run.results, task) if read_score(run.results, task, key).value is not None]


def _column(runs: Sequence[Run], task: str, metric: str) -> Column:
    having = [run.results for run in runs if metric in _scored(run, task)]
    scale = Scale.common(read_score(results, task, metric).scale for results in having)
    return Column(task, task, metric, scale, higher_is_better(having[0], task, metric))


def published_in(runs: Sequence[Run]) -> dict[str, list[PublishedScore]]:
    """By recipe, the published scores that the runs were set against."""
    recipes = [recipe for run in runs if (recipe := run.results.get("recipe"))]
    names = recipe_titles([recipe["name"] for recipe in recipes])
    return grouped(
        (
            names[recipe["name"]],
            PublishedScore(task, score["metric"], score["published"], False, score.get("other_version")),
        )
        for recipe in recipes
        for task, score in recipe["scores"].items()
    )


def recipe_titles(names: Sequence[str]) -> dict[str, str]:
    """A file without its folder and ending, unless two would look alike."""
    short = {name: Path(name).name.removesuffix(".yaml") for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in names}
