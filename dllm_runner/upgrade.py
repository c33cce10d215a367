"""Reading what earlier releases stored. Each function is one step, and tests/releases/test_upgrade.py tests each.

Release 1.0.0 had the first version of the defaults: the chat template was off, nothing depended on the kind of model,
and lm-eval's first metric led. What it stored holds only the options that were typed, so those defaults come back
whenever one of its runs is resumed or repeated.
"""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from dllm_runner.answers import Answer
from dllm_runner.option_types import OFF, SetBy
from dllm_runner.options import Options
from dllm_runner.secrecy import storable_options
from dllm_runner.settings import Layer
from dllm_runner.thinking import is_only_thinking

FIRST_DEFAULTS = 1
FIRST_ALGORITHMS = {"generation": 1, "likelihood": 1}


def has_first_defaults(options: Options) -> bool:
    """Whether a run is to get the prompts and settings that 1.0.0 gave it.

    Besides `first_defaults`, such a run joins a chat's turns, cuts long prompts from the left, keeps a baseline's
    generation_config.json, takes task names literally, and allows repeats that are all the same.
    """
    return options.defaults_version == FIRST_DEFAULTS


def first_defaults(block_length: int | None = None) -> Layer:
    """Goes under the user's and the recipe's options. `off` leaves an option to the task, as 1.0.0 did."""
    left_to_the_task = ("system_instruction", "max_new_tokens", "until", "temperature", "think_end_token")
    values = dict.fromkeys(left_to_the_task, OFF) | {
        "apply_chat_template": False,
        "primary_metric": "first",
        "block_length": block_length or OFF,
    }
    return Layer(SetBy.EARLIER_RELEASE, values, "that was the default of release 1.0.0")


def first_block_length(family: str, name: str, config: Mapping[str, Any], *, from_hub: bool) -> int | None:
    """Where 1.0.0 missed the block length that a checkpoint was trained with, the one that it used instead."""
    if family == "sdar" and not re.search(r"-b\d+$", PurePath(name).name):
        return int(config.get("block_size", 4))
    return 32 if family == "bd3lm" and from_hub else None


def recipe(data: dict[str, Any], file: bytes) -> dict[str, Any]:
    """A run's recipe.yaml that names no version of the defaults is from 1.0.0. A hand-written one gets today's."""
    has_our_description = re.match(r"Repeats the run of \d{4}-", str(data.get("description")))
    is_of_a_run = has_our_description or file.startswith(b"# dllm-eval run --recipe recipe.yaml ")
    return {"defaults_version": FIRST_DEFAULTS} | data if is_of_a_run else data


def task_function(name: str) -> str:
    """The present name of a function of ours that a copy of a shipped task names after `!function`."""
    module, _, function = name.rpartition(".")
    return f"dllm_runner.tasks.reversal.{function}" if module == "dllm_runner.harness.reversal" else name


def journal_header(header: dict[str, Any]) -> dict[str, Any]:
    """1.0.0 named no version of the defaults, and stored a backend's arguments and address as they were typed."""
    first = {"defaults_version": FIRST_DEFAULTS, "algorithms": FIRST_ALGORITHMS}
    return first | header | {"fingerprint": storable_options(header.get("fingerprint") or {})}


def was_cut_while_thinking(header: Mapping[str, Any], answer: Answer) -> bool:
    """1.0.0 let a stop string end a reply's thinking. Such a reply has no answer, and is made again."""
    is_stopped = header["defaults_version"] == FIRST_DEFAULTS and answer.finish_reason == "stop"
    return is_stopped and is_only_thinking(answer.text or "")


def results(saved: dict[str, Any]) -> dict[str, Any]:
    """For results.json. 1.0.0 recorded no origins, and may have stored a key."""
    first = {"defaults_version": FIRST_DEFAULTS, "origins": {}, "reasons": {}}
    return first | saved | {part: storable_options(saved[part]) for part in ("model", "options")}


def curve_point(point: dict[str, Any], saved: Mapping[str, Any], work: str, settings: Any) -> dict[str, Any]:
    """A finished step of a curve, whose digest of the work no later release can make again. `saved` is its results.

    With today's `settings` it counts as today's `work`, so that it stays on the curve if its weights are gone. If they
    are there, its `inputs` no longer match, and its run is resumed.
    """
    is_same_work = "defaults_version" not in saved and saved["settings"] == settings
    return point | {"work": work, "inputs": None} if is_same_work else point


def saved_form(form: dict[str, Any]) -> dict[str, Any]:
    """The first forms saved this sandbox for everyone. As a choice, it would also move the job to another folder."""
    return {name: value for name, value in form.items() if (name, value) != ("sandbox", "bubblewrap")}
