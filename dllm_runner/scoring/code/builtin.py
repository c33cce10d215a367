"""lm-eval's HumanEval and MBPP modules, without what they do on import: fetch a metric and run a program."""

import sys
from contextlib import AbstractContextManager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from dllm_runner.lm_eval_internals import BUILTIN_TASKS, loading_modules_with
from dllm_runner.patching import patched

_BENCHMARKS = {"humaneval": "humaneval", "humaneval_infilling": "humaneval", "mbpp": "mbpp"}  # By folder.
_MODULE_PREFIX = "builtin_code."
_IDLE_EVALUATE = SimpleNamespace(load=lambda name: SimpleNamespace(compute=lambda **arguments: None))


def builtin_code_defused() -> AbstractContextManager[None]:
    """While a task file is read, those modules import a stand-in for `evaluate`, which does nothing."""

    def load(path: Path) -> ModuleType | None:
        # By content, so that the copy made by `dllm-eval tasks --copy` counts too.
        source = path.read_bytes()
        folder = next(
            (name for name in _BENCHMARKS if (BUILTIN_TASKS / name / "utils.py").read_bytes() == source), None
        )
        return _imported(BUILTIN_TASKS / folder / "utils.py") if folder else None

    return loading_modules_with(load)


def builtin_metric(config: dict[str, Any]) -> dict[str, Any] | None:
    """The entry of `metric_list` that would run programs through one of those modules."""
    entries = (entry for entry in config.get("metric_list") or () if isinstance(entry, dict))
    return next((entry for entry in entries if benchmark_of(entry.get("metric"))), None)


def benchmark_of(function: object) -> str | None:
    module = getattr(function, "__module__", "")
    return _BENCHMARKS[module.removeprefix(_MODULE_PREFIX)] if module.startswith(_MODULE_PREFIX) else None


def _imported(path: Path) -> ModuleType:
    module = ModuleType(_MODULE_PREFIX + path.parent.name)
    with patched(sys.modules, evaluate=_IDLE_EVALUATE):
        SourceFileLoader(module.__name__, str(path)).exec_module(module)
    return module
