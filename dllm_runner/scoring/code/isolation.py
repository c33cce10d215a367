"""What isolates a program from the machine: the bubblewrap command, and the seccomp filter of each sandbox."""

import errno
import functools
import os
import resource
import shutil
import socket
import subprocess
import tempfile
import termios
from collections.abc import Iterable
from pathlib import Path
from typing import Any

BUBBLEWRAP_SCRATCH = "/tmp/scratch"
_CLONE_THREAD, _F_SETOWN, _F_DUPFD_CLOEXEC, _SOCKET_TYPE = 0x10000, 8, 1030, 0xF

# Each of these calls acts only on the process itself, or on paths that Landlock guards. Landlock does not guard the
# network, other processes, a file's mode, owner and times, or root's privileges. So every other call is refused.
_HARMLESS = """
    brk mmap mprotect mremap munmap madvise msync futex set_robust_list rseq sched_yield sched_getaffinity
    exit exit_group restart_syscall rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend
    rt_sigtimedwait sigaltstack alarm pause getitimer setitimer nanosleep clock_nanosleep clock_gettime clock_getres
    gettimeofday time times getrusage getrlimit getrandom sysinfo uname umask
    getpid getppid gettid getuid geteuid getgid getegid
    read readv pread64 write writev pwrite64 lseek close dup dup2 dup3 fsync fdatasync ftruncate sendfile
    stat lstat fstat newfstatat statx access faccessat readlink readlinkat getdents64 getcwd chdir fchdir
    mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 symlink symlinkat link linkat statfs fstatfs flock
    pipe pipe2 poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait sendto recvfrom getsockname
"""


def why_bubblewrap_is_missing() -> str | None:
    """The reason why bubblewrap cannot be tried on this machine, or None if it can."""
    return None if shutil.which("bwrap") else "bwrap is not installed"


def bubblewrap_command(readable: Iterable[str], scratch_bytes: int, filter_descriptor: int) -> list[str]:
    """The words to put before a command, so that it sees only the `readable` paths and a scratch folder.

    `filter_descriptor` is an open file that holds the seccomp filter.
    """
    bwrap = shutil.which("bwrap") or "bwrap"
    words = [bwrap, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    words += ["--seccomp", str(filter_descriptor), "--dev", "/dev"]
    if _can_limit_scratch(bwrap):
        words += ["--size", str(scratch_bytes)]
    words += ["--tmpfs", BUBBLEWRAP_SCRATCH, "--chdir", BUBBLEWRAP_SCRATCH]
    for path in _outermost(readable):
        words += ["--ro-bind-try", path, path]
    # /dev and / are in-memory file systems of unlimited size, so a program must not write to them.
    return [*words, "--remount-ro", "/dev", "--remount-ro", "/"]


@functools.cache
def _can_limit_scratch(bwrap: str) -> bool:
    """Ubuntu 22.04's bubblewrap has no `--size`."""
    return "--size" in subprocess.run([bwrap, "--help"], capture_output=True, text=True).stdout


def _outermost(paths: Iterable[str]) -> list[str]:
    """Drops each path that lies inside another of the paths. It may be a link, on which nothing can be mounted."""
    unique = {Path(path) for path in paths}
    return sorted(str(path) for path in unique if unique.isdisjoint(path.parents))


@functools.cache
def seccomp_filter(sandbox: str) -> bytes:
    """The sandbox's filter, as a BPF program.

    Both filters allow new threads and refuse new processes, since RLIMIT_NPROC does not apply to root.
    """
    import pyseccomp as seccomp  # Only Linux has it.

    # The C library falls back on an older call when a new one is unknown. A filter cannot read clone3's flags.
    refuse = seccomp.ERRNO(errno.ENOSYS)
    if sandbox == "bubblewrap":
        rules = seccomp.SyscallFilter(seccomp.ALLOW)
        for call in ("fork", "vfork", "clone3"):
            rules.add_rule(refuse, call)
        rules.add_rule(refuse, "clone", seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_THREAD, 0))
    else:
        rules = seccomp.SyscallFilter(refuse)
        for call, *conditions in _allowed_with_landlock(seccomp):
            rules.add_rule(seccomp.ALLOW, call, *(seccomp.Arg(*condition) for condition in conditions))
        for call in ("listxattr", "llistxattr", "flistxattr"):  # As on a disk without attributes, which shutil accepts.
            rules.add_rule(seccomp.ERRNO(errno.ENOTSUP), call)
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()


def _allowed_with_landlock(seccomp: Any) -> list[tuple[Any, ...]]:
    """The allowed calls. Each has conditions on its arguments, in the form (position, comparison, *operands)."""
    equal, masked = seccomp.EQ, seccomp.MASKED_EQ
    # Before Linux 6.2, Landlock lets a file that is opened for reading be truncated.
    flags = [(os.O_TRUNC, 0), (os.O_ACCMODE, os.O_WRONLY), (os.O_ACCMODE, os.O_RDWR)]
    return [
        *((call,) for call in _HARMLESS.split()),
        *((call, (position, masked, *bits)) for call, position in (("open", 1), ("openat", 2)) for bits in flags),
        *(("ioctl", (1, equal, request)) for request in (termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO)),
        ("clone", (0, masked, _CLONE_THREAD, _CLONE_THREAD)),
        ("fcntl", (1, seccomp.LT, _F_SETOWN)),  # F_SETOWN could send signals to another process.
        ("fcntl", (1, equal, _F_DUPFD_CLOEXEC)),
        ("prlimit64", (0, equal, 0), (2, equal, 0)),  # Reading its own limits.
        ("prlimit64", (0, equal, 0), (1, equal, resource.RLIMIT_STACK)),
        ("socketpair", (1, masked, _SOCKET_TYPE, socket.SOCK_STREAM)),  # For asyncio. A datagram could go elsewhere.
    ]
