"""The record of an evaluation that the app shows on a model's Provenance tab."""

import json
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from filelock import FileLock

from dllm_runner.analysis.runs import Run
from dllm_runner.atomic import replacing
from dllm_runner.errors import explain
from dllm_runner.plugin.bundle import PLUGIN_ID
from dllm_runner.plugin.jobs import TIME_FORMAT
from dllm_runner.plugin.scores import row_scores

PROVENANCE = "_tlab_provenance.json"


def record_evaluation(run: Run, job_id: str, model_folder: Path | None, lock: Path) -> str:
    """Adds a complete run to the app's folder for the model, or else to the adaptor's. Returns a line for the log."""
    adaptor = run.results["adaptor"]
    # An adaptor that came from the Hub is in a cache, which is no place for our records.
    adaptor_folder = Path(adaptor["name"]) if adaptor and Path(adaptor["name"]).is_dir() else None
    folder = model_folder or adaptor_folder
    if folder is None:
        return "No provenance is written: the app keeps it only for local models. This job holds the scores."
    file = folder / PROVENANCE
    try:
        with FileLock(lock):  # Two jobs may end at once.
            _append(file, _evaluation(run, job_id))
    except (OSError, ValueError) as error:
        return f"Warning: The scores were not added to {file} ({explain(error)}). That file is as it was."
    if model_folder:
        return f"Added the scores to the model's provenance, {file}."
    return f"The app shows provenance only for local models, so the record is kept beside the adaptor: {file}."


def _evaluation(run: Run, job_id: str) -> dict[str, Any]:
    results, adaptor = run.results, run.results["adaptor"]
    # The tab lists these under the base model's name, where an adaptor's score would pass for the base's.
    suffix = f" with {Path(adaptor['name']).name}" if adaptor else ""
    started = datetime.fromisoformat(results["started"])
    return {
        "job_id": job_id,
        "model_name": results["model"]["name"],
        "evaluation_type": PLUGIN_ID,
        "metrics_summary": {label + suffix: value for label, value in row_scores([run]).items()},
        "parameters": {"adaptor": adaptor and adaptor["name"], "settings": results["settings"]},
        "total_test_cases": sum(size["effective"] for size in results["n-samples"].values()),
        "start_time": started.strftime(TIME_FORMAT),
        "end_time": (started + timedelta(seconds=results["seconds"])).strftime(TIME_FORMAT),
    }


def _append(file: Path, evaluation: dict[str, Any]) -> None:
    # The app finds a model's evaluations by this name.
    record = json.loads(file.read_bytes()) if file.exists() else {"model_name": file.parent.name, "parameters": {}}
    if not isinstance(record, dict) or not isinstance(record.setdefault("evaluations", []), list):
        raise ValueError("it is not a provenance record")
    record["evaluations"].append(evaluation)
    with replacing(file) as text:
        json.dump(record, text, indent=2)
