"""Finds the user's own modules that a sampler imports, and keeps them apart from the modules of other samplers."""

import ast
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from dllm_runner.patching import patched

OUR_PACKAGE = Path(__file__).parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_import_state = threading.RLock()  # sys.modules and sys.path belong to all threads.


def is_installed(path: Path) -> bool:
    """Whether the path is part of Python, of an installed package or of dllm-eval, and so is not the user's own."""
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_packages or path.is_relative_to(_STANDARD_LIBRARY) or path.is_relative_to(OUR_PACKAGE)


def is_users_module(module: ModuleType | None) -> bool:
    return bool(_users_places(getattr(module, "__spec__", None)))


def imported_sources(files: Iterable[Path], root: Path) -> dict[Path, bytes]:
    """The source of these files, and of every user's module that they import, directly or indirectly.

    Modules are sought in `root`, and then on Python's path. The files are parsed and not run, so an import inside a
    function counts too.
    """
    sources: dict[Path, bytes] = {}
    waiting = list(files)
    while waiting:
        if (file := waiting.pop()) not in sources:
            sources[file] = file.read_bytes()
            with suppress(SyntaxError):  # Python reports it, if the file is ever imported.
                waiting += _imports(file, sources[file], root)
    return sources


def module_files(name: str, root: Path) -> list[Path]:
    """The user's files that importing this dotted name could run. (`modulefinder` fails on namespace packages.)"""
    if files := _files_within(root, name):
        return files
    try:
        places = _users_places(find_spec(name.partition(".")[0]))  # For a top-level name, this runs nothing.
    except (ImportError, ValueError):  # A module such as __main__, which no import finds.
        return []
    return [file for place in places for file in _files_within(place.parent, name)]


def _imports(file: Path, source: bytes, root: Path) -> Iterator[Path]:
    for node in ast.walk(ast.parse(source, str(file))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                name = f"{package}.{alias.name}".strip(".")
                yield from _files_within(file.parents[level - 1], name) if level else module_files(name, root)


def _files_within(place: Path, name: str) -> list[Path]:
    files = []
    for part in name.split("."):
        place /= part
        files += [place.with_suffix(".py"), place / "__init__.py"]
    return [file for file in files if file.is_file() and not is_installed(file)]


def _users_places(spec: object) -> list[Path]:
    """A module's file, or a package's folders. Empty if the module is installed or built in."""
    folders = list(getattr(spec, "submodule_search_locations", None) or ())
    places = folders or ([getattr(spec, "origin", "")] if getattr(spec, "has_location", False) else [])
    return [place for place in map(Path, places) if not is_installed(place)]


class OwnModules:
    """The user's modules that one sampler's file has imported, and that sampler's own `sys.path`.

    They are in `sys.modules` only while the sampler runs. So two samplers can each have their own `settings.py`, and so
    can the program that runs them.
    """

    def __init__(self, folder: Path, sources: Iterable[Path]) -> None:
        self._path = [str(folder), *sys.path]
        self._modules: dict[str, ModuleType] = {}
        self._asked_for: list[str] = []
        # Top-level names that mean the sampler's module, even where the program has imported another under that name.
        self._names = {Path(file.relative_to(folder).parts[0]).stem for file in sources if file.is_relative_to(folder)}
        self._names |= {
            name
            for name, module in sys.modules.copy().items()
            if name.isidentifier() and name != "__main__" and _files_within(folder, name) and is_users_module(module)
        }

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with _import_state:
            hidden = {name: sys.modules.pop(name) for name in self._namesakes()}
            sys.modules.update(self._modules)
            sys.meta_path.insert(0, self)
            outer_path = sys.path
            try:
                # Bytecode would litter the folder, and could outlive an edit that is made within a second.
                with patched(sys, path=self._path, dont_write_bytecode=True):
                    yield
            finally:
                sys.meta_path.remove(self)
                self._take_out_modules(outer_path)
                sys.modules.update(hidden)

    def find_spec(self, name: str, *_: object) -> None:
        """Python calls this for each module that it is about to import. It records the name, and finds nothing."""
        self._asked_for.append(name)

    def _namesakes(self) -> list[str]:
        if not any(name in sys.modules for name in self._names):
            return []
        return [name for name in sys.modules.copy() if name.partition(".")[0] in self._names]

    def _take_out_modules(self, outer_path: list[str]) -> None:
        asked_for, self._asked_for = self._asked_for, []
        self._names |= {name for name in asked_for if "." not in name and is_users_module(sys.modules.get(name))}
        own = [name for name in {*self._modules, *asked_for} if name.partition(".")[0] in self._names]
        self._modules = {name: sys.modules.pop(name) for name in own if name in sys.modules}
        if asked_for:  # An installed library stays imported, so keep any folder that it added to the path.
            outer_path += [entry for entry in self._path if entry not in outer_path and is_installed(Path(entry))]
