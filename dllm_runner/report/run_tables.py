"""One run's tables. The console, the page, the CSV files and the data frames all list the rows of `Results.scores`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dllm_runner.report.layout import Element, Heading, Paragraph
from dllm_runner.report.pairing import TOO_FEW
from dllm_runner.report.statistics import FEWEST_DOCUMENTS, grouped
from dllm_runner.report.tables import Columns, Table
from dllm_runner.results import Results, Sample, Score
from dllm_runner.results.scores import metric_label

_LONGEST_VALUE = 60
_NOISE = {True: "within noise", False: "beyond noise", None: "not tested"}

CSV_COLUMNS: Columns = {
    "task": lambda score: score.task,
    "metric": lambda score: score.metric,
    "score": lambda score: score.value,
    "stderr": lambda score: score.stderr,
    "documents": lambda score: score.documents or None,
    "notes": lambda score: ", ".join(score.marks),
    "scale": lambda score: score.scale.value,
    "aggregation": lambda score: score.aggregation,
    "low": lambda score: score.interval and score.interval.low,
    "high": lambda score: score.interval and score.interval.high,
}
_CONSOLE_COLUMNS: Columns = {
    "Task": lambda score: "  " * score.depth + score.task,
    "Metric": lambda score: score.metric.removesuffix(",none"),
    "Score": lambda score: four_decimals(score.value),
    "Std. error": lambda score: "" if score.stderr is None else four_decimals(score.stderr),
    "Documents": lambda score: str(score.documents or ""),
    "Notes": CSV_COLUMNS["notes"],
}
_PAGE_COLUMNS: Columns = {
    "Task": lambda score: score.task if score.is_primary else "",
    "Metric": lambda score: metric_label(score.metric),
    "Score": lambda score: score.scale.score(score.value),
    "": CSV_COLUMNS["notes"],
    "95% interval": lambda score: score.scale.scores(score.interval),
    "Documents": lambda score: f"{score.documents:,}",
}
_SAMPLE_COLUMNS = ("task", "doc_id", "metric", "score", "target", "extracted", "reply", "prompt")
_TAKEN_NAMES = (*_SAMPLE_COLUMNS, "run", "value")  # The last two are columns of `load_samples`.


def console_table(scores: Sequence[Score]) -> Table:
    lines = [
        f"{task}  {metric}  {value}{stderr and f' +/- {stderr}'}{notes and f' ({notes})'}"
        for task, metric, value, stderr, _, notes in Table.of(scores, _CONSOLE_COLUMNS).rows
    ]
    return Table.of(scores, _CONSOLE_COLUMNS, numeric=(2, 3, 4), log_lines=lines)


def page_table(scores: Iterable[Score], **style: Any) -> Table:
    return Table.of(scores, _PAGE_COLUMNS, numeric=(2, 4, 5), **style)


def samples_table(results: Results, samples: Iterable[Sample], *, with_documents: bool = False) -> Table:
    """A row for each sample, with its value under the task's headline metric.

    `with_documents` adds the documents' own columns. One whose name is taken gets `doc.` before it.
    """
    headlines, samples = {task.name: task.keys[0] for task in results.scored_tasks}, list(samples)
    own = list(dict.fromkeys(name for sample in samples for name in sample["doc"])) if with_documents else []
    titles = [f"doc.{name}" if name in _TAKEN_NAMES or name.startswith("doc.") else name for name in own]

    def row(sample: Sample) -> tuple[Any, ...]:
        metric, replies = headlines.get(sample["task"], ""), sample["replies"]
        return (
            *(sample["task"], sample["doc_id"], metric, sample["metrics"].get(metric), sample["target"]),
            sample["extracted"].get(metric.rpartition(",")[2]),
            replies[0] if len(replies) == 1 else replies,
            sample["prompt"],
            *map(sample["doc"].get, own),
        )

    return Table([*_SAMPLE_COLUMNS, *titles], list(map(row, samples)))


def against_published(results: Results) -> Iterator[Element]:
    """The run's scores beside those that its recipe's authors published, and how the run departed from the recipe."""
    if not results.recipe or not (entries := results.recipe["scores"]):
        return
    yield Heading(f"Against the recipe {results.recipe['name']}")
    rows = []
    for task, entry in entries.items():
        score = results.tasks[task].score(entry["metric"])
        scale = score.scale
        figures = scale.score(entry["score"]), scale.score(entry["published"]), scale.change(entry["gap"])
        verdict = "published for another version" if entry.get("other_version") else _NOISE[entry["within_noise"]]
        if entry["within_noise"] and entry["gap"] and 0 < score.documents < FEWEST_DOCUMENTS:
            verdict += f", but the documents are {TOO_FEW}"
        rows.append((task, metric_label(entry["metric"]), *figures, verdict))
    lines = ["{} {}: {} against the published {} ({}, {})".format(*row) for row in rows]
    yield Table(("Task", "Metric", "This run", "Published", "Gap", "Verdict"), rows, numeric=(2, 3, 4), log_lines=lines)

    versions = grouped((entry.get("other_version"), task) for task, entry in entries.items())
    for reason in filter(None, versions):
        yield Paragraph(f"The published score of {', '.join(versions[reason])} was {reason}.")
    deviations = grouped((text, task) for task, entry in entries.items() for text in entry["deviations"])
    for deviation, tasks in deviations.items():
        where = "" if len(tasks) == len(entries) else f" in {', '.join(tasks)}"
        yield Paragraph(f"Deviation{where}: {deviation}")
    if not deviations and not any(versions):
        yield Paragraph("No deviation from the recipe.")
    sources = dict.fromkeys(entry["source"] for entry in entries.values() if entry["source"])
    yield from (Paragraph(f"Source: {source}") for source in sources)


def four_decimals(value: Any) -> str:
    """A score as the console shows it. A document's value may also be a list or a text."""
    if not isinstance(value, int | float):
        return "n/a" if value is None else str(value)[:_LONGEST_VALUE]
    return f"{value:.4f}" if abs(value) < 1e6 else f"{value:.4g}"
