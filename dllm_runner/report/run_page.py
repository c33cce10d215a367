"""report.html: everything about one run, in one file."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dllm_runner.report import plots
from dllm_runner.report.decoding_order import order_elements
from dllm_runner.report.layout import Element, Heading, Paragraph, write_page
from dllm_runner.report.run_tables import against_published, page_table
from dllm_runner.report.sample_data import SavedReplies, packed_samples
from dllm_runner.report.samples import as_text
from dllm_runner.report.speed import timing_sentences
from dllm_runner.report.statistics import grouped
from dllm_runner.report.tables import Table
from dllm_runner.results import Results, Scale
from dllm_runner.results.folder import REPORT
from dllm_runner.wording import some_of

FIRST_WARNINGS = 6
FEWEST_TO_PLOT = 3  # Fewer scores read as well from the table.
MOST_TO_PLOT = 40

_COSTS = {
    "forward_passes": ("Forward passes", ",.0f"),
    "shared_passes": ("Shared passes", ",.0f"),
    "tokens_fed": ("Tokens fed", ",.0f"),
    "reply_tokens": ("Reply tokens", ",.0f"),
    "tokens_per_forward": ("TPF", ".2f"),
    "tokens_per_second": ("Tokens/s", ",.1f"),
    "seconds": ("Seconds", ",.1f"),
    "latency": ("Latency", ".3g"),
    "in_flight": ("In flight", ",.1f"),
}


def write_report(folder: str | os.PathLike[str], path: Path | None = None, plot_format: str | None = None) -> Path:
    """Writes the page of a run, by default into its folder. With `plot_format`, its plots are saved beside it too."""
    run = Results.load(folder)
    path = path or run.folder / REPORT
    scores = list(_scores(run, fewest_to_plot=1 if plot_format else FEWEST_TO_PLOT))
    replies = SavedReplies(run)
    order = list(order_elements(run, replies, for_print=bool(plot_format)))
    write_page(
        path,
        weights_title(*run.weights) or run.name,
        [*_status(run), *scores, *against_published(run)],
        scripts=("elements.js", "replay.js", "browser.js"),
        body="browser.html",
        sample_data=packed_samples(run, replies),
        appendix=[*order, *_cost(run), *_setup(run)],
    )
    if plot_format:
        plots.save_plots([*scores, *order], path.parent, plot_format)
    return path


def weights_title(*names: str | None) -> str:
    """Joins the names of a model and its adaptor. A Hub id stays whole, and a path is cut to its last part."""
    return " + ".join(name if name.count("/") == 1 else Path(name).name for name in names if name)


def _status(run: Results) -> Iterator[Element]:
    facts = [f"{sum(task.scored_documents for task in run.tasks_run):,} documents"]
    if run.started:
        facts += [f"started {run.started[:16].replace('T', ' at ')}", f"{run.seconds:,.0f} s"]
    yield Paragraph(" · ".join(facts))
    if run.status != "complete":
        yield Paragraph(f"This run is not complete: it {run.status}.", warning=True)
    warnings = [*(f"{task} failed: {cause}" for task, cause in run.failures.items()), *run.warnings]
    yield from (Paragraph(warning, warning=True) for warning in warnings[:FIRST_WARNINGS])
    if rest := warnings[FIRST_WARNINGS:]:
        yield Table(("Warning",), [(warning,) for warning in rest], f"{len(rest)} more warnings", folded=True)


def _scores(run: Results, fewest_to_plot: int) -> Iterator[Element]:
    if not (headlines := {task.name: task for task in run.headline_tasks}):
        return
    yield Heading("Scores")
    yield page_table(score for score in run.scores() if score.task in headlines)
    if inside_groups := [score for score in run.scores() if score.task not in headlines]:
        title = f"All {len(run.scored_tasks) - len(headlines)} subtasks and subgroups"
        yield page_table(inside_groups, title=title, folded=True)

    bars = []
    for task in headlines.values():
        score, entry = task.headline, task.published
        if score.value is not None and score.scale is Scale.SHARE:
            published = entry["published"] if entry and entry["metric"] == score.metric else None
            bars.append(plots.Bar(task.name, score.value, score.interval, published))
    if fewest_to_plot <= len(bars) <= MOST_TO_PLOT:
        key = "; ◇ published" if any(bar.published is not None for bar in bars) else ""
        yield plots.intervals(bars, "scores", f"Score in percent, with its 95% interval{key}")


def _cost(run: Results) -> Iterator[Element]:
    if not (tasks := [task for task in run.tasks_run if task.cost]):
        return
    yield Heading("Cost")
    passes, tokens, seconds = (sum(t.cost[key] for t in tasks) for key in ("forward_passes", "tokens_fed", "seconds"))
    over = f" over {tokens:,} tokens" if tokens else ""  # A backend may count only passes.
    sentence = f"{passes:,} forward passes{over}, in {seconds:,.1f} s."
    if not passes:
        sentence = f"{seconds:,.1f} s. The forward passes are unknown."
    if (replicas := run.environment.get("replicas", 1)) > 1:
        sentence += f" Seconds are summed over the {replicas} replicas, so tokens per second are those of one."
    if peak := max(task.cost.get("peak_bytes", 0) for task in tasks):
        sentence += f" The peak memory was {peak / 2**30:,.2f} GiB."
    yield Paragraph(" ".join([sentence, *timing_sentences(tasks)]))
    counted = list(dict.fromkeys(name for task in tasks for name, count in task.counts.items() if count))
    rows = [
        (
            task.name,
            *(format(task.cost[key], style) if task.cost.get(key) else "" for key, (_, style) in _COSTS.items()),
            *(str(task.counts.get(name, "")) for name in counted),
        )
        for task in tasks
    ]
    titles = [title for title, _ in _COSTS.values()] + [name.replace("_", " ").capitalize() for name in counted]
    columns = ("Task", *titles)
    folded = len(rows) > 12
    yield Table(columns, rows, "By task" if folded else "", numeric=range(1, len(columns)), folded=folded)


def _setup(run: Results) -> Iterator[Element]:
    yield Heading("Settings and environment")
    settings = {name: task.settings for name, task in run.tasks.items() if task.settings}
    given = ((name, value, task) for task in settings for name, value in settings[task].items() if value is not None)
    tasks_with = grouped(((name, _literal(value)), task) for name, value, task in given)
    rows = sorted((*key, "all" if len(tasks) == len(settings) else some_of(tasks)) for key, tasks in tasks_with.items())
    yield Table(("Setting", "Value", "Tasks"), rows)
    parts = {"Model": run.model, "Adaptor": run.adaptor, "Options": run.options, "Environment": run.environment}
    for title, facts in parts.items():
        if facts:
            listed = [(name, _literal(value)) for name, value in facts.items() if value is not None]
            yield Table(("Name", "Value"), listed, title, folded=True)


def _literal(value: Any) -> str:
    # Unwrapping a list of one stop string would hide its line breaks.
    return repr(value) if isinstance(value, list) else as_text(value)
