"""lm-eval's HumanEval and MBPP modules, without what they do on import: fetch a metric and run a program."""

import ast
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any

from dllm_runner.lm_eval_internals import BUILTIN_TASKS, loading_modules_with

_BENCHMARKS = {"humaneval": "humaneval", "humaneval_infilling": "humaneval", "mbpp": "mbpp"}  # By folder.
_MODULE_PREFIX = "stock_code."


def builtin_code_defused() -> AbstractContextManager[None]:
    """While a task file is read, those modules yield only their functions. Filters and examples stay lm-eval's own."""

    def load(path: Path) -> ModuleType | None:
        # By content, so that the copy made by `dllm-eval tasks --copy` counts too.
        source = path.read_bytes()
        folder = next(
            (name for name in _BENCHMARKS if (BUILTIN_TASKS / name / "utils.py").read_bytes() == source), None
        )
        return _functions_of(BUILTIN_TASKS / folder / "utils.py") if folder else None

    return loading_modules_with(load)


def builtin_metric(config: dict[str, Any]) -> dict[str, Any] | None:
    """The entry of `metric_list` that would run programs through one of those modules."""
    entries = (entry for entry in config.get("metric_list") or () if isinstance(entry, dict))
    return next((entry for entry in entries if benchmark_of(entry.get("metric"))), None)


def benchmark_of(function: object) -> str | None:
    module = getattr(function, "__module__", "")
    return _BENCHMARKS[module.removeprefix(_MODULE_PREFIX)] if module.startswith(_MODULE_PREFIX) else None


def _functions_of(path: Path) -> ModuleType:
    tree = ast.parse(path.read_bytes())
    tree.body = [node for node in tree.body if not isinstance(node, ast.Try) and not _imports_evaluate(node)]
    module = ModuleType(_MODULE_PREFIX + path.parent.name)
    exec(compile(tree, path, "exec"), vars(module))
    return module


def _imports_evaluate(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import) and node.names[0].name == "evaluate"
