"""A run's scores beside those that its recipe's authors published."""

from collections.abc import Iterator

from dllm_runner.analysis.pairing import TOO_FEW
from dllm_runner.analysis.runs import Results
from dllm_runner.analysis.scores import grouped, metric_label, read_score
from dllm_runner.analysis.statistics import FEWEST_DOCUMENTS
from dllm_runner.report.layout import Block, Heading, Paragraph, Table

_NOISE = {True: "within noise", False: "beyond noise", None: "not tested"}
_OTHER_VERSION = "published for another version"


def published_blocks(results: Results) -> Iterator[Block]:
    recipe = results.get("recipe")
    if not recipe or not recipe["scores"]:
        return
    yield Heading(f"Against the recipe {recipe['name']}")
    rows = []
    for task, entry in recipe["scores"].items():
        score = read_score(results, task, entry["metric"])
        write = score.scale
        figures = write.score(entry["score"]), write.score(entry["published"]), write.change(entry["gap"])
        verdict = _OTHER_VERSION if entry.get("other_version") else _NOISE[entry["within_noise"]]
        if entry["within_noise"] and entry["gap"] and 0 < score.documents < FEWEST_DOCUMENTS:
            verdict += f", but the documents are {TOO_FEW}"
        rows.append((task, metric_label(entry["metric"]), *figures, verdict))
    lines = ["{} {}: {} against the published {} ({}, {})".format(*row) for row in rows]
    yield Table(("Task", "Metric", "This run", "Published", "Gap", "Verdict"), rows, numeric=(2, 3, 4), log_lines=lines)

    versions = grouped((entry.get("other_version"), task) for task, entry in recipe["scores"].items())
    for reason in filter(None, versions):
        yield Paragraph(f"The published score of {', '.join(versions[reason])} was {reason}.")
    tasks_of = grouped((text, task) for task, entry in recipe["scores"].items() for text in entry["deviations"])
    for deviation, tasks in tasks_of.items():
        where = "" if len(tasks) == len(recipe["scores"]) else f" in {', '.join(tasks)}"
        yield Paragraph(f"Deviation{where}: {deviation}")
    if not tasks_of and not any(versions):
        yield Paragraph("No deviation from the recipe.")
    sources = dict.fromkeys(entry["source"] for entry in recipe["scores"].values() if entry["source"])
    yield from (Paragraph(f"Source: {source}") for source in sources)
