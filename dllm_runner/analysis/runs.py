"""Opens a finished run, ours or lm-eval's, in the shape that docs/run-folder.md describes."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dllm_runner.analysis import lm_eval_format
from dllm_runner.analysis.scores import (
    Results,
    add_log_stderrs,
    add_metrics,
    metrics_of,
    perplexities_of,
    subtasks_of,
    values_by_key,
)
from dllm_runner.analysis.totals import BY_SIZE, PLAIN, add_shared_totals
from dllm_runner.errors import UserError
from dllm_runner.journal import check_version
from dllm_runner.scoring.headline import choose_headline

Sample = dict[str, Any]


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    results: Results
    sample_files: dict[str, Path] | None = None  # Those of lm-eval, by task.

    def samples(self) -> Iterator[Sample]:
        """Reads afresh each time: all of MMLU is 50 MB of prompts."""
        if self.sample_files is None:
            yield from _read_lines(self.folder / "samples.jsonl")
        for task, file in (self.sample_files or {}).items():
            yield from lm_eval_format.convert_samples(task, _read_lines(file))


def read_run(path: str | os.PathLike[str]) -> Run:
    """`path` is a run folder, lm-eval's `--output_path`, or the results file inside either."""
    path = Path(path).expanduser().resolve()
    file = _results_file(path)
    results = _parsed(file.read_bytes(), f"{file} is not a results file", "Name the --output folder of a run.")
    if "format_version" not in results and results.keys() >= {"configs", "results"}:
        name = file.parent.name if path == file else path.name
        files = lm_eval_format.sample_files(file, results)
        run = Run(name, file.parent, lm_eval_format.convert_results(results), files)
        add_metrics(run.results, run.samples(), lm_eval_format.aggregations(results), {})
        run.results["primary_metrics"] = {
            task: choose_headline(metrics_of(run.results, task), subtasks_of(run.results, task))
            for task in run.results["metrics"]
        }
        return run
    check_version(results.get("format_version"), file)
    if not isinstance(results.get("results"), dict):
        raise UserError(f"{file} holds no scores. Name the --output folder of a run.")
    run = Run(file.parent.name, file.parent, results)
    _add_what_earlier_releases_lack(run)
    return run


def _add_what_earlier_releases_lack(run: Run) -> None:
    """All of it follows from the run's own scores and samples. Its files are left as they are."""
    results = run.results
    if "metrics" not in results:
        add_metrics(results, run.samples(), {}, {})
    if any("log_stderr" not in results["metrics"][task][key] for task, key in perplexities_of(results)):
        add_log_stderrs(results, values_by_key(run.samples()))
    # A group had only the totals that its file names, which never include the tolerant score.
    for group in results.get("group_subtasks", ()):
        aggregations = (record["aggregation"] for record in results["metrics"].get(group, {}).values())
        if (aggregation := next(aggregations, None)) in (BY_SIZE, PLAIN):
            add_shared_totals(results, group, aggregation)


def saved_sweep(folder: Path) -> dict[str, Any] | None:
    """sweep.json, if the folder is a sweep's."""
    if not (file := folder / "sweep.json").is_file():
        return None
    summary = _parsed(file.read_bytes(), f"{file} is damaged", "Run the sweep's command again.")
    check_version(summary.get("format_version"), file)
    return summary


def _results_file(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(f"{path} does not exist. Name the --output folder of a run.")
    if (path / "results.json").exists():
        return path / "results.json"
    # lm-eval puts a folder named after the model in between.
    found = sorted([*path.glob(lm_eval_format.RESULTS), *path.glob(f"*/{lm_eval_format.RESULTS}")])
    if not found:
        raise UserError(f"{path} holds no results.json. Name the --output folder of a run that has ended.")
    if len(found) > 1:
        raise UserError(f"{path} holds several lm-eval runs. Name one of: {', '.join(map(str, found))}.")
    return found[0]


def _read_lines(file: Path) -> Iterator[dict[str, Any]]:
    """A run of lm-eval without `--log_samples` has no such file."""
    if file.exists():
        with file.open("rb") as lines:
            for number, line in enumerate(lines, start=1):
                if line.strip():
                    yield _parsed(line, f"Line {number} of {file} is damaged", "Run the evaluation again.")


def _parsed(text: bytes, complaint: str, remedy: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError) as error:
        raise UserError(f"{complaint}: {error}. {remedy}") from error
