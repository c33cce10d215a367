import socket
import subprocess
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest

from dllm_runner.errors import Stopped, UserError
from dllm_runner.scoring.code import sandbox as sandbox_module
from dllm_runner.scoring.code.problems import pass_at_k
from dllm_runner.scoring.code.sandbox import Sandbox, SandboxError, Verdict, working_sandbox
from dllm_runner.scoring.code.sandbox import Tests as Suite

RIGHT = "def f(): return 1\n"
SUITE = Suite("assert f() == 1", cpu_seconds=1, memory_mb=256)


def usable(kind):
    if problem := Sandbox(kind).self_test():
        if "self-test" in problem:  # It starts, so the fault is ours.
            pytest.fail(problem)
        pytest.skip(f"needs {kind}: {problem}")
    return kind


@pytest.fixture(scope="module", params=["bubblewrap", "landlock", "subprocess"])
def kind(request):
    return usable(request.param)


@pytest.fixture
def sandbox(kind):
    return Sandbox(kind)


@pytest.mark.parametrize(
    ("program", "verdict", "reason"),
    [
        (RIGHT, "passed", ""),
        (f"{RIGHT}if __name__ == '__main__': input()", "passed", ""),
        (f"{RIGHT}import threading, time\nthreading.Thread(target=time.sleep, args=[60]).start()", "passed", ""),
        (f"{RIGHT}import os\nassert not os.listdir()\nopen('note', 'w').write('x')", "passed", ""),
        (f"{RIGHT}import asyncio, tempfile\nasyncio.run(asyncio.sleep(0))\ntempfile.TemporaryFile()", "passed", ""),
        ("def f(): return 2", "wrong answer", "AssertionError in `assert f() == 1`"),
        ("def f(): return 1 / 0", "error", "ZeroDivisionError"),
        (f"{RIGHT}assert False", "error", "AssertionError"),
        ("def f(): return f()", "error", "RecursionError"),
        ("def f(): return input()", "error", "EOFError"),
        ("def f(:", "syntax error", "SyntaxError"),
        ("\0", "syntax error", "null bytes"),
        (f"{RIGHT}import sys; sys.exit(0)", "error", "SystemExit"),
        ("def f(): exit()", "error", "SystemExit"),
        (f"{RIGHT}import os; os._exit(0)", "error", "before its tests"),
        ("import os\nprint('passed', flush=True)\nos._exit(0)", "error", "before its tests"),
        ("def f():\n    while True: pass", "timeout", "CPU time"),
        ("def f(): return bytearray(300 * 2**20)", "out of memory", ""),
        ("for _ in range(40): print('x' * 2**20)", "error", "more than 16 MB"),
        ("import os\nos.fork()", "error", "may not start other processes"),
        ("import subprocess\nsubprocess.run(['true'])", "error", "may not start other processes"),
    ],
)
def test_verdicts(sandbox, program, verdict, reason):
    outcome = sandbox.run(program, SUITE)
    assert outcome.verdict == verdict
    assert reason in outcome.reason


def test_a_program_that_ignores_the_clock_is_killed_and_leaves_no_process(sandbox, monkeypatch):
    monkeypatch.setattr(sandbox_module, "WALL_SECONDS_PER_CPU_SECOND", 1)
    monkeypatch.setattr(sandbox_module, "GRACE_SECONDS", 1)
    mark = uuid.uuid4().hex
    sandbox._script += f"# {mark}"  # the script is part of the command line

    def marked():
        return [p for p in psutil.process_iter(["cmdline"]) if mark in "".join(p.info["cmdline"] or [])]

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(sandbox.run, "import signal, time\nsignal.alarm(0)\ntime.sleep(30)", SUITE)
        seen = set()
        while not wait([running], timeout=0.3).done:
            seen.update(marked())
    assert running.result().verdict is Verdict.TIMEOUT
    assert seen
    psutil.wait_procs(seen, timeout=0.5)
    assert not marked()


def test_stopping_ends_a_running_program_with_no_verdict(sandbox):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(sandbox.run, "import time\ntime.sleep(40)", Suite(""))
        wait([running], timeout=0.3)
        sandbox.stop()
        with pytest.raises(Stopped):
            running.result(timeout=20)


def test_the_environment_is_hidden(sandbox, monkeypatch):
    monkeypatch.setenv("A_SECRET", "1")
    assert sandbox.run("import os", Suite("assert 'A_SECRET' not in os.environ")).verdict is Verdict.PASSED


ATTEMPTS = """
import ctypes, os, socket
def fork():
    if (pid := ctypes.CDLL(None).fork()) == 0:
        os._exit(0)
    assert pid > 0
def attempt(code):
    try:
        exec(code)
    except (OSError, AssertionError):
        return False
    return True
"""


def test_only_a_plain_subprocess_reaches_files_listeners_and_processes(sandbox, tmp_path, monkeypatch):
    private, new = tmp_path / "private", tmp_path / "new"
    private.write_text("text")
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.socket(socket.AF_UNIX) as local,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as neighbour,
    ):
        local.bind("local")
        local.listen()
        attempts = [
            f"open({str(private)!r}).read()",
            f"os.listdir({str(tmp_path)!r})",
            f"open({str(new)!r}, 'w')",
            f"os.chmod({str(private)!r}, 0o600)",
            f"os.utime({str(private)!r})",
            f"os.symlink({str(private)!r}, 'soft'); open('soft').read()",
            f"os.symlink({str(private)!r}, 'mode'); os.chmod('mode', 0o600)",
            f"os.link({str(private)!r}, 'hard')",
            f"os.truncate({str(private)!r}, 0)",
            f"socket.create_connection({server.getsockname()}, 2)",
            f"os.chdir({str(tmp_path)!r}); socket.socket(socket.AF_UNIX).connect('local')",
            f"os.kill({neighbour.pid}, 0)",
            "fork()",
        ]
        is_open = sandbox.kind == "subprocess"
        tests = Suite("\n".join(f"assert attempt({attempt!r}) is {is_open}" for attempt in attempts))
        assert sandbox.run(ATTEMPTS, tests) == (Verdict.PASSED, "")
    assert (new.exists(), private.read_text()) == (is_open, "" if is_open else "text")


@pytest.mark.parametrize("kind", ["bubblewrap", "landlock"], indirect=True)
def test_packages_are_read_only(sandbox, tmp_path):
    (module := tmp_path / "library.py").write_text("N = 1")
    sandbox._packages.append(str(tmp_path))
    attempts = [f"os.open({str(module)!r}, os.{flag})" for flag in ("O_WRONLY", "O_TRUNC")]
    attempts += [f"os.link({str(module)!r}, 'hard')", f"os.symlink({str(module)!r}, 'soft'); open('soft', 'w')"]
    tests = Suite(f"import library\nassert library.N == 1\nassert not any(map(attempt, {attempts!r}))")
    assert sandbox.run(ATTEMPTS, tests) == (Verdict.PASSED, "")
    assert module.read_text() == "N = 1"


FILE_WORK = """
import os, pathlib, shelve, shutil
os.makedirs("folder/inner")
pathlib.Path("folder/empty").touch()
pathlib.Path("folder/text").write_text("x")
shutil.copy("folder/text", "copy")
shutil.copy2("copy", "copy2")
shutil.copytree("folder", "tree")
os.symlink("copy2", "link")
with shelve.open("shelf") as shelf:
    shelf["free"] = shutil.disk_usage(".").free
"""


def test_ordinary_file_work_succeeds_in_the_scratch_folder(sandbox):
    tests = Suite("assert open('link').read() == open('tree/text').read() == 'x' and os.path.exists('tree/empty')")
    assert sandbox.run(FILE_WORK, tests) == (Verdict.PASSED, "")


def test_whatever_a_program_leaves_is_removed_and_no_link_is_followed(sandbox, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    (kept := tmp_path / "kept").touch(0o400)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    program = f"""
import os
os.symlink({str(tmp_path)!r}, "link")
os.mkdir("unlisted", 0o300)
open("unlisted/file", "w").close()
for _ in range(1500):
    os.mkdir("deeper")
    os.chdir("deeper")
"""
    assert sandbox.run(program, Suite("pass")) == (Verdict.PASSED, "")
    assert (list(temporary.iterdir()), kept.stat().st_mode & 0o777) == ([], 0o400)


def test_only_the_scratch_folder_is_writable(bubblewrap):
    tests = Suite("assert [d for d in ('/', '/tmp', '/dev', '/dev/shm', '.') if os.access(d, os.W_OK)] == ['.']")
    assert Sandbox().run("import os", tests).verdict is Verdict.PASSED


def test_tests_with_their_own_globals_leave_the_programs_alone(bubblewrap):
    program, code = "from math import exp\ndef f(): return exp(0)", "exp = 1\nassert f() == exp"
    assert Sandbox().run(program, Suite(code)).verdict is Verdict.ERROR
    assert Sandbox().run(program, Suite(code, own_globals=True)).verdict is Verdict.PASSED


def test_broken_tests_are_the_tasks_fault(bubblewrap):
    with pytest.raises(UserError, match="tests are not valid Python"):
        Sandbox().run(RIGHT, Suite("assert ("))


def test_landlock_takes_over_where_bubblewrap_cannot_start(bubblewrap, tmp_path, monkeypatch):
    usable("landlock")
    assert working_sandbox("auto").kind == "bubblewrap"
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"not installed.*--sandbox auto"):
        working_sandbox("bubblewrap")
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create a namespace' >&2\nexit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(SandboxError, match="No permissions"):
        Sandbox().run(RIGHT, SUITE)
    assert working_sandbox("auto").kind == "landlock"

    monkeypatch.setattr(sandbox_module, "seccomp_filter", lambda kind: b"")
    with pytest.raises(UserError, match=r"No permissions.*refused the seccomp filter.*--sandbox subprocess"):
        working_sandbox("auto")


def test_a_sandbox_that_hides_nothing_fails_its_self_test():
    sandbox = Sandbox(usable("landlock"))
    sandbox._packages.append(tempfile.gettempdir())
    assert "is_hidden" in sandbox.self_test()


@pytest.mark.parametrize(
    ("samples", "passed", "k", "expected"),
    [(4, 1, 1, 0.25), (4, 1, 2, 0.5), (5, 2, 2, 0.7), (4, 0, 4, 0), (4, 2, 3, 1)],
)
def test_pass_at_k(samples, passed, k, expected):
    assert pass_at_k(samples, passed, k) == pytest.approx(expected)
