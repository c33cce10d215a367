"""The script that runs in the sandbox. It sets its own limits, runs one program with its tests, and reports.

The job comes as JSON on standard input. The report goes to the file descriptor that the job names: one line when the
limits are in force, and a second line with the verdict. The second line starts with a secret from the job, so a program
cannot fake a pass by its exit status or its output.
"""

import json
import os
import random
import resource
import signal
import site
import sys
import types
from collections.abc import Callable

_NEW_PROCESS_EVENTS = {"os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen"}
_REASON_LENGTH = 300
_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 1, 22, 2


def _refuse_new_processes(event: str, _arguments: tuple) -> None:
    if event in _NEW_PROCESS_EVENTS:
        raise PermissionError("a program may not start other processes")


def _lower_limit(kind: int, value: int, *, final: bool = True) -> None:
    _, ceiling = resource.getrlimit(kind)
    if ceiling != resource.RLIM_INFINITY:
        value = min(value, ceiling)
    resource.setrlimit(kind, (value, value if final else ceiling))


def _limit_self(job: dict) -> None:
    # Only the soft limit: the hard one sends SIGKILL, which would read as the kernel's out-of-memory killer.
    _lower_limit(resource.RLIMIT_CPU, job["cpu_seconds"], final=False)
    _lower_limit(resource.RLIMIT_FSIZE, job["output_bytes"])
    _lower_limit(resource.RLIMIT_NOFILE, 64)
    _lower_limit(resource.RLIMIT_CORE, 0)
    if sys.platform != "darwin":  # macOS rejects this limit.
        _lower_limit(resource.RLIMIT_AS, job["memory_bytes"])
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    signal.alarm(job["wall_seconds"])  # Ends a sleeping program even if the evaluator has been killed.
    sys.addaudithook(_refuse_new_processes)


def _confine_self(readable: list[str], seccomp_filter: str) -> None:
    """Restricts files with Landlock, and everything else with seccomp. Neither needs privileges."""
    import ctypes

    from landlock import FSAccess, Ruleset

    rules = Ruleset()
    for path in filter(os.path.exists, [*readable, "/dev/urandom", "/dev/zero"]):
        rules.allow(path, rules=FSAccess.READ_FILE | (FSAccess.READ_DIR if os.path.isdir(path) else 0))  # noqa: PTH112
    rules.allow(os.devnull, rules=FSAccess.READ_FILE | FSAccess.WRITE_FILE)
    rules.allow(os.curdir)
    rules.apply()

    # The filter comes compiled, since importing libseccomp's binding would double the time of a short program.
    class Program(ctypes.Structure):
        _fields_ = (("instructions", ctypes.c_ushort), ("filter", ctypes.c_char_p))

    bpf, libc = bytes.fromhex(seccomp_filter), ctypes.CDLL(None, use_errno=True)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if libc.prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.byref(Program(len(bpf) // 8, bpf))):
        raise OSError(ctypes.get_errno(), "the kernel refused the seccomp filter")
    os.chmod, os.utime = _skipped_in_scratch(os.chmod), _skipped_in_scratch(os.utime)


def _skipped_in_scratch(change: Callable[..., None]) -> Callable[..., None]:
    """Wraps `chmod` or `utime`, so that the call does nothing for a path in the scratch folder.

    Landlock does not guard a file's mode and times, so the seccomp filter refuses these calls everywhere. But harmless
    functions such as `shutil.copy` make them, and must not fail.
    """
    scratch = f"{os.path.realpath(os.curdir)}/"

    def skip(path: str | int, *arguments: object, **keywords: object) -> None:
        # A missing file still raises, which is how `Path.touch` knows to create it.
        if isinstance(path, int) or not f"{os.path.realpath(os.fsdecode(path), strict=True)}/".startswith(scratch):
            change(path, *arguments, **keywords)

    return skip


def _describe(error: BaseException, tests: str) -> str:
    """The exception, and the line of the tests that led to it."""
    line, frame = "", error.__traceback__
    while frame:
        if frame.tb_frame.f_code.co_filename == "<tests>":
            line = tests.split("\n")[frame.tb_lineno - 1].strip()
        frame = frame.tb_next
    message = f"{type(error).__name__}: {error}".removesuffix(": ")[:_REASON_LENGTH]
    return f"{message} in `{line[:_REASON_LENGTH]}`" if line else message


def _judge(job: dict) -> tuple[str, str]:
    try:
        program = compile(job["program"], "<program>", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return "syntax error", _describe(error, "")
    inside_tests: dict = {"__name__": "inside_tests"}
    exec(job["inside_tests"], inside_tests)
    try:
        tests = inside_tests["TestScript"](job["tests"], job["calls"])
    except SyntaxError as error:
        return "invalid tests", str(error)

    # The module is not named `__main__`. As in other harnesses, the program's `if __name__ == "__main__"` block is
    # skipped.
    module = sys.modules["solution"] = types.ModuleType("solution")
    testing = False
    try:
        exec(program, vars(module))
        testing = True
        if job["own_globals"]:
            names, module = vars(module), types.ModuleType("tests")
            vars(module).update(names)
        tests.run(module)
    except MemoryError:
        return "out of memory", ""
    except BaseException as error:
        wrong = testing and isinstance(error, AssertionError)
        return "wrong answer" if wrong else "error", _describe(error, job["tests"])
    return "passed", ""


def main() -> None:
    job = json.load(sys.stdin)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    report, secret = job.pop("report"), job.pop("secret")
    write, dumps, leave = os.write, json.dumps, os._exit  # The program may replace these.
    sys.path += job["packages"]
    site.setquit()
    random.seed(0)  # Some tests draw their inputs.
    _limit_self(job)
    if job["landlock"]:
        _confine_self(**job["landlock"])
    write(report, b"started\n")
    verdict = _judge(job)
    write(report, f"\n{secret}{dumps(verdict)}\n".encode())
    leave(0)  # Waits for none of the program's threads or exit handlers.


if __name__ == "__main__":
    main()
