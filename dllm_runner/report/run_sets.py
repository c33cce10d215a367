"""Several runs at once: finding them, naming them, and giving them one headline metric for each task."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dllm_runner.errors import UserError
from dllm_runner.report.likeness import differ_only_in_seed
from dllm_runner.results import Results, TaskResults, lm_eval_format, upgrade
from dllm_runner.results.files import RESULTS, parse_object
from dllm_runner.results.headline import FIRST, TOLERANT, sound_metric
from dllm_runner.results.journal import JOURNAL

Location = str | os.PathLike[str]
Runs = Location | Iterable[Location] | Mapping[str, Location]

_SEED = re.compile(r"[ +_-]?(seed[=_-]?|(?<![a-z])s)\d+|^\d+$", re.IGNORECASE)
# Where a run lacks the tolerant score, as lm-eval's own logs do, these metrics of lm-eval come nearest to it.
_NEAREST_TO_TOLERANT = ("math_verify,none", "exact_match,flexible-extract")


def open_runs(runs: Runs) -> list[Results]:
    """Loads runs under distinct names, which a mapping may give. A folder of runs stands for all the runs in it."""
    given = (
        [runs] if isinstance(runs, str | os.PathLike) else list(runs.values() if isinstance(runs, Mapping) else runs)
    )
    if not given or not all(isinstance(path, str | os.PathLike) for path in given):
        raise UserError("Name one or more run folders: what --output, or `output`, was set to.")
    if isinstance(runs, Mapping):
        return with_shared_headlines([replace(Results.load(path), name=name) for name, path in runs.items()])
    opened = with_shared_headlines([run for path in given for run in _runs_in(Path(path).expanduser())])
    return [replace(run, name=name) for run, name in zip(opened, distinct_names(opened), strict=True)]


def saved_series(file: Path) -> dict[str, Any] | None:
    """Reads a sweep.json or a curve.json. Returns None if there is no such file."""
    if not file.is_file():
        return None
    summary = parse_object(file.read_bytes(), f"{file} is damaged", f"Run the {file.stem}'s command again.")
    upgrade.check_version(summary.get("format_version"), file)
    return summary


def _runs_in(path: Path) -> list[Results]:
    """A sweep's or a curve's folder may also hold runs that are no longer part of it, so its summary decides."""
    if series := saved_series(path / "sweep.json") or saved_series(path / "curve.json"):
        begun = [(run, Results.load(path / run["folder"])) for run in series["runs"] if run["status"] != "unfinished"]
        return [
            replace(own, name=run.get("setting", run["folder"]), varied=run.get("values", {})) for run, own in begun
        ]
    inside = [] if (path / RESULTS).exists() else [file.parent for file in path.glob(f"*/{RESULTS}")]
    return list(map(Results.load, sorted(inside, key=lambda folder: natural_order(folder.name)) or [path]))


def find_runs(folder: Path) -> tuple[list[Results], list[str]]:
    """Every run at any depth under a folder, named by its path, and a sentence for each that cannot be opened."""
    runs, unreadable = [], []
    for path in _run_paths(folder, visited=set()):
        name = path.relative_to(folder).as_posix().removesuffix(".json")
        try:
            runs.append(replace(Results.load(path), name=name))
        except UserError as error:
            unreadable.append(f"{name} is left out. {error}")
    return with_shared_headlines(runs), unreadable


def _run_paths(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Our run folders, and lm-eval's results files. `visited` stops a symbolic link that leads in a circle."""
    visited.add(folder.resolve())
    for path in sorted(folder.glob("[!.]*"), key=lambda path: natural_order(path.name)):
        if path.is_dir() and path.resolve() not in visited:
            yield from [path] * is_run(path)
            yield from _run_paths(path, visited)
        elif path.match(lm_eval_format.RESULTS):
            yield path


def is_run(folder: Path) -> bool:
    """Whether a run of ours has written to this folder, even if it was killed before its results."""
    return (folder / RESULTS).exists() or (folder / JOURNAL).exists()


def natural_order(text: str) -> list[Any]:
    """A sorting key under which step-20 comes before step-100."""
    return [float(part) if odd % 2 else part for odd, part in enumerate(re.split(r"(\d+(?:\.\d+)?)", text))]


def distinct_names(runs: Sequence[Results]) -> list[str]:
    for names in ([run.name for run in runs], [f"{run.folder.parent.name}/{run.name}" for run in runs]):
        if len(set(names)) == len(names):
            return names
    return [f"{run.name} ({number})" for number, run in enumerate(runs, start=1)]


def by_seed(runs: Sequence[Results]) -> dict[str, list[Results]]:
    """Sorts runs into named groups. The runs of a group differ only in their seed."""
    groups: list[list[Results]] = []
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


def _common_name(group: Sequence[Results]) -> str:
    """`tuned` for tuned-seed1 and tuned-seed2. For seed=1 and seed=2, it is the name of the folder above them."""
    if len(group) == 1:
        return group[0].name
    stems = {_SEED.sub("", run.name).strip(" +_-=./") for run in group}
    return (stems.pop() or group[0].folder.parent.name) if len(stems) == 1 else ", ".join(run.name for run in group)


def with_shared_headlines(runs: Sequence[Results]) -> list[Results]:
    """Copies of the runs with one headline metric for each task, so that no verdict or column mixes two metrics."""
    ours_first = sorted(runs, key=lambda run: not run.is_ours)
    shared = {}
    for name in dict.fromkeys(task.name for run in ours_first for task in run.scored_tasks):
        if key := _shared_headline([run.task(name) for run in ours_first if run.task(name).keys]):
            shared[name] = key
    return [run.led_by(shared) for run in runs]


def _shared_headline(tasks: Sequence[TaskResults]) -> str | None:
    """`tasks` has one task's results in each run. Returns None if they agree already, or have no metric in common."""
    headlines = [task.keys[0] for task in tasks]
    if len(set(headlines)) < 2:
        return None
    common = [key for key in tasks[0].keys if all(key in task.values for task in tasks)]
    asked_for = [task.keys[0] for task in tasks if _was_asked_for(task)]
    sound = sound_metric(common, [subtask.name for subtask in tasks[0].subtasks])
    nearest = _NEAREST_TO_TOLERANT if any(key.endswith(f",{TOLERANT}") for key in headlines) else ()
    return next((key for key in (*asked_for, sound, *nearest, *headlines, *common) if key in common), None)


def _was_asked_for(task: TaskResults) -> bool:
    """Whether the user or a recipe named the task's headline. Release 1.0.0 led with lm-eval's metric unasked."""
    headline = task.keys[0]
    wanted = (task.run.options.get("primary_metric"), task.published and task.published["metric"])
    return not {FIRST, headline, headline.rpartition(",")[0]}.isdisjoint(wanted)
