"""Finds the checkpoints in a trainer's output folder, and the step of each."""

import re
from pathlib import Path

from dllm_runner.models.sources import ADAPTOR_CONFIG, EXPORT_FOLDERS, TRAINING_ARGUMENTS, Source

TRAINER_STATE = "trainer_state.json"
_STEP_FOLDER = re.compile(r"(?:checkpoint|ckpt|(?:global_)?step)[-_]?([0-9]+)")
_FINAL_FOLDERS = ("checkpoint-final", "final", "final_model", "final_checkpoint")


def numbered_folders(folder: Path) -> dict[int, Path]:
    """The folders with names such as checkpoint-500 or global_step_500, by step, in order."""
    named = ((_STEP_FOLDER.fullmatch(path.name), path) for path in folder.glob("*/"))
    return dict(sorted((int(match[1]), path) for match, path in named if match))


def checkpoints_parent(folder: Path) -> Path:
    """The folder that holds the step folders. Some trainers put them in `checkpoints`, inside their output folder."""
    inner = folder / "checkpoints"
    return inner if numbered_folders(inner) and not numbered_folders(folder) else folder


def weights_folder(step_folder: Path) -> Path:
    """The folder to load. A trainer that saves in a format of its own exports the model to a subfolder."""
    exports = (step_folder / name for name in EXPORT_FOLDERS)
    return next(filter(holds_a_model, (step_folder, *exports)), step_folder)


def holds_a_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() or (folder / ADAPTOR_CONFIG).is_file()


def final_folder(folder: Path) -> Path | None:
    """The weights that the training script saved after its last step, unless an earlier training left them there."""
    final = next(filter(holds_a_model, (folder / name for name in _FINAL_FOLDERS)), None)
    if not final or not (numbered := numbered_folders(folder)):
        return final
    step, last = max(numbered.items())
    ours, theirs = last / TRAINING_ARGUMENTS, final / TRAINING_ARGUMENTS
    if not (ours.is_file() and theirs.is_file()):
        return final
    # A script that is run again with the same arguments replaces the final weights only when it ends.
    is_still_running = step < (_state(last).get("max_steps") or 0) and theirs.stat().st_mtime < ours.stat().st_mtime
    return None if is_still_running or ours.read_bytes() != theirs.read_bytes() else final


def final_step(final: Path) -> int | None:
    """The step of the final weights, from their own trainer state or else from that of the last checkpoint."""
    numbered = numbered_folders(final.parent)
    planned = _state(numbered[max(numbered)]).get("max_steps") if numbered else None
    return _state(final).get("global_step") or planned or _state(final.parent).get("global_step")


def last_checkpoint(folder: Path) -> Path | None:
    """The latest weights in a trainer's output folder. None for a folder that has no checkpoints."""
    folder = checkpoints_parent(folder)
    numbered = numbered_folders(folder)
    last = final_folder(folder) or (numbered[max(numbered)] if numbered else None)
    return last and weights_folder(last)


def _state(checkpoint: Path) -> dict[str, int]:
    return Source(str(checkpoint), checkpoint).read_json(TRAINER_STATE)
