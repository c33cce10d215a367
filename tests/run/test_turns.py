"""The model and the scorers take turns."""

import threading
import time

import pytest

from dllm_runner import evaluate
from dllm_runner.engine import engine, forward, turns
from dllm_runner.run import session
from dllm_runner.run.decoding import Decoder
from tests import tiny

DOCUMENTS = 12


@pytest.fixture
def history(monkeypatch):
    """In order, the starts and ends of passes and of scoring, and the end of decoding."""
    history = []

    def noting(name, work):
        def noted(*arguments):
            history.append(f"{name} begins")
            result = work(*arguments)
            history.append(f"{name} ends")
            return result

        return noted

    monkeypatch.setattr(engine, "Pass", noting("pass", engine.Pass))
    monkeypatch.setattr(session, "score_document", noting("scoring", session.score_document))
    monkeypatch.setattr(Decoder, "_accept", noting("saving", Decoder._accept))
    return history


def run(**options):
    return evaluate(
        tiny.model("llada"), tiny.task("toy_add"), batch_size=1, show_progress=False, **{"limit": DOCUMENTS} | options
    )


def slow_down(monkeypatch, wait):
    score = session.score_document
    monkeypatch.setattr(session, "score_document", lambda *arguments: wait() or score(*arguments))


def spin():
    end = time.thread_time() + 0.02
    while time.thread_time() < end:
        pass


def scored_while_decoding(history):
    last_pass = len(history) - history[::-1].index("pass begins")
    return history[:last_pass].count("scoring ends")


def test_no_document_is_scored_during_a_pass(history, monkeypatch):
    monkeypatch.setattr(turns, "_SHARE", 1)
    monkeypatch.setattr(session._Effort, "mostly_waits", False)  # As it may seem to on a busy machine.
    slow_down(monkeypatch, spin)
    run()

    events = [event for event in history if "saving" not in event]
    assert all(end == begin.replace("begins", "ends") for begin, end in zip(events[::2], events[1::2], strict=True))
    assert scored_while_decoding(history) >= DOCUMENTS // 2


def test_a_scorer_that_has_had_its_share_waits_for_the_model(history, monkeypatch):
    expected = run()["results"]
    history.clear()
    monkeypatch.setattr(turns, "_SHARE", 0)
    monkeypatch.setattr(session._Effort, "mostly_waits", False)
    slow_down(monkeypatch, spin)

    assert run()["results"] == expected
    assert scored_while_decoding(history) >= 1  # The allowance.

    history.clear()
    monkeypatch.setattr(turns, "_ALLOWANCE_SECONDS", 0)
    assert run()["results"] == expected
    assert (scored_while_decoding(history), history.count("scoring ends")) == (0, DOCUMENTS)


def test_scoring_is_free_while_the_model_waits_for_its_device(history, monkeypatch):
    monkeypatch.setattr(turns, "_SHARE", 0)
    wait = forward.Transfer.wait

    def wait_until_all_is_scored(transfer):
        deadline = time.monotonic() + 5
        while history.count("scoring ends") < len(answered) and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.002)
        return wait(transfer)

    answered, accept = [], Decoder._accept
    monkeypatch.setattr(Decoder, "_accept", lambda decoder, done: accept(decoder, done) or answered.extend(done))
    monkeypatch.setattr(forward.Transfer, "wait", wait_until_all_is_scored)
    monkeypatch.setattr(turns, "_ALLOWANCE_SECONDS", 0.15)  # Less than the scoring takes.
    slow_down(monkeypatch, spin)
    run(max_new_tokens=4)

    assert scored_while_decoding(history) == DOCUMENTS - 1


def test_a_scorer_that_waits_for_a_server_needs_no_turn(history, monkeypatch):
    calls, passed = [], threading.Event()

    def wait_for_a_pass():
        calls.append(len(history))
        time.sleep(0.1)
        if len(calls) > 1 and "pass ends" in history[calls[-1] :]:
            passed.set()

    monkeypatch.setattr(turns, "_SHARE", 0)
    slow_down(monkeypatch, wait_for_a_pass)
    run(max_new_tokens=64, logits_eos_inf=True, until=[], limit=8)
    assert passed.is_set()


def test_resumed_documents_are_scored_at_once(history, monkeypatch, tmp_path):
    run(output=tmp_path, limit=DOCUMENTS - 4)
    history.clear()
    monkeypatch.setattr(turns, "_SHARE", 0)
    slow_down(monkeypatch, spin)
    run(output=tmp_path)

    assert scored_while_decoding(history) >= DOCUMENTS - 4
