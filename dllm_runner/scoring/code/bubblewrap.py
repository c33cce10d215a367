"""The bubblewrap command that shows a program Python, its libraries and nothing else."""

import errno
import functools
import platform
import shutil
import struct
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

SCRATCH = "/tmp/scratch"

# Not all of /usr: containers keep their users' projects in /usr/src.
_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache")


class _SystemCalls(NamedTuple):
    audit_arch: int
    clone: int
    forks: tuple[int, ...]


_SYSTEM_CALLS = {
    "x86_64": _SystemCalls(0xC000003E, clone=56, forks=(57, 58)),
    "aarch64": _SystemCalls(0xC00000B7, clone=220, forks=()),
}
_CLONE3, _CLONE_THREAD, _X32_CALLS = 435, 0x10000, 0x40000000


def why_missing() -> str | None:
    """Why bubblewrap cannot even be tried on this machine."""
    if sys.platform != "linux" or platform.machine() not in _SYSTEM_CALLS:
        return f"it needs Linux on {' or '.join(_SYSTEM_CALLS)}"
    return None if shutil.which("bwrap") else "bwrap is not installed"


def command(readable: Iterable[str], scratch_bytes: int, filter_descriptor: int) -> list[str]:
    """The words that go before the command to confine. The descriptor holds `single_process_filter()`."""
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


def single_process_filter() -> bytes:
    """A seccomp program that allows threads and refuses processes. RLIMIT_NPROC would not bind root."""
    calls = _SYSTEM_CALLS[platform.machine()]
    load, if_equal, if_at_least, if_any_bit, answer = 0x20, 0x15, 0x35, 0x45, 0x06
    number, architecture, first_argument = 0, 4, 16  # Offsets in `struct seccomp_data`.
    allow = (answer, 0, 0, 0x7FFF0000)
    refuse = (answer, 0, 0, 0x50000 | errno.EPERM)
    unknown = (answer, 0, 0, 0x50000 | errno.ENOSYS)

    # An instruction is (operation, instructions to skip if true, to skip if false, operand).
    program = [(load, 0, 0, architecture), (if_equal, 1, 0, calls.audit_arch), refuse]
    program += [(load, 0, 0, number), (if_at_least, 0, 1, _X32_CALLS), refuse]
    # A filter cannot read clone3's flags. The C library falls back on clone when the call is unknown.
    program += [(if_equal, 0, 1, _CLONE3), unknown]
    for fork in calls.forks:
        program += [(if_equal, 0, 1, fork), refuse]
    program += [(if_equal, 1, 0, calls.clone), allow]
    program += [(load, 0, 0, first_argument), (if_any_bit, 0, 1, _CLONE_THREAD), allow, refuse]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


@functools.cache
def _can_limit_scratch(bwrap: str) -> bool:
    """Ubuntu 22.04's bubblewrap has no `--size`."""
    return "--size" in subprocess.run([bwrap, "--help"], capture_output=True, text=True).stdout


def _outermost(paths: list[str]) -> list[str]:
    """Without the paths that lie inside another, where there may be a link that cannot be mounted on."""
    unique = {Path(path) for path in paths}
    return sorted(str(path) for path in unique if unique.isdisjoint(path.parents))
