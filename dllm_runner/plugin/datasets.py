"""One of the app's data sets, as task files for the evaluator."""

import re
from pathlib import Path

from dllm_runner.errors import UserError, explain
from dllm_runner.plugin.workspace import Workspace, read_record
from dllm_runner.tasks.tables.rows import SUFFIXES, table_format

# The names of held-out splits, best first. A model may have seen the training split.
_HELD_OUT = ("test", "eval", "validation", "valid", "val", "dev")


def dataset_tasks(workspace: Workspace, name: str, downloads: Path) -> list[Path]:
    """The data set's held-out files, or all its files if it has none. One from the Hub is saved in `downloads`."""
    folder = workspace.dataset_folder(name)
    files = [
        file for file in sorted(folder.glob("[!.]*")) if table_format(file) in SUFFIXES and file.name != "index.json"
    ]
    if files:
        return [folder / file_name for file_name in _held_out([file.name for file in files])]
    record = read_record(folder / "index.json")
    if record.get("location") == "local":
        raise UserError(f"The data set {name} has no {', '.join(SUFFIXES)} file in {folder}. Upload one.")
    return _export(name, (record.get("json_data") or {}).get("config_name"), downloads)


def _held_out(names: list[str]) -> list[str]:
    for split in _HELD_OUT:
        if matching := [name for name in names if split in re.split(r"[^a-z]+", name.lower())]:
            return matching
    return names


def _export(name: str, subset: str | None, downloads: Path) -> list[Path]:
    import datasets  # Slow to import, and most jobs reach it only later.

    try:
        splits = datasets.load_dataset(name, subset)
    except (OSError, ValueError) as error:
        raise UserError(
            f"The data set {name} is not in the app, and the Hub did not supply it ({explain(error)}). "
            "Check its name, or add it under Datasets."
        ) from error
    files = {split: downloads / f"{Path(name).name}_{split}.jsonl" for split in _held_out(list(splits))}
    downloads.mkdir(parents=True, exist_ok=True)
    for split, file in files.items():
        splits[split].to_json(file, force_ascii=False)
    return list(files.values())
