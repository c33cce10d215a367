"""Compares a job's run with its base and with earlier jobs, and writes a page for each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dllm_runner.errors import UserError
from dllm_runner.events import Listener, Note, Warned
from dllm_runner.plugin.labels import weights_label
from dllm_runner.plugin.row import Pair
from dllm_runner.report.comparison import compare
from dllm_runner.report.comparison_views import verdict_lines, write_comparison_page
from dllm_runner.report.pairing import shared_documents
from dllm_runner.results import Results


@dataclass
class Comparisons:
    pairs: list[Pair] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # Sentences for the row, on why a verdict may mislead.
    warnings: set[str] = field(default_factory=set)


def compare_with(run: Results, baselines: Mapping[str, Path], emit: Listener) -> Comparisons:
    """`baselines` has run folders by their names on the row, such as "job 12"."""
    found = Comparisons()
    for name, folder in baselines.items():
        try:
            comparison = compare([folder, run.folder], names=(name, weights_label(*run.weights)))
        except UserError as error:  # The job's own scores are still good.
            emit(Warned(warning := f"Cannot compare with {name}. {error}"))
            found.warnings.add(warning)
            found.remarks.append(f"It could not be compared with {name}.")
            continue
        write_comparison_page(comparison, run.folder / f"comparison-with-{name.replace(' ', '-')}.html")
        for line in verdict_lines(comparison):
            emit(Note(line))
        [pair] = comparison["comparisons"]
        found.pairs.append(pair)
        found.warnings |= set(pair["warnings"])
        if caveats := list(_caveats(pair, Results.load(folder), run)):
            found.remarks.append(f"{name.capitalize()} {' and '.join(caveats)}.")
    return found


def _caveats(pair: Pair, baseline: Results, run: Results) -> Iterator[str]:
    if baseline.status != "complete":
        yield "was stopped" if baseline.status == "stopped" else "failed"
    shared = shared_documents([baseline, run], run.documents)
    if any(len(ids) < len(run.documents[task].keys() & baseline.documents[task]) for task, ids in shared.items()):
        yield "had other data"
    if not pair["same_prompts"]:
        yield "had other prompts"
