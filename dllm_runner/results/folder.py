"""The run folder: the names of its files, and its lock. One run writes at a time, and touches only its own files."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from dllm_runner.atomic import TEMPORARY_SUFFIX
from dllm_runner.errors import UserError
from dllm_runner.results import upgrade
from dllm_runner.results.files import RESULTS, SAMPLES
from dllm_runner.results.journal import JOURNAL, START_AFRESH, is_journal
from dllm_runner.wording import advice

SCORES_CSV, SAMPLES_CSV, REPORT, RECIPE = "scores.csv", "samples.csv", "report.html", "recipe.yaml"
SAVED_VERDICTS = "judgements.jsonl"
EVALPLUS_FILES = "evalplus-*.jsonl"  # One for each code task.
COPIES = "sampler/" + "[0-9a-f]" * 16  # A folder for each of the user's samplers, named by its digest.

# Overwriting deletes them in this order. results.json goes first, so that it never outlives the files it describes.
_OWN_FILES = (RESULTS, SAMPLES, SCORES_CSV, SAMPLES_CSV, REPORT, RECIPE, JOURNAL)
_LOCK = ".lock"


@contextmanager
def claim_folder(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Makes the folder and locks it. With `overwrite`, it also deletes an earlier run's files."""
    with ExitStack() as stack:
        try:  # The kernel holds the lock, so a killed run leaves none behind.
            stack.enter_context(FileLock(path / _LOCK, timeout=0))
        except Timeout:
            remedy = advice("Wait for it, or choose another --output.", app="Wait for that job to end.")
            raise UserError(f"Another run is writing to {path}. {remedy}") from None
        except OSError as error:
            remedy = advice("Choose another --output.", app="Check the disk, and the workspace's permissions.")
            raise UserError(f"Cannot write to {path}: {error.strerror}. {remedy}") from None
        if os.name == "posix":  # Elsewhere filelock removes the file itself.
            stack.callback((path / _LOCK).unlink, missing_ok=True)
        _refuse_foreign_files(path, overwrite)
        discarded = (*_OWN_FILES, SAVED_VERDICTS, EVALPLUS_FILES) if overwrite else ()
        for file in (file for pattern in (*discarded, f".*{TEMPORARY_SUFFIX}") for file in path.glob(pattern)):
            file.unlink()
        for copy in path.glob(COPIES) if overwrite else ():
            shutil.rmtree(copy)
        yield path


def _refuse_foreign_files(path: Path, overwrite: bool) -> None:
    """In a folder with neither a journal nor our results, a file with one of our names belongs to someone else."""
    if is_journal(path / JOURNAL):
        return
    try:
        version = json.loads((path / RESULTS).read_bytes())["format_version"]
    except (OSError, KeyError, TypeError, ValueError):
        if taken := [name for name in _OWN_FILES if (path / name).exists()]:
            remedy = advice("Move it, or choose another --output.", app="Move it away.")
            raise UserError(f"{path} holds a {taken[0]} that is not from a run of dllm-eval. {remedy}") from None
    else:
        if not overwrite:
            upgrade.check_version(version, path / RESULTS)
            raise UserError(f"{path} holds results but no journal to resume from. {START_AFRESH}")
