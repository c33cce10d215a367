"""report.html: everything about one run, in one file."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dllm_runner.analysis.runs import Results, read_run
from dllm_runner.analysis.samples import as_text
from dllm_runner.analysis.scales import Scale
from dllm_runner.analysis.scores import grouped, headline_tasks, metric_label, scores_of, some_of
from dllm_runner.report import plots
from dllm_runner.report.layout import Block, Heading, Paragraph, Table
from dllm_runner.report.pages import write_page
from dllm_runner.report.published import published_blocks
from dllm_runner.report.sample_data import packed_samples

REPORT = "report.html"
FIRST_WARNINGS = 6
FEWEST_TO_PLOT = 3  # Fewer scores read as well from the table.
MOST_TO_PLOT = 40

_COSTS = {
    "forward_passes": ("Forward passes", ",d"),
    "shared_passes": ("Shared passes", ",d"),
    "tokens_fed": ("Tokens fed", ",d"),
    "reply_tokens": ("Reply tokens", ",d"),
    "tokens_per_forward": ("TPF", ".2f"),
    "tokens_per_second": ("Tokens/s", ",.1f"),
    "seconds": ("Seconds", ",.1f"),
}


def write_report(folder: str | os.PathLike[str], path: Path | None = None, plot_format: str | None = None) -> Path:
    """Writes the page of a run, by default into its folder. With `plot_format`, its plot is saved beside it too."""
    run = read_run(folder)
    path = path or run.folder / REPORT
    names = [(run.results.get(part) or {}).get("name") for part in ("model", "adaptor")]
    scores = list(_scores(run.results, fewest_to_plot=1 if plot_format else FEWEST_TO_PLOT))
    write_page(
        path,
        "page.html",
        scripts=("elements.js", "replay.js", "browser.js"),
        title=" + ".join(_short(name) for name in names if name) or run.name,
        blocks=[*_status(run.results), *scores, *published_blocks(run.results)],
        body="browser.html",
        sample_data=packed_samples(run),
        appendix=[*_cost(run.results), *_setup(run.results)],
    )
    if plot_format:
        plots.save_plots(scores, path.parent, plot_format)
    return path


def _short(name: str) -> str:
    return Path(name).name if name.count("/") != 1 else name


def _status(results: Results) -> Iterator[Block]:
    documents = sum(size["effective"] for size in results.get("n-samples", {}).values())
    facts = [f"{documents:,} documents"]
    if "started" in results:
        facts += [f"started {results['started'][:16].replace('T', ' at ')}", f"{results['seconds']:,.0f} s"]
    yield Paragraph(" · ".join(facts))
    if results["status"] != "complete":
        yield Paragraph(f"This run is not complete: it {results['status']}.", warning=True)
    warnings = [f"{task} failed: {cause}" for task, cause in results.get("failures", {}).items()]
    warnings += results.get("warnings", ())
    yield from (Paragraph(warning, warning=True) for warning in warnings[:FIRST_WARNINGS])
    if rest := warnings[FIRST_WARNINGS:]:
        yield Table(("Warning",), [(warning,) for warning in rest], f"{len(rest)} more warnings", folded=True)


def _scores(results: Results, fewest_to_plot: int) -> Iterator[Block]:
    headlines = headline_tasks(results)
    if not headlines:
        return
    yield Heading("Scores")
    yield _score_table(results, headlines)
    if parts := [task for task in results["results"] if task not in headlines and scores_of(results, task)]:
        yield _score_table(results, parts, title=f"All {len(parts)} subtasks and subgroups", folded=True)

    published = (results.get("recipe") or {}).get("scores", {})
    bars = []
    for task in headlines:
        score = scores_of(results, task)[0]
        if score.value is not None and score.scale is Scale.SHARE:
            entry = published.get(task, {})
            theirs = entry["published"] if entry.get("metric") == score.metric else None
            bars.append(plots.Bar(task, score.value, score.interval, theirs))
    if fewest_to_plot <= len(bars) <= MOST_TO_PLOT:
        key = "; ◇ published" if any(bar.published is not None for bar in bars) else ""
        yield plots.intervals(bars, "scores", f"Score in percent, with its 95% interval{key}")


def _score_table(results: Results, tasks: list[str], **style: Any) -> Table:
    rows = []
    for task in tasks:
        for position, score in enumerate(scores_of(results, task)):
            write = score.scale
            figures = write.score(score.value), ", ".join(score.marks), write.scores(score.interval)
            rows.append(("" if position else task, metric_label(score.metric), *figures, f"{score.documents:,}"))
    return Table(("Task", "Metric", "Score", "", "95% interval", "Documents"), rows, numeric=(2, 4, 5), **style)


def _cost(results: Results) -> Iterator[Block]:
    if not (costs := results.get("cost")):
        return
    yield Heading("Cost")
    total = {key: sum(cost[key] for cost in costs.values()) for key in ("forward_passes", "tokens_fed", "seconds")}
    sentence = "{forward_passes:,} forward passes over {tokens_fed:,} tokens, in {seconds:,.1f} s.".format(**total)
    if not total["forward_passes"]:
        sentence = f"{total['seconds']:,.1f} s. The forward passes are unknown."
    if (replicas := results.get("environment", {}).get("replicas", 1)) > 1:
        sentence += f" Seconds are summed over the {replicas} replicas, so tokens per second are those of one."
    yield Paragraph(sentence)
    counts = results.get("counts", {})
    counted = list(dict.fromkeys(name for task in counts.values() for name, count in task.items() if count))
    rows = [
        (
            task,
            *(format(cost[key], style) if cost.get(key) else "" for key, (_, style) in _COSTS.items()),
            *(str(counts.get(task, {}).get(name, "")) for name in counted),
        )
        for task, cost in costs.items()
    ]
    titles = [title for title, _ in _COSTS.values()] + [name.replace("_", " ").capitalize() for name in counted]
    columns = ("Task", *titles)
    folded = len(rows) > 12
    yield Table(columns, rows, "By task" if folded else "", numeric=range(1, len(columns)), folded=folded)


def _setup(results: Results) -> Iterator[Block]:
    yield Heading("Settings and environment")
    settings = results.get("settings", {})
    given = ((name, value, task) for task in settings for name, value in settings[task].items() if value is not None)
    tasks_with = grouped(((name, _literal(value)), task) for name, value, task in given)
    rows = sorted((*key, "all" if len(tasks) == len(settings) else some_of(tasks)) for key, tasks in tasks_with.items())
    yield Table(("Setting", "Value", "Tasks"), rows)
    for part in ("model", "adaptor", "options", "environment"):
        if facts := results.get(part):
            listed = [(name, _literal(value)) for name, value in facts.items() if value is not None]
            yield Table(("Name", "Value"), listed, part.capitalize(), folded=True)


def _literal(value: Any) -> str:
    # Unwrapping a list of one stop string would hide its line breaks.
    return repr(value) if isinstance(value, list) else as_text(value)
