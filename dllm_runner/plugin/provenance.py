"""The record of an evaluation that 0.30 shows under Foundation > Provenance."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from filelock import FileLock
from werkzeug.utils import secure_filename

from dllm_runner.atomic import replacing
from dllm_runner.errors import explain
from dllm_runner.plugin.bundle import PLUGIN_ID
from dllm_runner.plugin.jobs import TIME_FORMAT
from dllm_runner.plugin.labels import score_label
from dllm_runner.plugin.scores import row_scores
from dllm_runner.plugin.workspace import AppModel, Workspace, read_record
from dllm_runner.results import Results
from dllm_runner.wording import short_name

PROVENANCE = "_tlab_provenance.json"

# A folder without index.json corrupts the next entry in the app's list of models. One without a model_id is skipped.
_NOT_A_MODEL = {"json_data": {"description": "An adaptor's scores, for its Provenance view. This is not a model."}}


def record_evaluation(
    runs: Sequence[Results], job_id: str, model: AppModel | None, workspace: Workspace, *, adaptor_view: bool
) -> Iterator[str]:
    """Records the scores of a complete job, and of its base if that was run. Yields lines for the log."""
    name, adaptor = runs[0].weights
    places = {model.home: model.names[0]} if model and model.home else {}
    # An adaptor that came from the Hub is in a cache, which is no place for our records.
    if adaptor and Path(adaptor).is_dir() and not places:
        places[Path(adaptor)] = Path(adaptor).name
    if adaptor and model and adaptor_view and Path(adaptor).is_relative_to(workspace.root / "adaptors"):
        # The view asks for a model of this name, and looks for it in a folder named after the last part.
        view = f"{model.names[0]}_{Path(adaptor).name}"
        folder = workspace.root / "models" / secure_filename(view.rpartition("/")[2])
        # Another base with the same last part may have taken that folder.
        if read_record(folder / PROVENANCE).get("model_name", view) in (view, folder.name):
            places[folder] = view
    if not places:
        yield f"No provenance is written, as {name} is not among the app's models. This job holds the scores."
    for folder, known_as in places.items():
        file = folder / PROVENANCE
        try:
            with FileLock(workspace.root / ".provenance.lock"):  # Two jobs may end at once.
                _prepend(file, known_as, _evaluation(runs, job_id))
        except (OSError, ValueError) as error:
            yield f"Warning: The scores were not added to {file} ({explain(error)}). The file is unchanged."
        else:
            yield f"Added the scores to the provenance of {known_as}, in {file}."


def _evaluation(runs: Sequence[Results], job_id: str) -> dict[str, Any]:
    results = runs[0]
    # The view lists all scores under one model's name, so each label says whether it is the adaptor's or the base's.
    summary: dict[str, Any] = {}
    for run in runs:
        adaptor = run.weights[1]
        suffix = f" with {short_name(adaptor)}" if adaptor else " of the base" if run.name else ""
        scores = (task.headline for task in run.headline_tasks if task.headline.value is not None)
        summary |= {score_label(replace(run, name=""), score) + suffix: score.value for score in scores}
    settings = {task.name: task.settings for task in results.tasks_run}
    started = datetime.fromisoformat(str(results.started))
    return {
        "job_id": job_id,
        "model_name": results.model["name"],
        "evaluation_type": PLUGIN_ID,
        "metrics_summary": summary,
        "parameters": {"adaptor": results.weights[1], "settings": settings, "scores": row_scores(runs)},
        "total_test_cases": sum(task.scored_documents for task in results.tasks_run),
        "start_time": started.strftime(TIME_FORMAT),
        "end_time": (started + timedelta(seconds=results.seconds)).strftime(TIME_FORMAT),
    }


def _prepend(file: Path, model_name: str, evaluation: dict[str, Any]) -> None:
    """The view shows the first three scores of the list, and finds the list by `model_name`."""
    if not file.parent.exists():
        file.parent.mkdir(parents=True)
        (file.parent / "index.json").write_text(json.dumps(_NOT_A_MODEL), encoding="utf-8")
    record = json.loads(file.read_bytes()) if file.exists() else {"model_name": model_name, "parameters": {}}
    if not isinstance(record, dict) or not isinstance(record.setdefault("evaluations", []), list):
        raise ValueError("it is not a provenance record")
    record["evaluations"].insert(0, evaluation)
    with replacing(file) as text:
        json.dump(record, text, indent=2)
