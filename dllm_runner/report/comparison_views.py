"""A comparison in words and tables."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dllm_runner.analysis.samples import as_text
from dllm_runner.analysis.scales import Scale
from dllm_runner.analysis.scores import grouped, metric_label, some_of
from dllm_runner.report import plots
from dllm_runner.report.layout import Block, Heading, Paragraph, Table, to_lines
from dllm_runner.report.pages import write_page

FIRST_FLIPS = 10
MOST_FLIPS = 2000  # More rows would make the page slow. The JSON has them all.

_COSTS = {
    "passes_per_request": ("passes per request", ",.1f"),
    "tokens_per_forward": ("TPF", ".2f"),
    "seconds_per_request": ("seconds per request", ".3g"),
}
_VERDICTS = {
    "identical": "{other} and {baseline} score the same on every document",
    "within noise": "{other} is within noise of {baseline}",
    "not tested": "{other} against {baseline} cannot be tested",
}


def verdict_lines(comparison: dict[str, Any]) -> list[str]:
    """For a log: a sentence for each headline score, then the warnings."""
    return [line for pair in comparison["comparisons"] for line in to_lines(_conclusions(pair))]


def write_comparison_page(comparison: dict[str, Any], path: Path) -> None:
    title = " vs ".join(run["name"] for run in comparison["runs"])
    write_page(path, "page.html", title=title, blocks=comparison_blocks(comparison, plot=True))


def comparison_blocks(comparison: dict[str, Any], *, plot: bool = False) -> Iterator[Block]:
    runs = [[run["name"], run["model"] or "", run["adaptor"] or ""] for run in comparison["runs"]]
    yield Table(("Run", "Model", "Adaptor"), runs)
    for pair in comparison["comparisons"]:
        yield Heading(f"{pair['other']} against {pair['baseline']}")
        yield from _conclusions(pair)
        headlines = [score for score in pair["scores"] if score["headline"]]
        shares = [score for score in headlines if score["interval"] and score["scale"] == Scale.SHARE]
        if plot and shares:
            bars = [
                plots.Bar(f"{score['task']} · {metric_label(score['metric'])}", score["difference"], score["interval"])
                for score in shares
            ]
            name = f"{pair['other']}-against-{pair['baseline']}"
            yield plots.intervals(bars, name, "Difference in points, with its 95% interval", around_zero=True)
        yield _score_table(pair, headlines)
        if parts := [score for score in pair["scores"] if not score["headline"]]:
            yield _score_table(pair, parts, title="Each subtask; expect 1 in 20 to differ by chance", folded=True)
        yield _settings_block(pair)
        yield from _flip_tables(pair)


def _conclusions(pair: dict[str, Any]) -> Iterator[Paragraph]:
    for score in pair["scores"]:
        if not (score["headline"] and score["primary"]):
            continue
        metric, write = score["metric"], Scale(score["scale"])
        claim = _VERDICTS.get(score["verdict"], "{other} is {verdict} than {baseline}")
        facts = [f"{write.score(score['other'])} against {write.score(score['baseline'])}"]
        if score["interval"] and score["verdict"] != "identical":
            facts.append(f"95% interval of the difference {write.changes(score['interval'])}")
        facts += [f"{score['documents']:,} documents" if score["documents"] else "unpaired", *score["marks"]]
        if all(score["cost"].values()):
            facts += [f"{name} {other} against {baseline}" for name, baseline, other, _ in _cost_rows(score)]
        claim = claim.format(other=pair["other"], baseline=pair["baseline"], verdict=score["verdict"])
        yield Paragraph(f"{score['task']} ({metric_label(metric)}): {claim}: {'; '.join(facts)}.")
    yield from (Paragraph(warning, warning=True) for warning in pair["warnings"])


def _score_table(pair: dict[str, Any], scores: list[dict[str, Any]], **style: Any) -> Table:
    rows: list[tuple[str, ...]] = []
    for task, own in grouped((score["task"], score) for score in scores).items():
        for score in own:
            write = Scale(score["scale"])
            figures = write.score(score["baseline"]), write.score(score["other"]), write.change(score["difference"])
            verdict = score["verdict"] + ("" if score["documents"] else " (unpaired)")
            name = task if score["primary"] else ""
            rows.append((name, metric_label(score["metric"]), *figures, write.changes(score["interval"]), verdict))
        rows += [("", *cells, "", "") for cells in _cost_rows(own[0])]
    columns = ("Task", "Metric", pair["baseline"], pair["other"], "Change", "95% interval", "Verdict")
    return Table(columns, rows, numeric=(2, 3, 4, 5), **style)


def _cost_rows(score: dict[str, Any]) -> Iterator[tuple[str, str, str, str]]:
    """Each measure's name, its figure in the two runs, and their ratio."""
    for key, (name, style) in _COSTS.items():
        baseline, other = ((score["cost"][side] or {}).get(key) for side in ("baseline", "other"))
        if baseline is not None or other is not None:
            before, after = ("n/a" if value is None else format(value, style) for value in (baseline, other))
            yield name, before, after, f"{other / baseline:.2f}x" if baseline and other is not None else ""


def _settings_block(pair: dict[str, Any]) -> Block:
    rows = [
        (change["name"], _value(change["baseline"]), _value(change["other"]), some_of(change["tasks"]))
        for change in pair["settings"]
    ]
    if not rows:
        return Paragraph("No setting differs.")
    return Table(("Setting", pair["baseline"], pair["other"], "Tasks"), rows, "Settings that differ")


def _value(value: Any) -> str:
    return "none" if value is None else as_text(value)


def _flip_tables(pair: dict[str, Any]) -> Iterator[Table]:
    rows = [
        (f"{flip['task']} {flip['doc_id']}", flip["change"], flip["question"], flip["baseline"], flip["other"])
        for flip in pair["flips"]
    ]
    if not rows:
        return
    gained = sum(flip["change"] == "gained" for flip in pair["flips"])
    title = f"Documents that flipped: {gained:,} gained, {len(rows) - gained:,} lost"
    columns = ("Document", "Change", "Question", pair["baseline"], pair["other"])
    rest = rows[FIRST_FLIPS:MOST_FLIPS]
    yield Table(columns, rows[:FIRST_FLIPS], f"{title}; the first {FIRST_FLIPS}" if rest else title)
    if rest:
        yield Table(columns, rest, f"The next {len(rest):,}", folded=True)
