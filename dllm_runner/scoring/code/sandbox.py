"""Runs a generated program against its tests, confined, and gives a verdict.

The sandbox protects the machine from the program. It does not protect the score from a program written to cheat:
the tests run in the program's own interpreter, as they do in HumanEval and EvalPlus.
"""

import contextlib
import enum
import importlib.util
import json
import os
import secrets
import signal
import site
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from dllm_runner.errors import Stopped, UserError
from dllm_runner.scoring.code.isolation import (
    BUBBLEWRAP_SCRATCH,
    bubblewrap_command,
    seccomp_filter,
    why_bubblewrap_is_missing,
)
from dllm_runner.wording import flag

OUTPUT_BYTES = 16 * 2**20
SCRATCH_BYTES = 64 * 2**20
# The time limit counts CPU time, so a busy machine changes no verdict. The clock only ends programs that wait.
WALL_SECONDS_PER_CPU_SECOND = 5
GRACE_SECONDS = 5  # This long after its alarm, a program that ignored the alarm is killed from outside.
# Not all of /usr: containers keep their users' projects in /usr/src.
_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache")


class Verdict(enum.StrEnum):
    PASSED = "passed"
    WRONG_ANSWER = "wrong answer"
    ERROR = "error"
    SYNTAX_ERROR = "syntax error"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out of memory"


class Outcome(NamedTuple):
    verdict: Verdict
    reason: str = ""


@dataclass(frozen=True)
class Tests:
    """Python source that raises if the program before it is wrong, and the limits for program and tests together."""

    code: str
    cpu_seconds: int = 10
    memory_mb: int = 4096
    own_globals: bool = False  # The tests see the program's names, but cannot overwrite them.
    calls: str = ""  # Source that calls the test functions which `code` defines but never calls.


class SandboxError(RuntimeError):
    """The sandbox did not start, which says nothing about the program."""


_DEATHS: dict[int, Outcome] = {
    signal.SIGXCPU: Outcome(Verdict.TIMEOUT, "it used up its CPU time"),
    signal.SIGALRM: Outcome(Verdict.TIMEOUT, "it waited for too long"),
    signal.SIGKILL: Outcome(Verdict.OUT_OF_MEMORY, "the system killed it"),
    signal.SIGXFSZ: Outcome(Verdict.ERROR, f"it wrote more than {OUTPUT_BYTES // 2**20} MB"),
}


def working_sandbox(kind: str) -> "Sandbox":
    """A sandbox of that kind which has passed its self-test. `auto` tries bubblewrap, and then Landlock."""
    problems = []
    for sandbox in map(Sandbox, ("bubblewrap", "landlock") if kind == "auto" else (kind,)):
        if not (problem := sandbox.self_test()):
            return sandbox
        problems.append(f"The {sandbox.kind} sandbox does not work here: {problem}.")
    unconfined, either = flag("sandbox", "subprocess", verb="pass"), flag("sandbox", "auto", verb="Pass")
    remedy = {
        "auto": "Install bubblewrap and allow it user namespaces, or use Linux 5.13 or later with Landlock on. Or "
        f"{unconfined}, which lets generated code reach your files and the network.",
        "subprocess": "Generate and score on another machine.",
    }.get(kind, f"{either} to try the other sandbox, or {unconfined}, which can reach your files.")
    raise UserError(" ".join([*problems, remedy]))


class Sandbox:
    """`kind` is `bubblewrap`, `landlock`, or `subprocess` for limits without isolation. Threads may share one."""

    def __init__(self, kind: str = "bubblewrap") -> None:
        self.kind = kind
        self._running: set[subprocess.Popen] = set()
        self._stopped = False
        self._script = Path(__file__).with_name("inside_sandbox.py").read_text(encoding="utf-8")
        self._inside_tests = Path(__file__).with_name("inside_tests.py").read_text(encoding="utf-8")
        # A virtual environment's own folder may be the user's project, so it stays out of sight.
        self._python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
        self._libraries = [
            str(prefix / folder)
            for prefix in (Path(sys.base_prefix), Path(sys.base_prefix).resolve())
            for folder in ("lib", sys.platlibdir)
        ]
        needed = filter(None, map(importlib.util.find_spec, ("numpy", "sympy", "landlock")))
        self._packages = [*site.getsitepackages(), *sorted({str(Path(str(spec.origin)).parents[1]) for spec in needed})]

    def self_test(self) -> str | None:
        """Checks that a correct program passes, and that a private file is hidden. Returns the problem, or None."""
        if self.kind != "subprocess" and sys.platform != "linux":
            return "it needs Linux"
        if self.kind == "bubblewrap" and (problem := why_bubblewrap_is_missing()):
            return problem
        with tempfile.NamedTemporaryFile() as private:
            program = f"import numpy\ntry: is_hidden = not open({private.name!r})\nexcept OSError: is_hidden = True"
            tests = f"assert numpy.ones(2).sum() == 2\nassert is_hidden is {self.kind != 'subprocess'}"
            try:
                outcome = self.run(program, Tests(tests))
            except RuntimeError as error:  # A SandboxError, or libseccomp is not installed.
                return str(error)
        return None if outcome.verdict is Verdict.PASSED else f"its self-test got '{outcome.verdict}': {outcome.reason}"

    def warnings(self) -> Iterator[str]:
        if self.kind == "subprocess":
            yield "Generated code runs in a plain subprocess or the task's grader, which can reach your files."

    def stop(self) -> None:
        """Kills the running programs. Their calls of `run`, and all later calls, raise Stopped."""
        self._stopped = True
        for process in self._running.copy():
            _kill_group(process)

    def run(self, program: str, tests: Tests) -> Outcome:
        secret = secrets.token_hex(16)
        wall_seconds = tests.cpu_seconds * WALL_SECONDS_PER_CPU_SECOND
        # Files, not pipes: the program's limit on file size then covers its output, and nothing needs draining.
        with tempfile.TemporaryFile() as report, tempfile.TemporaryFile() as output:
            job = {
                "program": program,
                "tests": tests.code.replace("\r\n", "\n"),
                "calls": tests.calls,
                "inside_tests": self._inside_tests,
                "landlock": None,
                "own_globals": tests.own_globals,
                "cpu_seconds": tests.cpu_seconds,
                "wall_seconds": wall_seconds,
                "memory_bytes": tests.memory_mb * 2**20,
                "output_bytes": OUTPUT_BYTES,
                "packages": self._packages,
                "report": report.fileno(),
                "secret": secret,
            }
            death = self._execute(job, output, deadline=wall_seconds + GRACE_SECONDS)
            report.seek(0)
            lines = report.read().decode(errors="replace").split("\n")
            if lines[0] != "started":
                output.seek(0)
                complaint = output.read(8000).decode(errors="replace").strip().rstrip(".")
                # If the output is a traceback, keep only the exception's line.
                complaint = " ".join(line for line in complaint.split("\n") if not line.startswith((" ", "Traceback")))
                raise SandboxError(complaint or "the sandbox ended before it ran anything")

        for line in lines:
            if line.startswith(secret):
                verdict, reason = json.loads(line.removeprefix(secret))
                if verdict == "invalid tests":
                    raise UserError(f"The task's tests are not valid Python: {reason}. Correct the task.")
                return Outcome(Verdict(verdict), reason)
        return _DEATHS.get(death, Outcome(Verdict.ERROR, "it ended before its tests did"))

    def _execute(self, job: dict, output: IO[bytes], deadline: float) -> int:
        """Runs the job to its end. Returns the signal that ended it, if one did."""
        with contextlib.ExitStack() as stack:
            command = [self._python, "-B", "-P", "-S", "-X", "utf8", "-c", self._script]
            descriptors = [job["report"]]
            readable = [self._python, *_SYSTEM_LIBRARIES, *self._libraries, *self._packages]
            if self.kind == "landlock":
                job = job | {"landlock": {"readable": readable, "seccomp_filter": seccomp_filter(self.kind).hex()}}
            if self.kind == "bubblewrap":
                rules = stack.enter_context(tempfile.TemporaryFile())
                os.pwrite(rules.fileno(), seccomp_filter(self.kind), 0)
                descriptors.append(rules.fileno())
                command = [*bubblewrap_command(readable, SCRATCH_BYTES, descriptors[-1]), *command]
                scratch, start_in = BUBBLEWRAP_SCRATCH, "/"
            else:
                scratch = start_in = stack.enter_context(_scratch_folder())
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=descriptors,
                cwd=start_in,
                env=self._environment(scratch),
                start_new_session=True,
            )
            overdue = self._wait(process, json.dumps(job).encode(), deadline)
        if overdue:
            return signal.SIGALRM
        # bubblewrap reports a signal as a shell does.
        return process.returncode - 128 if self.kind == "bubblewrap" else -process.returncode

    def _wait(self, process: subprocess.Popen, job: bytes, deadline: float) -> bool:
        """Waits for the process, and then kills whatever is left of its group.

        Returns whether it missed the deadline.
        """
        # `wait(timeout)` polls, which would add half to the time of a short program.
        timer, began = threading.Timer(deadline, _kill_group, [process]), time.monotonic()
        timer.start()
        self._running.add(process)
        try:
            if not self._stopped:
                process.communicate(job)
        finally:
            self._running.discard(process)
            timer.cancel()
            with process:
                _kill_group(process)
        if self._stopped:
            raise Stopped
        return time.monotonic() - began >= deadline

    def _environment(self, scratch: str) -> dict[str, str]:
        return {
            "HOME": scratch,
            "TMPDIR": scratch,
            "LD_LIBRARY_PATH": self._libraries[0],
            "PYTHONHASHSEED": "0",  # The order of a set decides some verdicts.
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "MALLOC_ARENA_MAX": "1",  # Each further arena reserves address space, which is what is limited.
        }


@contextlib.contextmanager
def _scratch_folder() -> Iterator[str]:
    folder = tempfile.mkdtemp(prefix="dllm-program-")
    try:
        yield folder
    finally:
        try:
            Path(folder).rmdir()  # Most programs leave nothing.
        except OSError:
            # Python's rmtree recurses, and a program can nest folders to any depth. Neither command follows links.
            subprocess.run(["chmod", "-R", "u+rwX", folder], capture_output=True)  # It may have locked a folder.
            subprocess.run(["rm", "-rf", folder], check=True)


def _kill_group(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS raises PermissionError for an empty group.
        os.killpg(process.pid, signal.SIGKILL)
