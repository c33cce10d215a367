"""Turns one of the app's data sets into task files for the evaluator."""

import re
import shutil
from pathlib import Path

from dllm_runner.errors import UserError, did_you_mean, explain
from dllm_runner.plugin.workspace import Workspace, read_record
from dllm_runner.results.journal import JOURNAL
from dllm_runner.tasks.tables.rows import SUFFIXES, table_format
from dllm_runner.wording import short_name

# The names of held-out splits, best first. A model may have seen the training split.
_HELD_OUT = ("test", "eval", "validation", "valid", "val", "dev")
_RECORDS = ("index.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_COPIES = "data"  # Inside the run folder.


def dataset_tasks(workspace: Workspace, name: str, run_folder: Path) -> tuple[str, list[Path]]:
    """Returns the data set's name with its version, and its held-out files, or all its files if none is held out."""
    folder = workspace.dataset_folder(name)
    tables = [
        file.relative_to(folder).as_posix()
        for file in sorted(folder.rglob("*"))
        if file.is_file() and table_format(file) in SUFFIXES and file.name not in _RECORDS
    ]
    if tables := _held_out([table for table in tables if "/." not in f"/{table}"]):
        return short_name(folder), _named_after_the_data_set(folder, tables, run_folder)
    record = read_record(folder / "index.json")
    if record.get("location") == "local" or (folder.is_dir() and not record):
        raise UserError(f"The data set {name} has no {', '.join(SUFFIXES)} file. Upload one to {folder}.")
    subset = (record.get("json_data") or {}).get("config_name")
    return name, _download(name, subset, run_folder / _COPIES, workspace.names("dataset"))


def _held_out(names: list[str]) -> list[str]:
    for split in _HELD_OUT:
        if matching := [name for name in names if split in re.split(r"[^a-z]+", name.lower())]:
            return matching
    return names


def _named_after_the_data_set(folder: Path, tables: list[str], run_folder: Path) -> list[Path]:
    """A task has the name of its file. Two data sets' test.csv would look like one task, so such a file is copied."""
    copies, name = run_folder / _COPIES, short_name(folder).replace(" ", "_")
    files = [folder / table for table in tables]
    # An earlier release made no copies, and its saved answers are filed under the files' own names.
    has_older_answers = any(run_folder.rglob(JOURNAL)) and not copies.exists()
    if has_older_answers or all(re.fullmatch(rf"{re.escape(name)}[._-][^/]*", table) for table in tables):
        return files
    copies.mkdir(parents=True, exist_ok=True)
    if len(files) == 1:
        names = [name + table_format(files[0]) + ".gz" * (files[0].suffix.lower() == ".gz")]
    else:
        names = [f"{name}_{table.replace('/', '_')}" for table in tables]
    return [shutil.copyfile(file, copies / copy) for file, copy in zip(files, names, strict=True)]


def _download(name: str, subset: str | None, copies: Path, known: list[str]) -> list[Path]:
    import datasets  # Slow to import, and most jobs reach it only later.

    try:
        splits = datasets.load_dataset(name, subset)
    except (OSError, ValueError) as error:
        remedy = did_you_mean(name, known) or " Check its name, or add it to the app."
        raise UserError(
            f"The data set {name} is not in the app.{remedy} The Hub did not supply it either ({explain(error)})."
        ) from error
    files = {split: copies / f"{Path(name).name}_{split}.jsonl" for split in _held_out(list(splits))}
    copies.mkdir(parents=True, exist_ok=True)
    for split, file in files.items():
        splits[split].to_json(file, force_ascii=False)
    return list(files.values())
