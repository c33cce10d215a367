"""Reading what earlier releases stored. Each function is one step, and tests/releases/test_upgrade.py tests each.

Release 1.0.0 had the first version of the defaults: the chat template was off, nothing depended on the kind of model,
and lm-eval's first metric was the headline. It stored only the options that were typed, so those defaults have to come
back whenever one of its runs is resumed or repeated.
"""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from dllm_runner.errors import UserError
from dllm_runner.families.thinking import is_only_thinking
from dllm_runner.options import Options
from dllm_runner.options.declaring import OFF, SetBy
from dllm_runner.options.settings import Layer
from dllm_runner.results.answers import Answer
from dllm_runner.results.secrecy import storable_options

if TYPE_CHECKING:
    from dllm_runner.results.results import Results

FORMAT_VERSION = 1  # Of the files in a run folder.
FIRST_DEFAULTS = 1
FIRST_ALGORITHMS = {"generation": 1, "likelihood": 1}


def check_version(version: Any, path: Path) -> None:
    """Refuses a file that is not ours, or that a later release wrote in a newer format."""
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by dllm-eval: it has no format version. Choose another folder.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade dllm-eval."
        )


def has_first_defaults(options: Options) -> bool:
    """Whether a run is to get the prompts and settings that 1.0.0 gave it.

    Besides getting `first_defaults`, such a run joins a chat's turns, cuts long prompts from the left, keeps a
    baseline's generation_config.json, takes task names literally, and allows repeats that are all the same.
    """
    return options.defaults_version == FIRST_DEFAULTS


def first_defaults(block_length: int | None = None) -> Layer:
    """The defaults of 1.0.0, as a layer under the user's and the recipe's options. `off` leaves one to the task."""
    left_to_the_task = ("system_instruction", "max_new_tokens", "until", "temperature", "think_end_token")
    values = dict.fromkeys(left_to_the_task, OFF) | {
        "apply_chat_template": False,
        "primary_metric": "first",
        "block_length": block_length or OFF,
    }
    return Layer(SetBy.EARLIER_RELEASE, values, "that was the default of release 1.0.0")


def first_block_length(family: str, name: str, config: Mapping[str, Any], *, from_hub: bool) -> int | None:
    """The block length that 1.0.0 used, in the cases where it missed the one that a checkpoint was trained with."""
    if family == "sdar" and not re.search(r"-b\d+$", PurePath(name).name):
        return int(config.get("block_size", 4))
    return 32 if family == "bd3lm" and from_hub else None


def recipe_defaults(named: int | None, *, repeats_a_run: bool) -> int | None:
    """A run's recipe.yaml that names no version of the defaults is from 1.0.0. A hand-written one gets today's."""
    return named or (FIRST_DEFAULTS if repeats_a_run else None)


def task_function(name: str) -> str:
    """The present name of a function of ours that a copy of a shipped task names after `!function`."""
    module, _, function = name.rpartition(".")
    return f"dllm_runner.tasks.reversal.{function}" if module == "dllm_runner.harness.reversal" else name


def journal_header(header: dict[str, Any]) -> dict[str, Any]:
    """1.0.0 named no version of the defaults, and stored a backend's arguments and address as they were typed."""
    first = {"defaults_version": FIRST_DEFAULTS, "algorithms": FIRST_ALGORITHMS}
    return first | header | {"fingerprint": storable_options(header.get("fingerprint") or {})}


def was_cut_while_thinking(defaults_version: int, answer: Answer) -> bool:
    """1.0.0 let a stop string end a reply's thinking. Such a reply has no answer, and is generated again."""
    is_stopped = defaults_version == FIRST_DEFAULTS and answer.finish_reason == "stop"
    return is_stopped and is_only_thinking(answer.text or "")


def results(saved: dict[str, Any]) -> dict[str, Any]:
    """The results.json of 1.0.0 names no version of the defaults, and may hold an API key."""
    model, options = (storable_options(saved.get(part) or {}) for part in ("model", "options"))
    return {"defaults_version": FIRST_DEFAULTS} | saved | {"model": model, "options": experiments(options)}


def metric_kinds(run: "Results") -> None:
    """1.0.0 first recorded no scales, and never the standard error of a perplexity's logarithm. The samples tell."""
    if not all(task.has_described(key) for task in run.scored_tasks for key in task.keys):
        run.describe_metrics(run.samples(), {})


def group_totals(run: "Results") -> None:
    """In 1.0.0 a group had only the totals that its file names, and those never include the tolerant score."""
    for group in run.scored_tasks:
        if group.members and (aggregation := next(iter(group.metrics.values()))["aggregation"] or "").endswith(
            "of tasks"
        ):
            group.add_shared_totals(aggregation)


def experiments(options: dict[str, Any]) -> dict[str, Any]:
    """`attention` and `compile` were experimental speed-ups in 1.0.0. What they did is now always on."""
    if not options.get("experimental"):
        return options
    kept = tuple(name for name in options["experimental"] if name not in ("attention", "compile"))
    return {name: value for name, value in (options | {"experimental": kept}).items() if kept or name != "experimental"}


def saved_form(form: dict[str, Any]) -> dict[str, Any]:
    """The first forms saved `sandbox: bubblewrap` for everyone, so it is no choice of the user's.

    If it were kept, a stopped job would also get another run folder, and would not resume.
    """
    return {name: value for name, value in form.items() if (name, value) != ("sandbox", "bubblewrap")}
