"""A real process is killed, stopped or starved of disk, and the same command then finishes its run."""

import errno
import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.robustness import runs

LONG = {"limit": 40}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    output = tmp_path_factory.mktemp("reference")
    assert runs.run(output, **LONG) == 0
    return output


def finish(output, reference):
    """Resume, keeping every whole line, and answering no request twice."""
    before = runs.journal_bytes(output) if (output / "journal.jsonl").exists() and runs.saved_keys(output) else b""
    assert runs.run(output, **LONG) == 0
    assert runs.journal_bytes(output).startswith(before[: before.rfind(b"\n") + 1])
    assert sorted(runs.saved_keys(output)) == sorted(runs.saved_keys(reference))
    runs.assert_same_run(output, reference)
    assert runs.contents(output).keys() == runs.contents(reference).keys()


@pytest.mark.slow
def test_twenty_kills_at_random_moments_change_nothing(tmp_path, reference):
    chance, lines = random.Random(0), runs.journal_bytes(reference).count(b"\n")
    assert len({reply for sample in runs.samples(reference) for reply in sample["replies"]}) > 40
    kills, folders, saved = 0, [tmp_path / "0"], []
    while kills < 20:
        output = folders[-1]
        child = runs.start(output, batch_size=chance.choice([1, 3, 8]), **LONG)
        if chance.random() < 0.2:
            time.sleep(chance.uniform(0, 0.3))  # While it starts, and opens the journal.
        else:  # While it decodes or, after the last line, while it writes the results.
            runs.wait_for_lines(child, output, min(len(saved) + chance.randint(5, 25), lines))
            time.sleep(chance.uniform(0, 0.01))
        child.kill()
        child.join()
        assert child.exitcode in (0, -signal.SIGKILL)
        kills += child.exitcode != 0

        earlier, saved = saved, runs.saved_keys(output) if runs.journal_bytes(output) else []
        assert saved[: len(earlier)] == earlier
        if (output / "results.json").exists():  # Whole or absent, and never ahead of its samples.
            runs.assert_same_run(output, reference)
        if len(saved) == len(runs.saved_keys(reference)):
            folders.append(tmp_path / str(len(folders)))
            saved = []
    for output in filter(os.path.exists, folders):
        finish(output, reference)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_with_its_results_so_far(tmp_path, reference, signal_number):
    child = runs.start(tmp_path, batch_size=1, **LONG)
    runs.wait_for_lines(child, tmp_path, 10)
    os.kill(child.pid, signal_number)
    child.join()
    results = runs.results(tmp_path)
    assert (child.exitcode, results["status"], results["partial"]) == (130, "stopped", True)
    finish(tmp_path, reference)


@pytest.mark.parametrize("full_while_writing", ["the first line", "an answer", "the results"])
def test_a_full_disk_loses_nothing(tmp_path, reference, full_while_writing):
    limit = {"the first line": 50, "an answer": 9_000, "the results": 2_000}[full_while_writing]
    if full_while_writing == "the results":
        (tmp_path / "journal.jsonl").write_bytes(runs.journal_bytes(reference))
    child = runs.start(tmp_path, file_size_limit=limit, **LONG)
    child.join()
    assert child.exitcode == 2
    assert not list(tmp_path.glob("*tmp*"))
    assert not (tmp_path / "results.json").exists() or runs.results(tmp_path)["status"] == "failed"
    finish(tmp_path, reference)


def test_results_and_samples_are_replaced_together_or_not_at_all(finished, monkeypatch):
    def until_the_results(path, *arguments, **options):
        if "results.json" in path.name and arguments[:1] == ("w",):
            raise OSError(errno.ENOSPC, "No space left on device")
        return open_path(path, *arguments, **options)

    before, open_path = (runs.results(finished), runs.samples(finished)), Path.open
    monkeypatch.setattr(Path, "open", until_the_results)
    assert runs.run(finished, limit=1) == 2
    assert (runs.results(finished), runs.samples(finished)) == before


def test_a_killed_run_leaves_no_worker_behind(tmp_path):
    child = runs.start(tmp_path, device="cpu,cpu", batch_size=1, **LONG)
    runs.wait_for_lines(child, tmp_path, 5)
    [worker] = psutil.Process(child.pid).children()
    child.kill()
    child.join()
    deadline = time.monotonic() + 120
    with suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                worker.kill()
                pytest.fail("The worker outlived its run.")
            time.sleep(0.05)


def test_another_number_of_devices_finishes_the_run(finished, unbroken):
    lines = runs.journal_bytes(finished).splitlines(keepends=True)
    (finished / "journal.jsonl").write_bytes(b"".join(lines[:5]))
    assert runs.run(finished, device="cpu,cpu") == 0
    assert runs.results(finished)["environment"]["replicas"] == 2
    runs.assert_same_run(finished, unbroken)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_folder_has_one_writer(tmp_path, capsys, overwrite):
    child = runs.start(tmp_path, batch_size=1, **LONG)
    try:
        runs.wait_for_lines(child, tmp_path, 5)
        os.kill(child.pid, signal.SIGSTOP)
        saved = runs.saved_keys(tmp_path)
        assert runs.run(tmp_path, overwrite=overwrite) == 2
        assert "Another run is writing" in capsys.readouterr().err
        assert runs.saved_keys(tmp_path)[: len(saved)] == saved
    finally:
        child.kill()
        child.join()
