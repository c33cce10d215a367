"""Finding and parsing a run's results and samples, with a message for a file that is missing or damaged."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dllm_runner.errors import UserError
from dllm_runner.results import lm_eval_format
from dllm_runner.wording import advice

RESULTS, SAMPLES = "results.json", "samples.jsonl"


def parse_object(text: bytes, complaint: str, remedy: str) -> dict[str, Any]:
    """Parses a JSON object. If that fails, the error has the complaint, the parser's own words, and the remedy."""
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError) as error:
        raise UserError(f"{complaint}: {error}. {remedy}") from error


def name_a_run() -> str:
    return advice("Name the --output folder of a run", app="Name a job")


def find_results_file(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(f"{path} does not exist. {name_a_run()}.")
    if (path / RESULTS).exists():
        return path / RESULTS
    # lm-eval writes into a subfolder that is named after the model.
    found = sorted([*path.glob(lm_eval_format.RESULTS), *path.glob(f"*/{lm_eval_format.RESULTS}")])
    if not found:
        raise UserError(f"{path} holds no results.json. {name_a_run()} that has ended.")
    if len(found) > 1:
        raise UserError(f"{path} holds several lm-eval runs. Name one of: {', '.join(map(str, found))}.")
    return found[0]


def read_lines(file: Path) -> Iterator[dict[str, Any]]:
    """Yields nothing if the file is absent, as after a run of lm-eval without `--log_samples`."""
    if file.exists():
        with file.open("rb") as lines:
            for number, line in enumerate(lines, start=1):
                if line.strip():
                    yield parse_object(line, f"Line {number} of {file} is damaged", "Run the evaluation again.")
