"""Several runs at once: finding them, naming them, and telling which differ only in seed."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dllm_runner.analysis.headlines import with_shared_headlines
from dllm_runner.analysis.likeness import run_wide_facts
from dllm_runner.analysis.runs import Results, Run, read_run, saved_sweep
from dllm_runner.errors import UserError

Location = str | os.PathLike[str]
Runs = Location | Iterable[Location] | Mapping[str, Location]

_SEED = re.compile(r"[ +_-]?(seed[=_-]?|(?<![a-z])s)\d+|^\d+$", re.IGNORECASE)


def open_runs(runs: Runs) -> list[Run]:
    """With distinct names, which a mapping gives. A folder of runs, such as a sweep's, stands for all of them."""
    given = (
        [runs] if isinstance(runs, str | os.PathLike) else list(runs.values() if isinstance(runs, Mapping) else runs)
    )
    if not given or not all(isinstance(path, str | os.PathLike) for path in given):
        raise UserError("Name one or more run folders: what --output, or `output`, was set to.")
    if isinstance(runs, Mapping):
        return with_shared_headlines([replace(read_run(path), name=name) for name, path in runs.items()])
    opened = with_shared_headlines([run for path in given for run in _runs_in(Path(path).expanduser())])
    return [replace(run, name=name) for run, name in zip(opened, distinct_names(opened), strict=True)]


def _runs_in(path: Path) -> list[Run]:
    def natural(folder: Path) -> list[Any]:
        return [float(part) if odd % 2 else part for odd, part in enumerate(re.split(r"(\d+(?:\.\d+)?)", folder.name))]

    if sweep := saved_sweep(path):
        begun = (run for run in sweep["runs"] if run["status"] != "unfinished")
        return [replace(read_run(path / run["folder"]), name=run["setting"]) for run in begun]
    inside = [] if (path / "results.json").exists() else [file.parent for file in path.glob("*/results.json")]
    return list(map(read_run, sorted(inside, key=natural) or [path]))


def distinct_names(runs: Sequence[Run]) -> list[str]:
    for names in ([run.name for run in runs], [f"{run.folder.parent.name}/{run.name}" for run in runs]):
        if len(set(names)) == len(names):
            return names
    return [f"{run.name} ({number})" for number, run in enumerate(runs, start=1)]


def seed_of(results: Results) -> int | None:
    seeds = (settings.get("seed") for settings in results.get("settings", {}).values())
    return next((seed for seed in seeds if seed is not None), results.get("options", {}).get("seed"))


def by_seed(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """The runs, in named groups that differ only in seed."""
    groups: list[list[Run]] = []
    for run in runs:
        if home := next((group for group in groups if differ_only_in_seed([*group, run])), None):
            home.append(run)
        else:
            groups.append([run])
    names = list(map(_common_name, groups))
    counts = Counter(names)
    return {
        name if counts[name] == 1 else ", ".join(run.name for run in group): group
        for name, group in zip(names, groups, strict=True)
    }


def differ_only_in_seed(runs: Sequence[Run]) -> bool:
    first, *rest = (_identity(run.results) for run in runs)
    return len({seed_of(run.results) for run in runs}) == len(runs) and all(other == first for other in rest)


def _identity(results: Results) -> list[Any]:
    model, adaptor = (results.get(part) or {} for part in ("model", "adaptor"))
    return [
        *(part.get("digest") or part.get("name") for part in (model, adaptor)),
        *(model.get("dtype"), model.get("load_in_4bit"), results.get("options", {}).get("training_step")),
        results.get("versions"),
        run_wide_facts(results),
        {task: _in_use(settings) for task, settings in results.get("settings", {}).items()},
    ]


def _in_use(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A release adds settings, which are None or False when unused."""
    return {
        name: value for name, value in settings.items() if name != "seed" and value is not None and value is not False
    }


def _common_name(group: Sequence[Run]) -> str:
    """`tuned` for tuned-seed1 and tuned-seed2, and the folder above for seed=1 and seed=2."""
    if len(group) == 1:
        return group[0].name
    stems = {_SEED.sub("", run.name).strip(" +_-=./") for run in group}
    return (stems.pop() or group[0].folder.parent.name) if len(stems) == 1 else ", ".join(run.name for run in group)
