"""The model and the scorers take turns. A run shows that to the user's own code: a sampler, and a task's grader."""

import sys
import time
from types import SimpleNamespace

import pytest

from dllm_runner import evaluate
from dllm_runner.engine.forward import Transfer
from tests import tiny

DOCUMENTS = 12
SLOW = 0.1  # Seconds. One such document uses up more than the scorers' share of a short run.


def one_token_a_step(step):
    sys.modules["watcher"].history.append("step")  # Not through a variable, whose value would change its digest.
    return step.with_proposals(step.propose(), [0])


class WatchedRun:
    """Notes each step of decoding, and the start and end of each document's grading. `grading` is the work between."""

    def __init__(self, task):
        self.task, self.history, self.grading = task, [], lambda: None

    def __call__(self, **options):
        self.history.clear()
        usual = {"limit": DOCUMENTS, "max_new_tokens": 8, "logits_eos_inf": True, "until": [], "batch_size": 1}
        results = evaluate(
            tiny.model("llada"), self.task, sampler=one_token_a_step, show_progress=False, **usual | options
        )
        assert results["status"] == "complete"
        return results

    def grade(self, doc, replies):
        self.history.append("grading")
        self.grading()
        self.history.append("graded")
        return {"exact_match": float(doc["answer"] in replies[0])}

    @property
    def graded_while_decoding(self):
        last_step = len(self.history) - self.history[::-1].index("step")
        return self.history[:last_step].count("graded")


@pytest.fixture
def run(tmp_path, monkeypatch):
    watched = WatchedRun(tiny.changed_task(tmp_path, "toy_add"))
    module = SimpleNamespace(history=watched.history, grade=lambda *arguments: watched.grade(*arguments))
    monkeypatch.setitem(sys.modules, "watcher", module)
    with open(watched.task, "a") as file:  # noqa: PTH123
        file.write("process_results: !function watcher.grade\n")
    return watched


@pytest.fixture
def busy(monkeypatch):
    """Sleeping counts as computing, so a grader is as busy on a loaded machine as on an idle one."""
    monkeypatch.setattr(time, "thread_time", time.monotonic)


def wait_until(condition):
    deadline = time.monotonic() + 2
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


@pytest.mark.usefixtures("busy")
def test_a_slow_grader_never_runs_beside_the_model_and_leaves_most_documents_to_the_end(run):
    expected = run()["results"]
    run.grading = lambda: time.sleep(SLOW)

    assert run()["results"] == expected
    assert "grading step" not in " ".join(run.history)
    assert 1 <= run.graded_while_decoding <= DOCUMENTS // 2


@pytest.mark.usefixtures("busy")
def test_grading_is_free_while_the_model_waits_for_its_device(run, monkeypatch):
    """Each reply takes one pass, and the device takes as long as the grading of the earlier replies."""
    kept_up, wait = [], Transfer.wait

    def slow_device(transfer):
        kept_up.append(wait_until(lambda: run.history.count("graded") == run.history.count("step")))
        time.sleep(0.02)
        return wait(transfer)

    monkeypatch.setattr(Transfer, "wait", slow_device)
    monkeypatch.setattr("dllm_runner.engine.timing._WARM_UP_PASSES", 0)  # Those passes have no reply to grade.
    run.grading = lambda: time.sleep(SLOW / 4)
    run(max_new_tokens=1)

    assert len(kept_up) == DOCUMENTS
    assert kept_up.count(False) <= 2  # A loaded machine may stall a thread.


def test_a_grader_that_waits_for_a_server_runs_beside_the_model(run, monkeypatch):
    wait = Transfer.wait
    monkeypatch.setattr(Transfer, "wait", lambda transfer: time.sleep(0.005) or wait(transfer))
    run.grading = lambda: time.sleep(SLOW)
    run(limit=6, max_new_tokens=16)

    assert "grading step" in " ".join(run.history)


@pytest.mark.usefixtures("busy")
@pytest.mark.slow
def test_resumed_documents_are_graded_at_once(run, tmp_path):
    run(output=tmp_path / "run", limit=DOCUMENTS - 4)
    run.grading = lambda: time.sleep(SLOW)
    run(output=tmp_path / "run")

    assert run.graded_while_decoding >= DOCUMENTS - 4
