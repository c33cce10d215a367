"""Finds the modules and data that a sampler depends on, when the sampler was given as a Python function.

Its modules were imported before we saw the function, and may have loaded weights already. So its dependencies are found
by following the objects in memory, and not by watching which files it opens.
"""

import dis
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from dllm_runner.samplers.imports import is_installed, is_users_module, module_files

_SHIPPED = f"{__package__}.shipped."
_DATA = (torch.Tensor, torch.nn.Module, np.ndarray, dict, list, tuple, str, int, float)


def dependencies(sampler: Any, root: Path) -> tuple[list[Path], list[Any]]:
    """The files of the user's modules that a function or class uses, and the values that it uses in those modules."""
    modules: set[str] = set()
    data: dict[tuple[str, str], Any] = {}
    waiting, seen = [sampler], {}
    while waiting:
        if id(item := waiting.pop()) in seen:
            continue
        seen[id(item)] = item
        if inspect.isclass(item) and _is_users(item.__module__):
            waiting += [*item.__bases__, *(getattr(member, "__func__", member) for member in vars(item).values())]
        elif inspect.isfunction(item) and _is_users(item.__module__):
            closure = list(_closed_over(item))
            named = dict(_named_values(item, closure))
            waiting += [*closure, *named.values()]
            modules |= {str(item.__module__), *_imported_names(item.__code__), *(module for module, _ in named)}
            # The function's own fingerprint covers its globals, and all that it uses of the main script.
            covered = ("__main__", item.__module__) if item is sampler else ("__main__",)
            data |= {key: value for key, value in named.items() if isinstance(value, _DATA) and key[0] not in covered}
        else:  # An object of the user's class, or their function under a library's decorator.
            waiting += [type(item), inspect.getattr_static(item, "__wrapped__", None)]
    files = [file for name in sorted(modules - {"__main__"}) for file in module_files(name, root)]
    return files, [data[key] for key in sorted(data)]


def strings_in(sampler: Any) -> set[str]:
    """The keywords and string constants in a sampler's code, and in the samplers and helpers that this code names."""
    strings: set[str] = set()
    waiting, seen = [sampler], {}
    while waiting:
        if id(item := waiting.pop()) in seen:
            continue
        seen[id(item)] = item
        waiting.append(inspect.getattr_static(item, "__wrapped__", None))
        if isinstance(item, partial):
            waiting.append(item.func)
        elif inspect.isclass(item):
            waiting += [*item.__bases__, *vars(item).values()]
        elif not inspect.isfunction(item):
            waiting.append(type(item))
        elif not is_installed(Path(item.__code__.co_filename)) or str(item.__module__).startswith(_SHIPPED):
            closure = list(_closed_over(item))
            waiting += [*closure, *(value for _, value in _named_values(item, closure))]
            constants = (constant for code in _with_nested(item.__code__) for constant in code.co_consts)
            parts = (part for constant in constants for part in (constant if type(constant) is tuple else [constant]))
            strings |= {part for part in parts if isinstance(part, str)}
    return strings


def _is_users(module: str | None) -> bool:
    return module in (None, "__main__") or is_users_module(sys.modules.get(str(module)))


def _closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # A variable that has no value yet.
            yield cell.cell_contents


def _named_values(function: FunctionType, closure: list[Any]) -> Iterator[tuple[tuple[str, str], Any]]:
    """The globals that the function names, and the attributes that it names in the user's modules.

    Each value comes with its key, (module, name).
    """
    names = {name for code in _with_nested(function.__code__) for name in code.co_names if not name.startswith("__")}
    candidates = [*closure, *map(sys.modules.get, _imported_names(function.__code__))]
    namespaces = [function.__globals__]
    seen: set[ModuleType] = set()
    while namespaces:
        namespace = namespaces.pop()
        for name in names & namespace.keys():
            yield (namespace.get("__name__", "__main__"), name), namespace[name]
            candidates.append(namespace[name])
        modules = {item for item in candidates if isinstance(item, ModuleType) and is_users_module(item)}
        namespaces += map(vars, modules - seen)
        seen |= modules


def _imported_names(function: CodeType) -> Iterator[str]:
    steps = (step for code in _with_nested(function) for step in dis.get_instructions(code))
    return (step.argval for step in steps if step.opname == "IMPORT_NAME" and step.argval)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
