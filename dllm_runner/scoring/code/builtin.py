"""Replaces Hugging Face's `code_eval` metric, which lm-eval's HumanEval and MBPP modules download and run on import."""

import importlib.util
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import fmean
from types import ModuleType, SimpleNamespace
from typing import Any

from dllm_runner.errors import UserError
from dllm_runner.lm_eval_internals import BUILTIN_TASKS, loading_modules_with
from dllm_runner.patching import patched
from dllm_runner.scoring.code.problems import pass_at_k

_BENCHMARKS = {"humaneval": "humaneval", "humaneval_infilling": "humaneval", "mbpp": "mbpp"}  # By folder.
_MODULE_PREFIX = "builtin_code."
PATCHING = threading.RLock()  # Held while a stand-in is in place, so that no other thread takes it away.


def _refuse(program: str, tests: str) -> bool:
    raise UserError("The task uses code_eval where it cannot be confined. Call it from its metric's function.")


class _SandboxedMetric:
    """Has the interface of code_eval. The code that owns a sandbox replaces `passes` while it scores."""

    def __init__(self) -> None:
        self.passes: Callable[[str, str], bool] = _refuse

    def compute(
        self, *, predictions: list[list[str]], references: list[str], k: Sequence[int] = (1, 10, 100), **_: Any
    ) -> tuple[dict[str, float], dict[int, list[Any]]]:
        verdicts = [
            [self.passes(program, tests) for program in programs]
            for programs, tests in zip(predictions, references, strict=True)
        ]
        ks = [one for one in k if one <= min(map(len, verdicts))]
        scores = {f"pass@{one}": fmean(pass_at_k(len(row), sum(row), one) for row in verdicts) for one in ks}
        return scores, {
            problem: [(n, {"passed": ok, "result": "passed" if ok else "failed"}) for n, ok in enumerate(row)]
            for problem, row in enumerate(verdicts)
        }


def _load_metric(path: str, *arguments: Any, **keywords: Any) -> Any:
    if "code_eval" in path:
        return CODE_EVAL
    with patched(sys.modules, evaluate=EVALUATE):
        del sys.modules["evaluate"]
        return importlib.import_module("evaluate").load(path, *arguments, **keywords)


CODE_EVAL = _SandboxedMetric()
EVALUATE = SimpleNamespace(load=_load_metric, __spec__=None)


def builtin_code_defused() -> AbstractContextManager[None]:
    """Use this while a task file is read. A module that names code_eval then gets our stand-in, which runs nothing."""

    def load(path: Path) -> ModuleType | None:
        if b"code_eval" not in (source := path.read_bytes()):
            return None
        # The module is recognised by its content, so a copy made by `dllm-eval tasks --copy` is recognised too.
        same = (name for name in _BENCHMARKS if (BUILTIN_TASKS / name / "utils.py").read_bytes() == source)
        name = next((_MODULE_PREFIX + folder for folder in same), str(path.with_suffix("")))
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        assert spec.loader
        module = importlib.util.module_from_spec(spec)
        with PATCHING, patched(sys.modules, evaluate=EVALUATE), patched(CODE_EVAL, passes=lambda *_: False):
            spec.loader.exec_module(module)
        return module

    return loading_modules_with(load)


def builtin_metric(config: dict[str, Any]) -> dict[str, Any] | None:
    """The entry of `metric_list` that comes from lm-eval's HumanEval or MBPP module, if there is one."""
    entries = (entry for entry in config.get("metric_list") or () if isinstance(entry, dict))
    return next((entry for entry in entries if benchmark_of(entry.get("metric"))), None)


def benchmark_of(function: object) -> str | None:
    """The name "humaneval" or "mbpp" if the function comes from that module of lm-eval, else None."""
    module = getattr(function, "__module__", "")
    return _BENCHMARKS[module.removeprefix(_MODULE_PREFIX)] if module.startswith(_MODULE_PREFIX) else None
