"""A run's scores beside those that its recipe's authors published."""

from collections.abc import Iterator

from dllm_runner.analysis.runs import Results
from dllm_runner.analysis.scores import Notation, grouped, metric_label
from dllm_runner.report.layout import Block, Heading, Paragraph, Table

_NOISE = {True: "within noise", False: "beyond noise", None: "not tested"}


def published_blocks(results: Results) -> Iterator[Block]:
    recipe = results.get("recipe")
    if not recipe or not recipe["scores"]:
        return
    yield Heading(f"Against the recipe {recipe['name']}")
    rows = [
        (
            task,
            metric_label(entry["metric"]),
            (write := Notation(entry["metric"], entry["score"], entry["published"])).score(entry["score"]),
            write.score(entry["published"]),
            write.change(entry["gap"]),
            _NOISE[entry["within_noise"]],
        )
        for task, entry in recipe["scores"].items()
    ]
    lines = ["{} {}: {} against the published {} ({}, {})".format(*row) for row in rows]
    yield Table(("Task", "Metric", "This run", "Published", "Gap", "Verdict"), rows, numeric=(2, 3, 4), log_lines=lines)

    tasks_of = grouped((text, task) for task, entry in recipe["scores"].items() for text in entry["deviations"])
    for deviation, tasks in tasks_of.items():
        where = "" if len(tasks) == len(recipe["scores"]) else f" in {', '.join(tasks)}"
        yield Paragraph(f"Deviation{where}: {deviation}")
    if not tasks_of:
        yield Paragraph("No deviation from the recipe.")
    sources = dict.fromkeys(entry["source"] for entry in recipe["scores"].values() if entry["source"])
    yield from (Paragraph(f"Source: {source}") for source in sources)
