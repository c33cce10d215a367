"""Records the files that a sampler reads, such as the weights of a head, since its answers depend on them."""

import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from importlib import import_module
from importlib.util import source_from_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from dllm_runner.models.sources import digest_files
from dllm_runner.patching import patched
from dllm_runner.samplers.imports import OUR_PACKAGE, is_installed

_BESIDE = "{sampler's folder}"  # Stands for that folder in a recorded path, since the folder may move.
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_SYSTEM_AND_COMPILERS = re.compile(r"^/(proc|sys|dev|etc)/|/(\.triton|torchinductor_[^/]*|torch_extensions)/")
# These open their first argument in compiled code, where Python's audit hooks do not see it.
_COMPILED_READERS = {
    "safetensors": "safe_open",
    "safetensors.torch": "safe_open",
    "safetensors.numpy": "safe_open",
    "transformers.modeling_utils": "safe_open",
    "torch.jit": "load",
    "pyarrow.parquet": "read_table",
}
_watcher: ContextVar["FilesRead | None"] = ContextVar("watcher", default=None)


class FilesRead:
    def __init__(self, folder: Path) -> None:
        self.digests: dict[str, str] = {}  # For each file, the digest of its content when it was last opened.
        self._folder = folder.absolute()
        self._written: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Records the files that this thread opens within the block."""
        _start_auditing()
        with ExitStack() as stack:
            stack.callback(_watcher.reset, _watcher.set(self))
            for name, function in _COMPILED_READERS.items():
                if reader := getattr(sys.modules.get(name), function, None):
                    stack.enter_context(patched(sys.modules[name], **{function: _audited(reader)}))
            yield

    def changed(self, digests: Mapping[str, str]) -> list[Path]:
        """The files in `digests` that are now missing, or whose content has changed."""
        files = {Path(name.replace(_BESIDE, str(self._folder))): digest for name, digest in digests.items()}
        return [file for file, digest in files.items() if not file.is_file() or digest_files([file]) != digest]

    def note(self, file: Path, *, writing: bool) -> None:
        if file.suffix == ".pyc" and file.parent.name == "__pycache__":
            file = Path(source_from_cache(file.with_name(f"{file.name.partition('.')[0]}.any.pyc")))
        # A relative path is kept relative, because a run from another working folder would read another file.
        name = f"{_BESIDE}/{file.relative_to(self._folder)}" if file.is_relative_to(self._folder) else str(file)
        if writing:  # A log or a temporary file is the sampler's output, even if it reads that back.
            self._written.add(name)
        elif name not in self._written and _is_input(file):
            self.digests[name] = digest_files([file])


def _is_input(file: Path) -> bool:
    # Python reads the main script to show a warning's line, and the rest of that script is free to change.
    is_script = str(file) == getattr(sys.modules["__main__"], "__file__", None)
    if is_script or is_installed(file.absolute()) or _SYSTEM_AND_COMPILERS.search(str(file)):
        return False
    return os.access(file, os.R_OK) and file.is_file() and not _is_importing_a_library()


def _is_importing_a_library() -> bool:
    """Whether an installed library is being imported.

    Files that it reads then, such as its settings, are read only on the first import, and are not the sampler's.
    """
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    for file, caller in pairwise(file for file in files if file != __file__):
        # This frame called the sampler, so the frames above it do not matter.
        if Path(file).is_relative_to(OUR_PACKAGE):
            break
        if caller.startswith("<frozen importlib") and is_installed(Path(file)):
            return True
    return False


@cache  # An audit hook cannot be removed, so only one is added, when the first user's sampler runs.
def _start_auditing() -> None:
    import_module("safetensors.torch")  # Now, so that it is patched before a sampler imports names from it.
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (watcher := _watcher.get()) and isinstance(arguments[0], str | bytes | os.PathLike):
        watcher.note(Path(os.fsdecode(arguments[0])), writing=bool(arguments[2] & _WRITING))


@cache
def _audited(reader: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(reader, updated=())
    def read(*arguments: Any, **keywords: Any) -> Any:
        for argument in (*arguments[:1], *keywords.values()):
            _on_audit_event("open", (argument, "r", os.O_RDONLY))
        return reader(*arguments, **keywords)

    return read
