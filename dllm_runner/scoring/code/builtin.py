"""lm-eval's HumanEval and MBPP modules, without what they do on import: fetch a metric and run a program."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from lm_eval.tasks import _yaml_loader

from dllm_runner.tasks.catalog.index import STOCK_TASKS

_BENCHMARKS = {"humaneval": "humaneval", "humaneval_infilling": "humaneval", "mbpp": "mbpp"}  # By folder.
_MODULE_PREFIX = "stock_code."


@contextmanager
def stock_code_defused() -> Iterator[None]:
    """While a task file is read, those modules yield only their functions. Filters and examples stay lm-eval's own."""
    load_module = _yaml_loader._load_module_with_cache

    def load(path: Path) -> Any:
        # By content, so that the copy made by `dllm-eval tasks --copy` counts too.
        source = path.read_bytes()
        folder = next((name for name in _BENCHMARKS if (STOCK_TASKS / name / "utils.py").read_bytes() == source), None)
        return _functions_of(STOCK_TASKS / folder / "utils.py") if folder else load_module(path)

    with mock.patch.object(_yaml_loader, "_load_module_with_cache", load):
        yield


def stock_metric(config: dict[str, Any]) -> dict[str, Any] | None:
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
