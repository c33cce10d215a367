"""What the app's Diffusion LLM Trainer recorded about a model or an adaptor, and where a job departs from it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from werkzeug.utils import secure_filename

from dllm_runner.errors import UserError
from dllm_runner.events import Started
from dllm_runner.options import Options
from dllm_runner.plugin.provenance import PROVENANCE
from dllm_runner.plugin.workspace import Workspace, read_record
from dllm_runner.wording import flag

Training = dict[str, Any]  # The trainer's form.


def with_training(workspace: Workspace, options: Options) -> Options:
    """Adds how the adaptor or the fused model was trained, which may be only in the app's job records."""
    if not (training := find_training(workspace, options.model or "", options.adaptor)):
        return options
    from dllm_runner.models.training import tuning_of_lab_trainer  # Imports torch.

    return replace(options, tuning=tuning_of_lab_trainer(training))


def check_training(workspace: Workspace, options: Options, started: Started) -> Iterator[str]:
    training = find_training(workspace, started.model["name"], started.adaptor["name"] if started.adaptor else None)
    if training:
        yield from training_mismatches(training, started, options.chat_template)


def find_training(workspace: Workspace, model: str, adaptor: str | None) -> Training | None:
    """The trainer's form from the adaptor's latest training or, without an adaptor, from the model's."""
    if not adaptor and _is_the_trainers(form := read_record(Path(model, PROVENANCE)).get("parameters")):
        return form
    # The trainer leaves no record beside an adaptor. In 0.30.3 it also fails to write the one beside a fused model.
    return _job_that_trained(workspace, Path(adaptor or model)).get("config")


def training_mismatches(training: Training, started: Started, chat_template: str | None) -> Iterator[str]:
    trained = f"The {'adaptor' if started.adaptor else 'model'} was trained"
    if chat_template:
        remedy = f"Drop {flag('chat_template')} to match."
        yield f"{trained} with its own chat template, and this job uses {chat_template}. {remedy}"

    # The trainer adds its system turn only to conversations that it builds from these two templates.
    builds_turns = training.get("input_template") or training.get("output_template")
    system = (training.get("instruction_template") or "").strip() if builds_turns else ""
    chats = (settings for settings in started.settings.values() if settings["apply_chat_template"])
    used = {(settings.get("system_instruction") or "").strip() for settings in chats}
    if other := sorted(used - {system}):
        remedy = f"Set {flag('system_instruction')} to match."
        yield f"{trained} with {_turn(system)}, and this job has {_turn(other[0])}. {remedy}"

    in_4bit = _is_on(training.get("load_in_4bit"))
    if in_4bit != bool(started.model.get("load_in_4bit")):
        yield (
            f"{trained} {'in' if in_4bit else 'without'} 4-bit loading, and this job runs "
            f"{'without' if in_4bit else 'with'} it. {flag('load_in_4bit', in_4bit, verb='Pass')} to match."
        )

    method, family = training.get("training_method", "bert"), started.model["family"]
    if method != family:
        effect = (
            "Only Dream predicts each token from the position before it, so expect poor scores: "
            f"train again with the {family} method."
            if "dream" in (method, family)
            else "The two methods share one loss, so the scores still hold."
        )
        yield f"{trained} with the {method} method, and is scored as a {family} model. {effect}"


def find_checkpoints(workspace: Workspace, options: Options) -> tuple[Path, str | None]:
    """The folder with the checkpoints of the adaptor or the fused model, and the model from which that training began.

    The trainer saves checkpoints beside its TensorBoard logs, and only the last weights as the adaptor or the model.
    """
    job = _job_that_trained(workspace, Path(options.adaptor or options.model or ""))
    folder = job.get("tensorboard_output_dir") or options.adaptor
    if not folder:
        raise UserError(
            "checkpoints=on scores the checkpoints of a training, and no job in the app trained this model. "
            "Pick an adaptor, or a model from the Diffusion LLM Trainer."
        )
    return Path(folder), options.model if options.adaptor else job["config"]["model_name"]


def _job_that_trained(workspace: Workspace, weights: Path) -> dict[str, Any]:
    """The latest such job, since the trainer overwrites weights of the same name."""
    return next((job for job in _finished_jobs(workspace) if _saved_place(job["config"]) == weights.parts[-2:]), {})


def _finished_jobs(workspace: Workspace) -> Iterator[dict[str, Any]]:
    """The trainer's jobs, newest first. A stopped training saves its adaptor too, and a deleted job has a record."""
    for record in workspace.job_records():
        form = record.get("job_data", {}).get("config")
        if record.get("status") in ("COMPLETE", "STOPPED", "DELETED") and _is_the_trainers(form):
            yield record["job_data"]


def _is_the_trainers(form: Any) -> bool:
    return isinstance(form, dict) and str(form.get("plugin_name")).startswith("dllm_trainer")


def _saved_place(form: Training) -> tuple[str, str]:
    """The last two parts of the path at which the trainer saves its adaptor or its fused model."""
    base, name = form.get("model_name", ""), form.get("adaptor_name", "adaptor")
    return (secure_filename(base), name) if _is_on(form.get("lora")) else ("models", f"{Path(base).name}_{name}")


def _is_on(value: Any) -> bool:
    return str(value).lower() in ("true", "on")


def _turn(text: str) -> str:
    return f"the system turn {text!r}" if text else "no system turn"
