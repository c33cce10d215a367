"""Where the app keeps models, adaptors, data sets and jobs, and where the plugin keeps unfinished runs."""

import asyncio
import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lab import dirs, storage
from werkzeug.utils import secure_filename

from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.options.declaring import Trait
from dllm_runner.plugin.bundle import PLUGIN_ID
from dllm_runner.plugin.fields import FIELDS
from dllm_runner.results.journal import JOURNAL

Record = dict[str, Any]
Kind = Literal["model", "dataset"]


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
        """`name` is a folder, the name or the id of one of the app's models, or a Hub id."""
        if (folder := Path(name).expanduser()).is_absolute():
            home = self._home_of(folder)
            known_as = read_record(home / "index.json").get("model_id") if home else None
            return AppModel(str(folder), (known_as or folder.name, name, folder.name), home)
        name = self._registry_id("model", name)
        # The folder of org/name is org_name in 0.30 and org/name in 0.40. Both give their own models' ids a prefix.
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
            for entry in (name, secure_filename(name)):  # A download's folder is named like org_name.
                if (folder := self._folder("adaptors", parent, entry)).is_dir():
                    return str(folder)
        source = self.find_model(name).source
        if "/" in source:
            return source
        present = [path.name for parent in parents for path in (self.root / "adaptors" / parent).glob("*/")]
        present += self.names("model")
        raise UserError(
            f"The adaptor {name!r} is not in the app{' for this model' if model else ''}.{did_you_mean(name, present)} "
            'Pick it again, or give the path of its folder in "Adaptor".'
        )

    def dataset_folder(self, name: str) -> Path:
        name = self._registry_id("dataset", name)
        # A name without ASCII letters has an empty secure form, which must not stand for the folder of all data sets.
        *parts, flat = (secure_filename(part) or "_" for part in (*name.split("/"), name))
        return nested if (nested := self._folder("datasets", *parts)).is_dir() else self._folder("datasets", flat)

    def names(self, kind: Kind) -> list[str]:
        """The names of the app's models or data sets."""
        return sorted({*self._registry(kind), *(folder.name for folder in self.root.glob(f"{kind}s/*/"))})

    def job_records(self) -> Iterator[Record]:
        """The record of every job, from both generations of the app, the newest first."""
        files = [*self.root.glob("jobs/*/index.json"), *self.root.glob("experiments/*/jobs/*/index.json")]
        # 0.30's jobs are sorted by number, since deleting a job updates the time of its file.
        files.sort(key=lambda file: int(file.parent.name) if file.parent.name.isdigit() else file.stat().st_mtime)
        return map(read_record, reversed(files))

    def journals(self) -> list[Path]:
        """The journals of all the jobs that have ended, and of all unfinished runs."""
        folders = ("jobs/*/artifacts", "experiments/*/jobs/*/artifacts", PLUGIN_ID)
        return [file for folder in folders for file in self.root.glob(f"{folder}/**/{JOURNAL}")]

    def job_results(self, job_id: str, experiment: str) -> Path:
        """The run folder among an earlier job's artifacts."""
        files = self._job_files(job_id, experiment, "artifacts/results.json")
        if len(files) != 1:
            raise UserError(
                f"compare_with names job {job_id}, which left no results of this evaluator. "
                "Give the id that an earlier job's row shows; a sweep cannot be compared with."
            )
        return files[0].parent

    def job_form(self, job_id: str, experiment: str) -> Record:
        """The form with which an earlier job of 0.40 was queued."""
        files = [file for file in self._job_files(job_id, experiment, "index.json") if experiment in file.parts[-4:-3]]
        if len(files) != 1 or not (form := read_record(files[0]).get("job_data", {}).get("parameters")):
            raise UserError(
                f"resume names job {job_id}, and this experiment has no such job with a form. "
                "Give the id on the job's row. In Transformer Lab 0.30, queue its task again instead."
            )
        return dict(form)

    def run_folder(self, experiment: str, form: dict[str, Any]) -> Path:
        """The same folder for the same form, so that a job which is queued again finds the last job's answers."""
        fixed = {name: value for name, value in form.items() if Trait.NEUTRAL not in FIELDS[name].traits}
        # The workspace's path is left out, since each job mirrors a remote workspace in another place.
        text = json.dumps([experiment, fixed], sort_keys=True, ensure_ascii=False).replace(str(self.root), "")
        return self._folder(PLUGIN_ID, hashlib.sha256(text.encode()).hexdigest()[:16])

    def keep_run(self, folder: Path) -> None:
        if self.is_remote:
            asyncio.run(storage.copy_dir(str(folder), self._remote(folder)))

    def discard_run(self, folder: Path) -> None:
        shutil.rmtree(folder)
        if self.is_remote:
            asyncio.run(storage.rm_tree(self._remote(folder)))

    def _job_files(self, job_id: str, experiment: str, path: str) -> list[Path]:
        """A file of each job with this id. 0.40 shows only the first eight characters of an id, so those are enough."""
        name = secure_filename(job_id)
        if self.is_remote:
            self._folder("experiments", experiment, "jobs", name)
        patterns = (f"jobs/{name}", f"experiments/*/jobs/{name}{'*' if len(name) >= 8 else ''}")
        return [file for pattern in patterns for file in self.root.glob(f"{pattern}/{path}")]

    def _registry(self, kind: Kind) -> dict[str, list[Record]]:
        """0.40's registry: by name, the versions from the oldest to the newest."""
        return {
            read_record(group / "index.json").get("name", group.name): versions
            for group in self._folder("asset_groups", f"{kind}s").glob("*/")
            if (versions := read_record(group / f"{kind}_list.json").get("versions"))
        }

    def _registry_id(self, kind: Kind, name: str) -> str:
        """The id, such as NAME/v2, of "NAME v2", "NAME/v2", or "NAME" for the newest. Other names stay as they are."""
        registry = self._registry(kind)
        match = None if name in registry else re.fullmatch(r"(.+)[ /](v\d+)", name)
        group, label = match.groups() if match else (name, None)
        versions = {version["version_label"]: version["asset_id"] for version in registry.get(group, ())}
        # A deleted version keeps its folder. So the folders count only for a name that the registry does not list.
        folders = self.root.glob(f"{kind}s/{secure_filename(group)}/v*/") if group == secure_filename(group) else ()
        numbers = sorted(int(folder.name[1:]) for folder in folders if folder.name[1:].isdecimal())
        if not versions and not (self.root / f"{kind}s" / group / "index.json").exists():
            versions = {f"v{number}": f"{group}/v{number}" for number in numbers}
        if versions and label and label not in versions:
            raise UserError(f"{group} has no version {label}. The registry has {', '.join(versions)}.")
        return str(versions[label or list(versions)[-1]]) if versions else name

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
