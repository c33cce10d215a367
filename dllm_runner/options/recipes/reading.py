"""Reads recipes: the options and published scores of a set of tasks. docs/recipes.md describes the form."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.options import DEFAULTS_VERSION, SPECS, names_with
from dllm_runner.options.declaring import AS_LOSS, OFF, Spec, Trait
from dllm_runner.options.user_functions import UNTRUSTED
from dllm_runner.user_files import check_yaml_size, decode, read_yaml_bytes
from dllm_runner.wording import advice

_SHIPPED = Path(__file__).with_name("published")
_KEYS = ("description", "source", "measured_on", "measured_with", "deviations", "include", "options", "tasks")
_SWEEP_KEYS = ("vary", "curves", "y_max")
_VERSION = Spec(kind="integer", help="", section="", minimum=1, maximum=DEFAULTS_VERSION)
_NUMBERS = ("published", "task_version")
_ENTRY_KEYS = (*_NUMBERS, "source", "measured_with", "deviations")
_MEASURED_ON = ("dtype", "model_digest", "adaptor_digest")
_SPECS = SPECS | {name: Spec(kind="number", help="", section="") for name in (*_NUMBERS, "y_max")}

PER_TASK = names_with(Trait.PER_TASK)
RUN_WIDE = (*names_with(Trait.RECIPE), "batch_size")  # The batch size changes no score, but it decides every time.


@dataclass(frozen=True)
class Publication:
    """Where published scores come from, and how they were measured. An included entry keeps its own."""

    source: str | None = None
    measured_with: str | None = None  # Names a scorer or a form of the task that differs from ours.
    deviations: tuple[str, ...] = ()  # How any run of ours differs from the source, whatever its options.
    measured_on: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Entry:
    options: dict[str, Any]
    published: float | None  # In percent, where the metric is a share.
    publication: Publication
    task_version: float | None  # The version of the task on which the published score was measured.

    @property
    def metric(self) -> str | None:
        """The metric that the task must have. A general `primary_metric` counts only for a published score."""
        general = {} if self.published is None else self.publication.options
        metric = (general | self.options).get("primary_metric")
        return None if metric == OFF else metric


@dataclass(frozen=True)
class Recipe:
    description: str = ""
    publication: Publication = Publication()
    entries: dict[str, Entry] = field(default_factory=dict)  # By task or group.
    defaults_version: int | None = None  # A run's recipe.yaml names the version that the run had.
    repeats_a_run: bool = False  # Whether a run wrote this file, or a file that it includes.
    files: tuple[Path, ...] = ()  # The recipe's own file, and those that it includes.
    vary: dict[str, list[str]] = field(default_factory=dict)  # For a sweep: by option, its values as text.
    curves: list[list[str]] = field(default_factory=list)  # For a sweep: the words of each `--curve`.
    y_max: float | None = None

    @property
    def options(self) -> dict[str, Any]:
        return self.publication.options


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.yaml"))


def recipe_path(name: str, folder: Path = Path()) -> Path:
    """A shipped recipe's file, or the user's."""
    if name.lower() in recipe_names():
        return _SHIPPED / f"{name.lower()}.yaml"
    path = folder / Path(name).expanduser()
    if not path.is_file():
        where = advice("`dllm-eval recipes` lists them.", app='The list under "Recipe" has them.')
        raise UserError(f"There is no recipe or file named {name}.{did_you_mean(name.lower(), recipe_names())} {where}")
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
    # A recipe of the model's own authors starts with the model's name. Later papers' recipes do not.
    own = (name for name in recipe_names() if name.partition("-")[0] in stem.rpartition("/")[2])
    return [name for name in own if stem.endswith(_checkpoint_of(name))]


@cache  # Every run of a sweep asks, and a shipped recipe does not change.
def _checkpoint_of(shipped: str) -> str:
    return load_recipe(shipped).options["model"].lower().split("/")[-1]


def _load(path: Path, including: tuple[Path, ...]) -> Recipe:
    try:
        if path in including:
            raise UserError("it includes itself. Remove the `include`.")
        data = _mapping(_parse_yaml(path), "the file", (*_KEYS, *_SWEEP_KEYS, "defaults_version"))
        if not data:
            raise UserError("the file is empty. Save it again, or leave the recipe out.")
        parent = Recipe()
        if "include" in data:
            parent = _load(recipe_path(str(data["include"]), path.parent), (*including, path))
        return replace(
            _extend(parent, data, path.parent),
            repeats_a_run=parent.repeats_a_run or _is_of_a_run(path, data),
            files=(path, *parent.files),
            vary=parent.vary | _axes(data.get("vary"), path.parent),
            curves=_curves(data.get("curves"), path.parent) or parent.curves,
            y_max=_SPECS["y_max"].parse("y_max", data.get("y_max")) or parent.y_max,
        )
    except UserError as error:
        raise UserError(f"In the recipe {path}: {error}") from None


def _is_of_a_run(path: Path, data: dict[str, Any]) -> bool:
    """A run's recipe.yaml is known by its description or by its first line, since a user may have edited either."""
    has_our_description = re.match(r"Repeats the run of \d{4}-", str(data.get("description")))
    return bool(has_our_description) or path.read_bytes().startswith(b"# dllm-eval run --recipe recipe.yaml ")


def _extend(parent: Recipe, data: dict[str, Any], folder: Path) -> Recipe:
    options = _parsed(_mapping(data.get("options"), "options", (*PER_TASK, *RUN_WIDE)), "options")
    measured_on = _mapping(data.get("measured_on"), "measured_on", _MEASURED_ON)
    publication = replace(
        _with_notes(parent.publication, data, "the file"),
        measured_on=parent.publication.measured_on | {key: str(value) for key, value in measured_on.items()},
        options=parent.options | {name: anchored(folder, name, value) for name, value in options.items()},
    )
    entries = {
        anchored(folder, "tasks", task): _entry(
            task, _mapping(values, task, (*PER_TASK, *_ENTRY_KEYS)), publication, folder
        )
        for task, values in _mapping(data.get("tasks"), "tasks").items()
    }
    version = _VERSION.parse("defaults_version", data.get("defaults_version")) or parent.defaults_version
    return Recipe(str(data.get("description") or ""), publication, parent.entries | entries, version)


def _axes(value: Any, folder: Path) -> dict[str, list[str]]:
    """Reads `vary`. An option's values are a list, or text with commas as after `--vary`. The sweep checks them."""
    axes = {}
    for key, listed in _mapping(value, "vary").items():
        name = key.replace("-", "_")
        texts = map(_as_typed, listed) if isinstance(listed, list) else map(str.strip, _as_typed(listed).split(","))
        axes[name] = [anchored(folder, name, text) if name in SPECS else text for text in texts]
    return axes


def _as_typed(value: Any) -> str:
    """A value that YAML has parsed, as it would be typed on the command line. YAML reads `off` as False."""
    if isinstance(value, bool):
        return "on" if value else OFF
    return "" if value is None else json.dumps(value) if isinstance(value, list | dict) else str(value)


def _curves(value: Any, folder: Path) -> list[list[str]]:
    """Reads `curves`. Each is the words that follow `--curve`, as one line or as a list."""
    listed = value if isinstance(value, list) else [value] * (value is not None)
    curves = [words.split() if isinstance(words, str) else words for words in listed]
    if not all(isinstance(words, list) and words and all(isinstance(word, str) for word in words) for words in curves):
        raise UserError("curves must list samplers with their arguments, such as `- klass conf_threshold=0.6,0.9`.")
    return [[anchored(folder, "sampler", sampler), *arguments] for sampler, *arguments in curves]


def _entry(task: str, values: dict[str, Any], publication: Publication, folder: Path) -> Entry:
    options = _parsed({name: value for name, value in values.items() if name in (*PER_TASK, *_NUMBERS)}, task)
    published, task_version = options.pop("published", None), options.pop("task_version", None)
    if published is not None and "primary_metric" not in publication.options | options:
        raise UserError(f"{task} has a published score of no metric. Add one, such as `primary_metric: acc`.")
    return Entry(
        {name: anchored(folder, name, value) for name, value in options.items()},
        published,
        _with_notes(publication, values, task),
        task_version,
    )


def _with_notes(publication: Publication, values: dict[str, Any], where: str) -> Publication:
    deviations = values.get("deviations") or []
    if not isinstance(deviations, list) or not all(isinstance(sentence, str) for sentence in deviations):
        raise UserError(f"in {where}, deviations must be a list of sentences. Quote any that has a colon.")
    if values.get("source"):  # Another source did not measure its scores as the included recipe's source did.
        publication = replace(publication, source=str(values["source"]), measured_with=None)
    if values.get("measured_with"):
        publication = replace(publication, measured_with=str(values["measured_with"]))
    return replace(publication, deviations=(*publication.deviations, *deviations))


class _UniqueKeyLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Refuses a repeated key, of which YAML would silently keep the last."""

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
        check_yaml_size(text, _UniqueKeyLoader)
        return yaml.load(text, _UniqueKeyLoader)
    except (OSError, yaml.YAMLError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise UserError(f"{problem}. Correct the file.") from None


def _mapping(value: Any, where: str, keys: Iterable[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        example = advice("`dllm-eval recipes llada-1.5` prints one", app="a finished job's recipe.yaml is one")
        raise UserError(f"{where} must be lines of `name: value`. For an example, {example}.")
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


def absolute(name: str, value: Any) -> Any:
    """An option's value as a recipe that we write stores it: with paths that hold in any working folder."""
    if isinstance(value, str):
        return anchored(Path(), name, value.removeprefix(UNTRUSTED)).removeprefix(UNTRUSTED)
    return list(anchored(Path(), name, value)) if isinstance(value, tuple) else value


def anchored(folder: Path, name: str, value: Any) -> Any:
    """An option's value, with its paths made absolute. A name that `folder` lacks is left as a Hub id or a task."""
    if SPECS[name].kind == "function" and value and ".py:" in value:
        file, _, function = value.rpartition(":")
        return f"{UNTRUSTED}{(folder / Path(file).expanduser()).resolve()}:{function}"
    if Trait.PATH not in SPECS[name].traits or not value or value == OFF:
        return value
    if isinstance(value, tuple):
        return tuple(anchored(folder, name, item) for item in value)
    if name == "tasks" and value.endswith(AS_LOSS):
        return anchored(folder, name, value.removesuffix(AS_LOSS)) + AS_LOSS
    path = folder / Path(value).expanduser()
    return str(path.resolve()) if (path.is_file() if name == "tasks" else path.exists()) else value
