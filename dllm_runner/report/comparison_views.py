"""A comparison of runs in sentences, tables and plots. Sweeps and curves word their verdicts from here too."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dllm_runner.report import plots
from dllm_runner.report.layout import Element, Heading, Paragraph, Plot, to_lines, write_page
from dllm_runner.report.pairing import TOO_FEW
from dllm_runner.report.samples import as_text, one_line
from dllm_runner.report.statistics import grouped
from dllm_runner.report.tables import Table, Texts
from dllm_runner.results import Scale
from dllm_runner.results.scores import metric_label
from dllm_runner.wording import some_of

FIRST_FLIPS = 10
MOST_FLIPS = 2000  # More rows would make the page slow. The JSON has them all.

_FLIP_CELLS = ("question", "target", "baseline", "other")
_COSTS = {
    "passes_per_request": ("passes per request", ",.1f"),
    "tokens_per_forward": ("TPF", ".2f"),
    "seconds_per_request": ("seconds per request", ".3g"),
}
_VERDICTS = {
    "identical": "{other} and {baseline} score the same on every document",
    "within noise": "{other} is within noise of {baseline}",
    TOO_FEW: "the documents are too few to tell {other} from {baseline}",
    "not tested": "{other} against {baseline} cannot be tested",
}


def verdict_lines(comparison: dict[str, Any]) -> list[str]:
    """For a log: whether the prompts differ, a sentence for each headline score, then the other warnings."""
    conclusions = (line for pair in comparison["comparisons"] for line in _conclusions(pair))
    return list(to_lines([*_unlike_prompts(comparison), *conclusions]))


def write_comparison_page(comparison: dict[str, Any], path: Path) -> None:
    first, *rest = (run["name"] for run in comparison["runs"])
    title = " vs ".join([first, *rest]) if len(rest) <= 2 else f"{len(rest)} runs against {first}"
    write_page(path, title, comparison_elements(comparison, plot=True))


def comparison_elements(comparison: dict[str, Any], *, plot: bool = False) -> Iterator[Element]:
    yield from _unlike_prompts(comparison)
    runs = [[run["name"], run["model"] or "", run["adaptor"] or ""] for run in comparison["runs"]]
    yield Table(("Run", "Model", "Adaptor"), runs)
    if plot:
        yield from comparison_plots(comparison)
    for pair in comparison["comparisons"]:
        yield Heading(f"{pair['other']} against {pair['baseline']}")
        yield from _conclusions(pair)
        headlines = [score for score in pair["scores"] if score["headline"]]
        yield _score_table(pair, headlines)
        if parts := [score for score in pair["scores"] if not score["headline"]]:
            yield _score_table(pair, parts, title="Each subtask; expect 1 in 20 to differ by chance", folded=True)
        yield _settings_that_differ(pair)
        yield from _flips(pair)


def verdict_cell(compared: Mapping[str, Any]) -> str:
    """A verdict, with the documents that would settle it. `compared` is a compared score, or a point of a series."""
    needed = compared["documents_to_settle"]
    return compared["verdict"] + (f"; about {needed:,} documents would tell" if needed else "")


def to_settle(compared: Mapping[str, Any]) -> str:
    """Says how many documents would settle a difference, after a space. It is empty if nothing is left to settle."""
    needed = compared["documents_to_settle"]
    return f" About {needed:,} documents would settle a difference of that size." if needed else ""


def to_settle_the_largest(points: Iterable[Mapping[str, Any]]) -> str:
    """Like `to_settle`, for the point whose gap to the best would take the fewest documents to settle."""
    needed = min((point["documents_to_settle"] for point in points if point["documents_to_settle"]), default=None)
    return f" About {needed:,} documents would settle the clearest open gap." if needed else ""


def comparison_plots(comparison: dict[str, Any]) -> Iterator[Plot]:
    """For two runs, a plot of every score. For more, one for each task, with a row for each run."""
    pairs = comparison["comparisons"]
    bars = []
    for pair in pairs:
        for score in pair["scores"]:
            if score["headline"] and score["interval"] and score["scale"] == Scale.SHARE:
                name, figures = (
                    f"{score['task']} · {metric_label(score['metric'])}",
                    (score["difference"], score["interval"]),
                )
                if len(pairs) == 1:
                    bars.append((pair["other"], plots.Bar(name, *figures)))
                elif score["primary"]:
                    bars.append((name, plots.Bar(pair["other"], *figures)))
    for subject, own in grouped(bars).items():
        name = f"{subject} against {pairs[0]['baseline']}"
        yield plots.intervals(own, name, "Difference in points, with its 95% interval", around_zero=True)


def _unlike_prompts(comparison: dict[str, Any]) -> Iterator[Paragraph]:
    """The warning that prompts differ, a pair's first. It leads, as no verdict is then about the model alone."""
    pairs = (pair for pair in comparison["comparisons"] if not pair["same_prompts"])
    return (Paragraph(pair["warnings"][0], warning=True) for pair in pairs)


def _conclusions(pair: dict[str, Any]) -> Iterator[Paragraph]:
    for score in pair["scores"]:
        if not (score["headline"] and score["primary"]):
            continue
        metric, scale = score["metric"], Scale(score["scale"])
        claim = _VERDICTS.get(score["verdict"], "{other} is {verdict} than {baseline}")
        facts = [f"{scale.score(score['other'])} against {scale.score(score['baseline'])}"]
        if score["interval"] and score["verdict"] != "identical":
            facts.append(f"95% interval of the difference {scale.changes(score['interval'])}")
        facts += [f"{score['documents']:,} documents" if score["documents"] else "unpaired", *score["marks"]]
        if all(score["cost"].values()):
            facts += [f"{name} {other} against {baseline}" for name, baseline, other, _ in _cost_rows(score)]
        claim = claim.format(other=pair["other"], baseline=pair["baseline"], verdict=score["verdict"])
        yield Paragraph(f"{score['task']} ({metric_label(metric)}): {claim}: {'; '.join(facts)}.{to_settle(score)}")
    warnings = pair["warnings"] if pair["same_prompts"] else pair["warnings"][1:]
    yield from (Paragraph(warning, warning=True) for warning in warnings)


def _score_table(pair: dict[str, Any], scores: list[dict[str, Any]], **style: Any) -> Table:
    rows: list[tuple[str, ...]] = []
    for task, own in grouped((score["task"], score) for score in scores).items():
        for score in own:
            scale = Scale(score["scale"])
            figures = scale.score(score["baseline"]), scale.score(score["other"]), scale.change(score["difference"])
            verdict = score["verdict"] + ("" if score["documents"] else " (unpaired)")
            name = task if score["primary"] else ""
            rows.append((name, metric_label(score["metric"]), *figures, scale.changes(score["interval"]), verdict))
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


def _settings_that_differ(pair: dict[str, Any]) -> Element:
    rows = [
        (change["name"], _value(change["baseline"]), _value(change["other"]), some_of(change["tasks"]))
        for change in pair["settings"]
    ]
    if not rows:
        return Paragraph("No setting differs.")
    return Table(("Setting", pair["baseline"], pair["other"], "Tasks"), rows, "Settings that differ")


def _value(value: Any) -> str:
    return "none" if value is None else as_text(value)


def _flips(pair: dict[str, Any]) -> Iterator[Element]:
    if not (flips := pair["flips"][:MOST_FLIPS]):
        return
    gained = sum(flip["change"] == "gained" for flip in pair["flips"])
    title = f"Documents that flipped: {gained:,} gained, {len(pair['flips']) - gained:,} lost"
    columns = ("Document", "Change", "Question", "Target", pair["baseline"], pair["other"])
    rows = [
        (f"{flip['task']} {flip['doc_id']}", flip["change"], *(one_line(flip[key]) for key in _FLIP_CELLS))
        for flip in flips
    ]
    rest = rows[FIRST_FLIPS:]
    yield Table(columns, rows[:FIRST_FLIPS], f"{title}; the first {FIRST_FLIPS}" if rest else title)
    whole = [_whole_flip(pair, flip) for flip in flips]
    first = [texts for texts in whole[:FIRST_FLIPS] if texts]
    yield from first
    if rest:
        yield Table(
            columns, rest, f"The next {len(rest):,}", folded=True, texts=list(filter(None, whole[FIRST_FLIPS:]))
        )


def _whole_flip(pair: dict[str, Any], flip: dict[str, Any]) -> Texts | None:
    """The uncut texts of a flipped document, or None if its row in the table shows them whole."""
    texts = [("Question", flip["question"]), ("Target", flip["target"])]
    texts += [(pair[side], flip["replies"][side]) for side in ("baseline", "other")]
    if [text.strip() for _, text in texts] == [one_line(flip[key]) for key in _FLIP_CELLS]:
        return None
    return Texts(f"{flip['task']} {flip['doc_id']}, {flip['change']}: the whole replies", texts)
