"""Opens a finished run, ours or stock lm-eval's, in the shape that docs/run-folder.md describes."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dllm_runner.analysis import lm_eval_format
from dllm_runner.errors import UserError
from dllm_runner.journal import check_version

Results = dict[str, Any]
Sample = dict[str, Any]


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    results: Results
    samples: Callable[[], Iterator[Sample]]  # Reads afresh each time: all of MMLU is 50 MB of prompts.


def read_run(path: str | os.PathLike[str]) -> Run:
    """`path` is a run folder, a stock `--output_path`, or the results file inside either."""
    path = Path(path).expanduser().resolve()
    file = _results_file(path)
    results = _read_object(file)
    is_stock = "format_version" not in results and "configs" in results
    if not is_stock:
        check_version(results.get("format_version"), file)
    if not isinstance(results.get("results"), dict):
        raise UserError(f"{file} holds no scores. Name the --output folder of a run.")
    folder = file.parent
    if is_stock:
        logs = lm_eval_format.sample_files(file, results)
        return Run(
            folder.name if path == file else path.name,
            folder,
            lm_eval_format.convert_results(results),
            lambda: (
                sample
                for task, log in logs.items()
                for sample in lm_eval_format.convert_samples(task, _read_lines(log))
            ),
        )
    samples = folder / "samples.jsonl"
    return Run(folder.name, folder, results, lambda: _read_lines(samples) if samples.exists() else iter(()))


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


def _read_object(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (TypeError, ValueError) as error:
        raise UserError(f"{file} is not a results file: {error}. Name the --output folder of a run.") from None


def _read_lines(file: Path) -> Iterator[dict[str, Any]]:
    with file.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            try:
                yield dict(json.loads(line))
            except (TypeError, ValueError):
                raise UserError(f"Line {number} of {file} is damaged. Run the evaluation again.") from None
