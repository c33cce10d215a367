"""The checkpoints in a trainer's output folder, and the options that load each."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from dllm_runner.errors import UserError
from dllm_runner.log import RunLog
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.loading import check_weights
from dllm_runner.models.sources import ADAPTOR_CONFIG, MODEL_WEIGHTS, locate
from dllm_runner.option_types import OFF
from dllm_runner.options import Options

BASE = "base"
_NUMBERED = re.compile(r"checkpoint-([0-9]+)")


@dataclass(frozen=True)
class Stage:
    """The weights at one step of a training."""

    step: int
    name: str  # Of its run's folder.
    options: Options

    def check(self) -> list[tuple[str, int, int]]:
        """Refuses weights that cannot load. Returns each file's name, size and time, which tell if it has changed."""
        checkpoint = open_checkpoint(self.options)
        check_weights(checkpoint)
        sources = [checkpoint.source, *([checkpoint.adaptor.source] if checkpoint.adaptor else [])]
        files = sorted(file for source in sources for file in source.folder.iterdir() if file.is_file())
        return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def numbered_checkpoints(folder: Path) -> dict[int, Path]:
    """By step, in order."""
    named = ((_NUMBERED.fullmatch(path.name), path) for path in folder.glob("checkpoint-*") if path.is_dir())
    return dict(sorted((int(match[1]), path) for match, path in named if match))


def find_stages(folder: Path, options: Options, log: RunLog) -> list[Stage]:
    """The base, where one is known, and then each checkpoint."""
    if options.adaptor or options.training_step is not None:
        raise UserError(
            "A curve takes each adaptor and its step from the folder. Leave out --adaptor and --training-step."
        )
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Name the trainer's output folder, which holds checkpoint-N.")
    if not (checkpoints := numbered_checkpoints(folder)):
        nearby = [
            path.parent for path in (folder.resolve(), *folder.glob("*/checkpoint-*")) if _NUMBERED.match(path.name)
        ]
        example = f", such as {nearby[0]}" if nearby else ""
        raise UserError(f"{folder} holds no checkpoint-N. Name the trainer's output folder{example}.")
    for other in sorted(path for path in folder.glob("checkpoint-*") if path.is_dir()):
        if other not in checkpoints.values():
            log.warn(f"{other.name} is left out, since its name gives no step of its own. `dllm-eval run` scores it.")

    adaptors = [path for path in checkpoints.values() if _is_adaptor(path)]
    base = _base_of_adaptors(adaptors, options) if adaptors else _base_of_models(options, log)
    stages = []
    if base and 0 not in checkpoints:
        stages.append(Stage(0, BASE, replace(base, training_step=0)))
    for step, path in checkpoints.items():
        if base and adaptors and (path in adaptors or not (path / "config.json").exists()):
            own = replace(base, adaptor=str(path))
        else:
            own = replace(options, model=str(path), adaptor=OFF, revision=OFF)
        stages.append(Stage(step, path.name, replace(own, training_step=step)))
    return stages


def _is_adaptor(path: Path) -> bool:
    source = locate(str(path), "checkpoint")
    return source.has(ADAPTOR_CONFIG) and not source.has_weights(MODEL_WEIGHTS)


def _base_of_adaptors(adaptors: list[Path], options: Options) -> Options:
    if options.model:
        return replace(options, adaptor=OFF)
    errors = []
    for path in adaptors:  # Any one of them may have been cut off as it was saved.
        try:
            source = open_checkpoint(replace(options, adaptor=str(path))).source
        except UserError as error:
            errors.append(error)
        else:
            return replace(options, model=source.name, revision=source.revision or OFF, adaptor=OFF)
    raise errors[0]


def _base_of_models(options: Options, log: RunLog) -> Options | None:
    """A config's `_name_or_path` is no guide: it may be left from the base's own training, or from a resumed one."""
    if options.model:
        return replace(options, adaptor=OFF)
    log.warn("Whole checkpoints do not record their base, so the curve has no step 0. To add it, name it as --model.")
    return None
