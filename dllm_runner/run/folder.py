"""The run folder: one writer at a time, and only our own files are ever touched."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dllm_runner.atomic import TEMPORARY_SUFFIX, replacing
from dllm_runner.errors import UserError
from dllm_runner.journal import JOURNAL, START_AFRESH, check_version, is_journal
from dllm_runner.report.csv_tables import write_samples_csv, write_scores_csv
from dllm_runner.report.evalplus_export import EVALPLUS_FILES, write_evalplus
from dllm_runner.report.run_page import write_report
from dllm_runner.samplers.loading import COPIES, Sampler
from dllm_runner.scoring.judge import SAVED_VERDICTS

# results.json comes first: whatever is interrupted, the files that it speaks of are there while it is.
_OWN_FILES = ("results.json", "samples.jsonl", "scores.csv", "samples.csv", "report.html", "recipe.yaml", JOURNAL)
_LOCK = ".lock"


@contextmanager
def claim_folder(path: Path, *, overwrite: bool) -> Iterator[Path]:
    with ExitStack() as stack:
        try:  # The lock is the kernel's, so a killed run leaves none to clear. filelock makes the folder.
            stack.enter_context(FileLock(path / _LOCK, timeout=0))
        except Timeout:
            raise UserError(f"Another run is writing to {path}. Wait for it, or choose another --output.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {path}: {error.strerror}. Choose another --output.") from None
        if os.name == "posix":  # Elsewhere filelock removes the file itself.
            stack.callback((path / _LOCK).unlink, missing_ok=True)
        _refuse_foreign_files(path, overwrite)
        discarded = (*_OWN_FILES, SAVED_VERDICTS, EVALPLUS_FILES) if overwrite else ()
        for file in (file for pattern in (*discarded, f".*{TEMPORARY_SUFFIX}") for file in path.glob(pattern)):
            file.unlink()
        for copy in path.glob(COPIES) if overwrite else ():
            shutil.rmtree(copy)
        yield path


def keep_samplers(folder: Path, samplers: Iterable[Sampler]) -> None:
    """A copy of each user's source, which nothing that reads a run ever executes."""
    for sampler in samplers:
        for name, source in sampler.sources.items():
            path = folder / sampler.copy_folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(source)


def write_results(folder: Path, results: dict[str, Any], samples: list[dict[str, Any]]) -> None:
    write_evalplus(folder, samples)
    write_scores_csv(folder / "scores.csv", results)
    write_samples_csv(folder / "samples.csv", results, samples)
    # Both are written before either is replaced, so a full disk cannot leave one run's results with another's samples.
    with replacing(folder / "results.json") as results_file:
        results_file.write(json.dumps(results, indent=2, ensure_ascii=False, allow_nan=False) + "\n")
        results_file.flush()
        with replacing(folder / "samples.jsonl") as file:
            file.writelines(json.dumps(sample, ensure_ascii=False) + "\n" for sample in samples)
    write_report(folder)


def _refuse_foreign_files(path: Path, overwrite: bool) -> None:
    """Without a journal, a file with one of our names is someone else's."""
    if is_journal(path / JOURNAL):
        return
    try:
        version = json.loads((path / "results.json").read_bytes())["format_version"]
    except (OSError, KeyError, TypeError, ValueError):
        if taken := [name for name in _OWN_FILES if (path / name).exists()]:
            raise UserError(
                f"{path} holds a {taken[0]} that is not from a run of dllm-eval. Move it, or choose another --output."
            ) from None
    else:
        if not overwrite:
            check_version(version, path / "results.json")
            raise UserError(f"{path} holds results but no journal to resume from. {START_AFRESH}")
