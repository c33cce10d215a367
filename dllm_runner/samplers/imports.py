"""The user's own files that a Python file depends on, found without running any."""

import ast
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_INSTALLED = (Path(__file__).parents[1], Path(sysconfig.get_path("purelib")))


def local_sources(path: Path, root: Path) -> dict[str, bytes]:
    """By path within `root`: the file, and the modules under `root` that it imports, directly or not."""
    sources: dict[Path, bytes] = {}
    waiting = [path]
    while waiting:
        if (file := waiting.pop()) not in sources:
            sources[file] = file.read_bytes()
            found = (module for module in _imports(file, sources[file], root) if module.is_relative_to(root))
            waiting += [
                module for module in found if module.is_file() and not any(map(module.is_relative_to, _INSTALLED))
            ]
    return {file.relative_to(root).as_posix(): source for file, source in sources.items()}


def _imports(file: Path, source: bytes, root: Path) -> Iterator[Path]:
    """Every file that one of its imports could mean. `modulefinder` would do, but it fails on namespace packages."""
    for node in ast.walk(ast.parse(source, str(file))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                place = file.parents[level - 1] if level else root
                for part in filter(None, f"{package}.{alias.name}".split(".")):
                    place /= part
                    yield from (place.with_suffix(".py"), place / "__init__.py")
