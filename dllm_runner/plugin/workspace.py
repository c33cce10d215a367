"""Where the app keeps models, adaptors, data sets and jobs, and where the plugin keeps unfinished runs."""

import asyncio
import hashlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab import dirs, storage
from werkzeug.utils import secure_filename

from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.options.declaring import Trait
from dllm_runner.plugin.bundle import PLUGIN_ID
from dllm_runner.plugin.fields import FIELDS
from dllm_runner.results.journal import JOURNAL

Record = dict[str, Any]


@dataclass(frozen=True)
class AppModel:
    """A model as the app knows it."""

    source: str  # A folder or a Hub id.
    names: tuple[str, ...]  # Every name under which the app may have filed its adaptors.
    home: Path | None = None  # The app's own folder for it. For a Hub model, that holds only a record.


class Workspace:
    """A workspace in object storage is mirrored on this machine, one folder at a time as the job needs them."""

    def __init__(self) -> None:
        self._location = asyncio.run(dirs.get_workspace_dir())
        self.is_remote = storage.is_remote_path(self._location)
        self.root = Path.cwd() / "workspace-mirror" if self.is_remote else Path(self._location)

    def find_model(self, name: str) -> AppModel:
        """`name` is a folder, the id of one of the app's models, or a Hub id."""
        if (folder := Path(name).expanduser()).is_absolute():
            home = self._home_of(folder)
            known_as = read_record(home / "index.json").get("model_id") if home else None
            return AppModel(str(folder), (known_as or folder.name, name, folder.name), home)
        # The classic app flattens an id, the current one nests it, and both give their own models a prefix.
        flat, nested = [name.removeprefix("TransformerLab/")], name.split("/")
        record = None
        for home in (self._folder("models", *map(secure_filename, parts)) for parts in (flat, nested)):
            imported = _imported_from(home)
            if imported or (home / "config.json").is_file() or (home / "adapter_config.json").is_file():
                return AppModel(str(imported or home), (name, str(imported or home), home.name), home)
            if (home / "index.json").is_file():
                record = home
        return AppModel(name, (name,), record)

    def find_adaptor(self, name: str, model: AppModel | None) -> str:
        """`name` is a folder, an adaptor of `model`, one of the app's models, or a Hub id."""
        if Path(name).expanduser().is_absolute():
            return str(Path(name).expanduser())
        parents = list(dict.fromkeys(map(secure_filename, model.names if model else ())))
        for parent in parents:
            for entry in (name, secure_filename(name)):  # The app files a download under its secure name.
                if (folder := self._folder("adaptors", parent, entry)).is_dir():
                    return str(folder)
        source = self.find_model(name).source
        if "/" in source:
            return source
        present = [path.name for parent in parents for path in (self.root / "adaptors" / parent).glob("*/")]
        raise UserError(
            f"The adaptor {name!r} is not in the app{' for this model' if model else ''}.{did_you_mean(name, present)} "
            'Pick it again, or give the path of its folder in "Adaptor".'
        )

    def dataset_folder(self, name: str) -> Path:
        return self._folder("datasets", secure_filename(name))

    def job_records(self) -> Iterator[Record]:
        """The record of every job, from both generations of the app, the newest first."""
        files = [*self.root.glob("jobs/*/index.json"), *self.root.glob("experiments/*/jobs/*/index.json")]
        # The classic app numbers its jobs, and deleting one touches its file.
        files.sort(key=lambda file: int(file.parent.name) if file.parent.name.isdigit() else file.stat().st_mtime)
        return map(read_record, reversed(files))

    def journals(self) -> list[Path]:
        """The journals of all the jobs that have ended, and of all unfinished runs."""
        folders = ("jobs/*/artifacts", "experiments/*/jobs/*/artifacts", PLUGIN_ID)
        return [file for folder in folders for file in self.root.glob(f"{folder}/**/{JOURNAL}")]

    def job_results(self, job_id: str, experiment: str) -> Path:
        """The run folder among an earlier job's artifacts. The current app shows only the start of an id."""
        name = secure_filename(job_id)
        if self.is_remote:
            self._folder("experiments", experiment, "jobs", name, "artifacts")
        patterns = (f"jobs/{name}", f"experiments/*/jobs/{name}{'*' if len(name) >= 8 else ''}")
        files = [file for pattern in patterns for file in self.root.glob(f"{pattern}/artifacts/results.json")]
        if len(files) != 1:
            raise UserError(
                f"compare_with names job {job_id}, which left no results of this evaluator. "
                "Give the id that an earlier job's row shows; a sweep cannot be compared with."
            )
        return files[0].parent

    def run_folder(self, experiment: str, form: dict[str, Any]) -> Path:
        """The same folder for the same form, so that a job which is queued again finds the answers of the last."""
        fixed = {name: value for name, value in form.items() if Trait.NEUTRAL not in FIELDS[name].traits}
        # A mirror is in another place for each job.
        text = json.dumps([experiment, fixed], sort_keys=True, ensure_ascii=False).replace(str(self.root), "")
        return self._folder(PLUGIN_ID, hashlib.sha256(text.encode()).hexdigest()[:16])

    def keep_run(self, folder: Path) -> None:
        if self.is_remote:
            asyncio.run(storage.copy_dir(str(folder), self._remote(folder)))

    def discard_run(self, folder: Path) -> None:
        shutil.rmtree(folder)
        if self.is_remote:
            asyncio.run(storage.rm_tree(self._remote(folder)))

    def _home_of(self, folder: Path) -> Path | None:
        models = self.root / "models"
        if folder.resolve().is_relative_to(models.resolve()) or folder.parent == models:
            return folder
        return next((home for home in models.glob("*/") if _imported_from(home) == folder), None)

    def _folder(self, *parts: str) -> Path:
        local = self.root.joinpath(*parts)
        if self.is_remote and not local.exists() and asyncio.run(storage.exists(self._remote(local))):
            asyncio.run(storage.copy_dir(self._remote(local), str(local)))
        return local

    def _remote(self, local: Path) -> str:
        return storage.join(self._location, *local.relative_to(self.root).parts)


def read_record(file: Path) -> Record:
    """Empty when the file is absent or half written: the app rewrites its records in place."""
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}


def _imported_from(home: Path) -> Path | None:
    details = read_record(home / "index.json").get("json_data") or {}
    path = details.get("source_id_or_path")
    return Path(path) if path and details.get("source") == "local" else None
