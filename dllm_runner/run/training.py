"""A trainer's output folder: its checkpoints, the options that load each, and which training they belong to."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from dllm_runner.errors import UserError
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.sources import ADAPTOR_CONFIG, MODEL_WEIGHTS, locate
from dllm_runner.options import Options
from dllm_runner.options.declaring import OFF
from dllm_runner.wording import advice

LOSS = "loss at step"  # How the name of a logged loss begins, among the `training_facts`.
_NUMBERED = re.compile(r"checkpoint-([0-9]+)")
# These keys of an adaptor's config can change when one training is resumed.
_NOT_OF_THE_TRAINING = ("base_model_name_or_path", "peft_version")


def numbered_folders(folder: Path) -> dict[int, Path]:
    """The folders named checkpoint-N, in the order of their steps. A curve names its run folders in the same way."""
    named = ((_NUMBERED.fullmatch(path.name), path) for path in folder.glob("checkpoint-*") if path.is_dir())
    return dict(sorted((int(match[1]), path) for match, path in named if match))


def find_checkpoints(folder: Path, warn: Callable[[str], None]) -> dict[int, Path]:
    """As `numbered_folders`, but refuses a folder that holds no checkpoint."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Name the trainer's output folder, which holds checkpoint-N.")
    if not (checkpoints := numbered_folders(folder)):
        candidates = (folder.resolve(), *folder.glob("*/checkpoint-*"))
        nearby = [path.parent for path in candidates if _NUMBERED.match(path.name)]
        example = f", such as {nearby[0]}" if nearby else ""
        raise UserError(f"{folder} holds no checkpoint-N. Name the trainer's output folder{example}.")
    for other in sorted(path for path in folder.glob("checkpoint-*") if path.is_dir()):
        if other not in checkpoints.values():
            remedy = advice("`dllm-eval run` scores it.", app="A job with that folder as its adaptor scores it.")
            warn(f"{other.name} is left out, since its name gives no step of its own. {remedy}")
    return checkpoints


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
    log = source.read_json("trainer_state.json").get("log_history") or []
    return config | {f"{LOSS} {entry.get('step')}": str(entry["loss"]) for entry in log if "loss" in entry}
