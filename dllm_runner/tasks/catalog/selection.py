"""Expands the names that a user gives into tasks and groups. No data is loaded."""

import fnmatch
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lm_eval.api.group import Group
from lm_eval.api.task import Task

from dllm_runner.errors import UserError, did_you_mean, explain
from dllm_runner.lm_eval_internals import Entry, GroupExpander, Kind, TaskIndex, load_yaml
from dllm_runner.options.declaring import AS_LOSS
from dllm_runner.tasks.catalog.checks import check_readable, check_task_file
from dllm_runner.tasks.catalog.index import build_index, index_folder
from dllm_runner.tasks.catalog.trust import Trust
from dllm_runner.tasks.tables.task import is_table
from dllm_runner.wording import advice, flag


@dataclass(frozen=True)
class SelectedTask:
    """A task that has been selected, but not loaded yet."""

    task_name: str
    path: Path | None  # Its YAML file or table. For a task that is defined inside a group, the group's file.
    overrides: dict[str, Any]  # The keys that its groups set. For a task defined inside a group, the whole config.
    inline: bool = False
    reached_through: tuple[str, ...] = ()  # Groups and tags, outermost first.
    as_loss: bool = False  # A table that was named as FILE:loss.

    @property
    def is_table(self) -> bool:
        return self.path is not None and is_table(self.path.name)


Task.register(SelectedTask)  # So that lm-eval's groups count one among their tasks.


@dataclass
class Selection:
    tasks: dict[str, SelectedTask] = field(default_factory=dict)
    groups: dict[str, Group] = field(default_factory=dict)  # A group comes before its subgroups.


def select(names: Sequence[str], include_path: Sequence[str] = (), trust: Trust | None = None) -> Selection:
    """Each name may be a task, group, tag, glob, YAML file or table. A task that is reached twice is selected once.

    Pass `trust` if some names or folders come from a recipe or a run folder, and not from the user.
    """
    if not names:
        raise UserError(f"No task was named. {flag('tasks', verb='Pass')}; {_how_to_find_one()}")
    index = build_index(include_path)
    selection, expander = Selection(), GroupExpander(SelectedTask, _task_in_group, trust.check if trust else None)
    for name in names:
        if table := _table(name):
            _collect(table, (), selection)
            continue
        registry = index.new_child()  # The files beside one group file must not change what another name means.
        for entry in _entries(name, registry):
            built = expander.build(entry, registry=registry)
            for item in built if isinstance(built, list) else [built]:
                _collect(item, (entry.name,) if entry.kind is Kind.TAG else (), selection)
    return selection


def list_tasks(pattern: str | None, include_path: Sequence[str] = ()) -> dict[str, str]:
    """Maps each matching name to its kind: task, group or tag. The pattern is a glob, or a part of a name."""
    index = build_index(include_path)
    glob = pattern if pattern and _is_glob(pattern) else f"*{pattern or ''}*"
    names = sorted(name for name in index if fnmatch.fnmatchcase(name.lower(), glob.lower()))
    if not names:
        raise UserError(f"No task matches {pattern!r}.{did_you_mean(pattern or '', index)}")
    return {name: index[name].kind.name.lower().removeprefix("py_") for name in names}


def _how_to_find_one() -> str:
    return advice(
        "`dllm-eval tasks PATTERN` lists the known ones.",
        app="Give the name of an lm-eval task, or the path of a task file.",
    )


def _is_glob(name: str) -> bool:
    return any(character in name for character in "*?[")


def _table(name: str) -> SelectedTask | None:
    """The task for a table or a text file, which is named after the file. None for any other entry of `tasks`."""
    if not is_table(file := name.removesuffix(AS_LOSS)):
        return None
    stem, as_loss = Path(file.removesuffix(".gz")).stem, file != name
    return SelectedTask(f"{stem}_loss" if as_loss else stem, Path(file).expanduser().absolute(), {}, as_loss=as_loss)


def _entries(name: str, index: MutableMapping[str, Entry]) -> Iterator[Entry]:
    if name.lower().endswith((".yaml", ".yml")):
        yield _entry_from_file(Path(name).expanduser(), index)
    elif name.endswith(AS_LOSS):
        raise UserError(f"{name}: only a table or a text file of your own can have {AS_LOSS}. Leave that out.")
    elif name in index:
        yield index[name]
    elif _is_glob(name) and (matches := sorted(fnmatch.filter(index, name))):
        yield from (index[match] for match in matches)
    else:
        raise UserError(f"Unknown task {name!r}.{did_you_mean(name, index)} {_how_to_find_one()}")


def _entry_from_file(path: Path, index: MutableMapping[str, Entry]) -> Entry:
    check_readable(path)
    try:
        config = load_yaml(path, resolve_func=False)
        found: dict[str, Entry] = {}
        TaskIndex.process_cfg(config, path.resolve(), found)
    except Exception as error:
        raise UserError(f"{path} is not a task file ({explain(error)}). It needs a `task` or `group` key.") from error
    entry = next(iter(found.values()))
    if entry.kind is Kind.GROUP:  # Its members are usually the files beside it.
        check_task_file(path)
        index.update(index_folder(path.resolve().parent, recursive=False))
    return entry


def _task_in_group(member: Any, group: Entry, overrides: dict[str, Any], known: Mapping[str, Entry]) -> SelectedTask:
    """Handles a group's member that is not in the index. Either the group defines it, or its name is a mistake."""
    name = member if isinstance(member, str) else member.get("task")
    if isinstance(member, str) or name is None:
        raise UserError(
            f"The group {group.name} lists an unknown task, {member!r}.{did_you_mean(str(name), known)} "
            f"Name its folder in {flag('include_path')}."
        )
    return SelectedTask(f"{group.name}::{name}", group.yaml_path, overrides | member, inline=True)


def _collect(item: SelectedTask | Group, reached_through: tuple[str, ...], selection: Selection) -> None:
    if not isinstance(item, SelectedTask):
        selection.groups.setdefault(item.name, item)
        for child in item:
            _collect(child, (*reached_through, item.name), selection)
        return
    known = selection.tasks.get(item.task_name, item)
    if (known.path, known.overrides) != (item.path, item.overrides):
        raise UserError(
            f"The task {item.task_name} is named twice, with different configurations. Run them apart, or rename one."
        )
    through = tuple(dict.fromkeys(known.reached_through + reached_through))
    selection.tasks[item.task_name] = replace(item, reached_through=through)
