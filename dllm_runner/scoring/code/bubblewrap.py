"""The bubblewrap command that shows a program Python, its libraries and nothing else."""

import errno
import functools
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import IO

SCRATCH = "/tmp/scratch"

# Not all of /usr: containers keep their users' projects in /usr/src.
_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache")
_CLONE_THREAD = 0x10000


def why_missing() -> str | None:
    """Why bubblewrap cannot even be tried on this machine."""
    return None if shutil.which("bwrap") else "bwrap is not installed"


def command(readable: Iterable[str], scratch_bytes: int, filter_descriptor: int) -> list[str]:
    """The words that go before the command to confine. The descriptor holds `write_filter`'s program."""
    bwrap = shutil.which("bwrap") or "bwrap"
    words = [bwrap, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    words += ["--seccomp", str(filter_descriptor), "--dev", "/dev"]
    if _can_limit_scratch(bwrap):
        words += ["--size", str(scratch_bytes)]
    words += ["--tmpfs", SCRATCH, "--chdir", SCRATCH]
    for path in _outermost([*_SYSTEM_LIBRARIES, *readable]):
        words += ["--ro-bind-try", path, path]
    # Both are memory file systems of unlimited size.
    return [*words, "--remount-ro", "/dev", "--remount-ro", "/"]


def write_filter(file: IO[bytes]) -> None:
    """A seccomp program that allows threads and refuses processes. RLIMIT_NPROC would not bind root."""
    import pyseccomp as seccomp  # Only Linux has it.

    rules, refuse = seccomp.SyscallFilter(seccomp.ALLOW), seccomp.ERRNO(errno.ENOSYS)
    # A filter cannot read clone3's flags. The C library falls back on clone when the call is unknown.
    for call in ("fork", "vfork", "clone3"):
        rules.add_rule(refuse, call)
    rules.add_rule(refuse, "clone", seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_THREAD, 0))
    rules.export_bpf(file)
    file.seek(0)


@functools.cache
def _can_limit_scratch(bwrap: str) -> bool:
    """Ubuntu 22.04's bubblewrap has no `--size`."""
    return "--size" in subprocess.run([bwrap, "--help"], capture_output=True, text=True).stdout


def _outermost(paths: list[str]) -> list[str]:
    """Without the paths that lie inside another, where there may be a link that cannot be mounted on."""
    unique = {Path(path) for path in paths}
    return sorted(str(path) for path in unique if unique.isdisjoint(path.parents))
