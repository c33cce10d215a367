"""The checkpoints of a curve: which they are, the options that load each, and which training they belong to."""

import json
from dataclasses import replace
from pathlib import Path

from dllm_runner import events
from dllm_runner.errors import UserError
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.sources import ADAPTOR_CONFIG, ADAPTOR_WEIGHTS, MODEL_WEIGHTS, digest_files, locate
from dllm_runner.models.trainer_folder import (
    TRAINER_STATE,
    final_folder,
    final_step,
    holds_a_model,
    numbered_folders,
    weights_folder,
)
from dllm_runner.options import Options
from dllm_runner.options.declaring import OFF
from dllm_runner.wording import advice

LOSS = "loss at step"  # How the name of a logged loss begins, among the `training_facts`.
# These keys of an adaptor's config can change when one training is resumed.
_NOT_OF_THE_TRAINING = ("base_model_name_or_path", "peft_version")


def find_checkpoints(folder: Path, emit: events.Listener) -> dict[int, Path]:
    """Each checkpoint's folder, by step. Refuses a folder with no checkpoint, and warns of any that is left out."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Name the trainer's output folder, which holds its checkpoints.")
    checkpoints, final = numbered_folders(folder), final_folder(folder)
    twin = final and next((path for path in reversed(checkpoints.values()) if _same_weights(path, final)), None)
    if final and twin:
        emit(events.Note(f"{final.name} has the same weights as {twin.name}, so the two are one point"))
    elif final and (step := final_step(final)) and step not in checkpoints:
        emit(events.Note(f"{final.name} is at step {step:,}, going by the trainer's {TRAINER_STATE}"))
        checkpoints[step] = final
    score_it = advice("`dllm-eval run` scores it.", app="A job without checkpoints=on scores it.")
    if not checkpoints:
        if final:
            raise UserError(f"{folder} holds only {final.name}, and a curve needs steps. {score_it}")
        nearby = (path for path in (folder.resolve().parent, *folder.glob("*/")) if numbered_folders(path))
        example = f", such as {found}" if (found := next(nearby, None)) else ""
        raise UserError(f"{folder} holds no checkpoint-N or global_step_N. Name the trainer's output folder{example}.")
    for other in sorted({*folder.glob("checkpoint-*/"), *filter(holds_a_model, folder.glob("*/"))}):
        if other not in checkpoints.values() and not (twin and other == final):
            warning = f"{other.name} is left out, since it has no step of its own in this training."
            emit(events.Warned(f"{warning} {score_it}"))
    return checkpoints


def _same_weights(first: Path, second: Path) -> bool:
    sources = [locate(str(weights_folder(path)), "checkpoint") for path in (first, second)]
    try:
        digests = {digest_files(source.weight_files((*MODEL_WEIGHTS, *ADAPTOR_WEIGHTS))) for source in sources}
    except UserError:  # A checkpoint that lacks its weights is reported when its turn comes.
        return False
    return len(digests) == 1


def base_options(options: Options, adaptors: list[Path]) -> Options | None:
    """The options that load the model from which the training began. None if nothing names that model.

    The `_name_or_path` in a whole model's config is no guide: it may be left from the base's own training.
    """
    if options.model:
        return replace(options, adaptor=OFF)
    errors = []
    for path in adaptors:  # Any one of them may have been cut off while it was saved.
        try:
            source = open_checkpoint(replace(options, adaptor=str(path))).source
        except UserError as error:
            errors.append(error)
        else:
            return replace(options, model=source.name, revision=source.revision or OFF, adaptor=OFF)
    if errors:
        raise errors[0]
    return None


def checkpoint_options(path: Path, options: Options, base_of_adaptors: Options | None) -> Options:
    """The options that load one checkpoint. `base_of_adaptors` is None where the training saves whole models."""
    if base_of_adaptors and (not (path / "config.json").exists() or is_adaptor(path)):
        return replace(base_of_adaptors, adaptor=str(path))
    return replace(options, model=str(path), adaptor=OFF, revision=OFF)


def is_adaptor(path: Path) -> bool:
    source = locate(str(path), "checkpoint")
    return source.has(ADAPTOR_CONFIG) and not source.has_weights(MODEL_WEIGHTS)


def training_facts(checkpoint: Path) -> dict[str, str]:
    """What every later checkpoint of the same training repeats: the adaptor's config, and the losses logged so far.

    Two checkpoints that disagree on any of these come from different trainings. Values are text, so NaN equals NaN.
    """
    source = locate(str(checkpoint), "checkpoint")
    config = {
        key: json.dumps(sorted(value, key=str) if isinstance(value, list) else value)  # PEFT saves sets in any order.
        for key, value in source.read_json(ADAPTOR_CONFIG).items()
        if key not in _NOT_OF_THE_TRAINING
    }
    log = source.read_json(TRAINER_STATE).get("log_history") or []
    return config | {f"{LOSS} {entry.get('step')}": str(entry["loss"]) for entry in log if "loss" in entry}
