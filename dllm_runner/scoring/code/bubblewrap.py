"""The bubblewrap command that shows a program Python, its libraries and nothing else."""

import functools
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

SCRATCH = "/tmp/scratch"


def why_missing() -> str | None:
    """Why bubblewrap cannot even be tried on this machine."""
    return None if shutil.which("bwrap") else "bwrap is not installed"


def command(readable: Iterable[str], scratch_bytes: int, filter_descriptor: int) -> list[str]:
    """The words that go before the command to confine. The descriptor holds the seccomp filter."""
    bwrap = shutil.which("bwrap") or "bwrap"
    words = [bwrap, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    words += ["--seccomp", str(filter_descriptor), "--dev", "/dev"]
    if _can_limit_scratch(bwrap):
        words += ["--size", str(scratch_bytes)]
    words += ["--tmpfs", SCRATCH, "--chdir", SCRATCH]
    for path in _outermost(readable):
        words += ["--ro-bind-try", path, path]
    # Both are memory file systems of unlimited size.
    return [*words, "--remount-ro", "/dev", "--remount-ro", "/"]


@functools.cache
def _can_limit_scratch(bwrap: str) -> bool:
    """Ubuntu 22.04's bubblewrap has no `--size`."""
    return "--size" in subprocess.run([bwrap, "--help"], capture_output=True, text=True).stdout


def _outermost(paths: Iterable[str]) -> list[str]:
    """Without the paths that lie inside another, where there may be a link that cannot be mounted on."""
    unique = {Path(path) for path in paths}
    return sorted(str(path) for path in unique if unique.isdisjoint(path.parents))
