"""Recognises a code task, built in or the user's own, and says how its documents become problems."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets

from dllm_runner.errors import UserError
from dllm_runner.options import Options
from dllm_runner.scoring.code import problems
from dllm_runner.scoring.code.builtin import benchmark_of, builtin_metric
from dllm_runner.scoring.code.calls import missing_calls
from dllm_runner.scoring.code.problems import Problem
from dllm_runner.scoring.code.sandbox import Tests, working_sandbox
from dllm_runner.scoring.code.task import CodeSpec, CodeTask
from dllm_runner.scoring.protocol import Doc
from dllm_runner.scoring.sections import fill_in, read_section
from dllm_runner.wording import flag

_HUMANEVAL = "openai/openai_humaneval"
_KEYS = {
    **dict.fromkeys(("tests", "entry_point", "header", "suffix"), str),
    "single_line": bool,
    "k": list,
    "cpu_seconds": int,
    "memory_mb": int,
}
_LEAST = {"cpu_seconds": 1, "memory_mb": 256}  # Python and numpy alone reserve most of that memory.


def code_task(config: dict[str, Any], options: Options) -> CodeTask | None:
    if not (spec := code_spec(config, options.locate_dataset)):
        return None
    if not options.allow_code_execution:
        consent = flag("allow_code_execution", True, verb="pass")
        raise UserError(f"It runs code that the model writes. To allow that, {consent}.")
    return CodeTask(config, spec, working_sandbox(options.sandbox))


def code_spec(config: dict[str, Any], locate_dataset: Callable[[str], str]) -> CodeSpec | None:
    if (section := read_section(config, "code", _KEYS, required="tests")) is not None:
        return _own_spec(section)
    if (config.get("metadata") or {}).get("graded_as") == "humaneval_plus":  # Our chat form of that task.
        return _humaneval_plus(locate_dataset, ks=())
    if not (metric := builtin_metric(config)):
        return None
    data = Path(config.get("dataset_path") or "").name
    if benchmark_of(metric["metric"]) == "mbpp":
        return CodeSpec(problems.mbpp, builtin_name="pass_at_1", extended=data == "mbppplus")
    ks = _checked_ks(metric.get("k", 1))
    return _humaneval_plus(locate_dataset, ks) if data == "humanevalplus" else CodeSpec(problems.humaneval, ks)


def _humaneval_plus(locate_dataset: Callable[[str], str], ks: tuple[int, ...]) -> CodeSpec:
    originals = {doc["task_id"]: doc for doc in datasets.load_dataset(locate_dataset(_HUMANEVAL), split="test")}
    return CodeSpec(lambda doc: problems.humaneval_plus(doc, originals[doc["task_id"]]), ks, extended=True)


def _own_spec(section: dict[str, Any]) -> CodeSpec:
    for key, least in _LEAST.items():
        if section.get(key, least) < least:
            raise UserError(f"metadata.code.{key} must be at least {least}, not {section[key]}.")
    ks = _checked_ks(section.get("k", 1))
    return CodeSpec(partial(_own_problem, section), ks, masks_before_suffix="suffix" in section)


def _own_problem(section: dict[str, Any], doc: Doc) -> Problem:
    texts: dict[str, Any] = {
        key: fill_in(value, doc, is_name=key == "entry_point")
        for key, value in section.items()
        if isinstance(value, str)
    }
    if not texts["tests"].strip():
        raise UserError(f"The document {str(dict(doc))[:100]} has no tests, so any program would pass. Add some.")
    calls = missing_calls(texts["tests"], texts.get("entry_point", ""))
    tests = Tests(texts.pop("tests"), calls=calls, **{key: section[key] for key in _LEAST if key in section})
    return Problem(str(doc.get("task_id", "")), tests, single_line=section.get("single_line", False), **texts)


def _checked_ks(ks: Any) -> tuple[int, ...]:
    """The task's values of k, without 1, since pass@1 is always reported."""
    ks = ks if isinstance(ks, list) else [ks]
    if not all(type(k) is int and k >= 1 for k in ks):
        raise UserError(f"The task's k must be whole numbers from 1 up, not {ks!r}.")
    return tuple(k for k in ks if k > 1)
