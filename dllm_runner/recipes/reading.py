"""Reads recipes: the options and published scores of a set of tasks. docs/recipes.md describes the form."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from dllm_runner import upgrade
from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.option_types import OFF, Spec, Trait
from dllm_runner.options import DEFAULTS_VERSION, SPECS, names_with
from dllm_runner.user_files import check_yaml_size, decode, read_yaml_bytes
from dllm_runner.user_functions import UNTRUSTED

_SHIPPED = Path(__file__).with_name("published")
_KEYS = ("description", "source", "measured_on", "measured_with", "deviations", "include", "options", "tasks")
_VERSION = Spec(kind="integer", help="", section="", minimum=1, maximum=DEFAULTS_VERSION)
_NUMBERS = ("published", "task_version")
_ENTRY_KEYS = (*_NUMBERS, "source", "measured_with", "deviations")
_MEASURED_ON = ("dtype", "model_digest", "adaptor_digest")
_SPECS = SPECS | {name: Spec(kind="number", help="", section="") for name in _NUMBERS}

PER_TASK = names_with(Trait.PER_TASK)
RUN_WIDE = names_with(Trait.RECIPE)


@dataclass(frozen=True)
class Origin:
    """Where published scores come from. An entry keeps its own when another recipe includes it."""

    source: str | None = None
    measured_with: str | None = None  # A scorer or a form of the task that is not ours, in words.
    deviations: tuple[str, ...] = ()  # What differs from the source whatever the options.
    measured_on: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Entry:
    options: dict[str, Any]
    published: float | None  # In percent, where the metric is a share.
    origin: Origin
    task_version: float | None  # That on which the published score was measured.

    @property
    def metric(self) -> str | None:
        """A general `primary_metric` need not fit every task, but it must fit one whose score is given in it."""
        general = {} if self.published is None else self.origin.options
        metric = (general | self.options).get("primary_metric")
        return None if metric == OFF else metric


@dataclass(frozen=True)
class Recipe:
    description: str = ""
    origin: Origin = Origin()
    entries: dict[str, Entry] = field(default_factory=dict)  # By task or group.
    defaults_version: int | None = None  # A run's recipe names that of its run.

    @property
    def options(self) -> dict[str, Any]:
        return self.origin.options


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.yaml"))


def recipe_path(name: str, folder: Path = Path()) -> Path:
    """A shipped recipe's file, or the user's."""
    if name.lower() in recipe_names():
        return _SHIPPED / f"{name.lower()}.yaml"
    path = folder / Path(name).expanduser()
    if not path.is_file():
        raise UserError(
            f"There is no recipe or file named {name}.{did_you_mean(name.lower(), recipe_names())} "
            "`dllm-eval recipes` lists them."
        )
    return path.resolve()


def load_recipe(name: str) -> Recipe:
    return _load(recipe_path(name), including=())


def recipe_text(name: str) -> str:
    """The file as it was written, once it has been found valid."""
    load_recipe(name)
    return decode(recipe_path(name).read_bytes(), name)


def recipes_for(model: str) -> list[str]:
    """The shipped recipes of a checkpoint, given as a Hub id, or as a folder that is named after it."""
    # A folder of the Hub's cache ends in models--ORG--NAME/snapshots/COMMIT.
    stem = model.lower().partition("/snapshots/")[0].rstrip("/")
    own = (name for name in recipe_names() if name.partition("-")[0] in stem.rpartition("/")[2])  # Not later papers'.
    return [name for name in own if stem.endswith(load_recipe(name).options["model"].lower().split("/")[-1])]


def _load(path: Path, including: tuple[Path, ...]) -> Recipe:
    try:
        if path in including:
            raise UserError("it includes itself. Remove the `include`.")
        data = _mapping(_parse_yaml(path), "the file", (*_KEYS, "defaults_version"))
        if not data:
            raise UserError("the file is empty. Save it again, or leave the recipe out.")
        data, parent = upgrade.recipe(data, path.read_bytes()), Recipe()
        if "include" in data:
            parent = _load(recipe_path(str(data["include"]), path.parent), (*including, path))
        return _extend(parent, data, path.parent)
    except UserError as error:
        raise UserError(f"In the recipe {path}: {error}") from None


def _extend(parent: Recipe, data: dict[str, Any], folder: Path) -> Recipe:
    options = _parsed(_mapping(data.get("options"), "options", (*PER_TASK, *RUN_WIDE)), "options")
    measured_on = _mapping(data.get("measured_on"), "measured_on", _MEASURED_ON)
    origin = replace(
        _with_notes(parent.origin, data, "the file"),
        measured_on=parent.origin.measured_on | {key: str(value) for key, value in measured_on.items()},
        options=parent.options | {name: anchored(folder, name, value) for name, value in options.items()},
    )
    entries = {
        anchored(folder, "tasks", task): _entry(task, _mapping(values, task, (*PER_TASK, *_ENTRY_KEYS)), origin, folder)
        for task, values in _mapping(data.get("tasks"), "tasks").items()
    }
    version = _VERSION.parse("defaults_version", data.get("defaults_version")) or parent.defaults_version
    return Recipe(str(data.get("description") or ""), origin, parent.entries | entries, version)


def _entry(task: str, values: dict[str, Any], origin: Origin, folder: Path) -> Entry:
    options = _parsed({name: value for name, value in values.items() if name in (*PER_TASK, *_NUMBERS)}, task)
    published, task_version = options.pop("published", None), options.pop("task_version", None)
    if published is not None and "primary_metric" not in origin.options | options:
        raise UserError(f"{task} has a published score of no metric. Add one, such as `primary_metric: acc`.")
    return Entry(
        {name: anchored(folder, name, value) for name, value in options.items()},
        published,
        _with_notes(origin, values, task),
        task_version,
    )


def _with_notes(origin: Origin, values: dict[str, Any], where: str) -> Origin:
    deviations = values.get("deviations") or []
    if not isinstance(deviations, list) or not all(isinstance(sentence, str) for sentence in deviations):
        raise UserError(f"in {where}, deviations must be a list of sentences. Quote any that has a colon.")
    if values.get("source"):  # Its scores are its own, and were not measured as the included recipe's were.
        origin = replace(origin, source=str(values["source"]), measured_with=None)
    if values.get("measured_with"):
        origin = replace(origin, measured_with=str(values["measured_with"]))
    return replace(origin, deviations=(*origin.deviations, *deviations))


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Refuses a repeated key, of which YAML would keep the last without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise UserError(f"line {key.start_mark.line + 1} repeats {key.value}. Keep one of the two.")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse_yaml(path: Path) -> Any:
    try:
        text = decode(read_yaml_bytes(path), path.name)
        check_yaml_size(text, _Loader)
        return yaml.load(text, _Loader)
    except (OSError, yaml.YAMLError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise UserError(f"{problem}. Correct the file.") from None


def _mapping(value: Any, where: str, keys: Iterable[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise UserError(f"{where} must be lines of `name: value`. `dllm-eval recipes llada-1.5` prints an example.")
    mapping = {str(key): item for key, item in (value or {}).items()}
    for key in mapping:
        if keys is not None and key not in keys:
            if key in SPECS:
                place = "under `options`" if key in (*PER_TASK, *RUN_WIDE) else "with the command, not in a recipe"
                raise UserError(f"{where} cannot set {key}. Give it {place}.")
            raise UserError(f"{where} has the unknown key {key!r}.{did_you_mean(key, keys)}")
    return mapping


def _parsed(values: dict[str, Any], where: str) -> dict[str, Any]:
    try:
        return {
            name: OFF if _SPECS[name].is_off(value) else _SPECS[name].parse(name, value)
            for name, value in values.items()
            if value is not None
        }
    except UserError as error:
        raise UserError(f"under {where}, {error}") from None


def anchored(folder: Path, name: str, value: Any) -> Any:
    """An option's value, with its paths made absolute. What is not in `folder` is a Hub id or a task's name."""
    if SPECS[name].kind == "function" and value and ".py:" in value:
        file, _, function = value.rpartition(":")
        return f"{UNTRUSTED}{(folder / Path(file).expanduser()).resolve()}:{function}"
    if Trait.PATH not in SPECS[name].traits or not value or value == OFF:
        return value
    if isinstance(value, tuple):
        return tuple(anchored(folder, name, item) for item in value)
    path = folder / Path(value).expanduser()
    return str(path.resolve()) if (path.is_file() if name == "tasks" else path.exists()) else value
