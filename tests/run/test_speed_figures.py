"""What a run says of its passes, its rates and its way of decoding."""

import re

import pytest

from dllm_runner import evaluate
from dllm_runner.engine import engine, timing
from dllm_runner.engine.jobs import Job
from tests import tiny


def test_the_printed_passes_account_for_the_printed_rate(tmp_path, capsys):
    task = tiny.changed_task(tmp_path, "toy_add", repeats=4)
    cost = evaluate(tiny.model("llada"), task, tmp_path / "run", limit=2, threshold=0.9)["cost"]["toy_add"]

    printed = re.search(r"(\d+) forward passes and (\d+) shared, (\S+) tokens per pass", capsys.readouterr().out)
    own, shared, rate = map(float, printed.groups())
    assert shared == 3 * own
    assert rate == pytest.approx(cost["reply_tokens"] / (own + shared), abs=0.005)
    assert "Shared passes" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.slow
def test_a_rate_is_marked_as_that_of_one_replica(tmp_path, capsys):
    evaluate(tiny.model("llada"), tiny.task("toy_add"), tmp_path, limit=2, device="cpu,cpu")

    assert "tokens per second on each of 2 replicas" in capsys.readouterr().out
    assert "summed over the 2 replicas" in (tmp_path / "report.html").read_text()


def test_four_bits_are_printed_and_their_library_recorded(capsys):
    results = evaluate(tiny.model("llada"), tiny.task("toy_colour"), limit=1, load_in_4bit=True, device="cpu")

    assert "(llada, float32, 4-bit)" in capsys.readouterr().out
    assert re.match(r"\d+\.\d+", results["environment"]["bitsandbytes"])


@pytest.mark.parametrize("threshold", [None, 0.9])
def test_a_threshold_overrides_random_remasking_and_says_so(tmp_path, threshold):
    task = tiny.changed_task(tmp_path, "toy_add", repeats=2)
    results = evaluate(tiny.model("llada"), task, limit=1, remasking="random", threshold=threshold, show_progress=False)

    for warning in ("samples are all the same", "setting remasking has no effect"):
        assert (warning in " ".join(results["warnings"])) == bool(threshold)


def timed(folder=None, **options):
    return evaluate(tiny.model("llada"), tiny.task("toy_add"), folder, show_progress=False, **options)


@pytest.fixture
def ticks(monkeypatch):
    """A clock that moves only while a request steps on: by 100 s the very first time, and by 1 s after that."""
    ticks, accept = [], Job.accept

    def slow_accept(job, *reading):
        ticks.append(1 if ticks else 100)
        return accept(job, *reading)

    monkeypatch.setattr(Job, "accept", slow_accept)
    for module in (engine, timing):
        monkeypatch.setattr(module, "model_clock", lambda: sum(ticks))
    return ticks


def test_the_warm_up_is_not_timed_and_the_sampler_is(ticks):
    cost = timed(limit=2, batch_size=1)["cost"]["toy_add"]

    assert cost["seconds"] == cost["forward_passes"] < len(ticks)
    assert (cost["latency"], cost["in_flight"]) == (cost["forward_passes"] / 2, 1)
    assert cost["peak_bytes"] > 2**26


def test_requests_that_share_their_passes_each_wait_for_all(ticks):
    cost = timed(limit=3, max_new_tokens=2, steps=1)["cost"]["toy_add"]

    assert [cost[key] for key in ("seconds", "latency", "in_flight")] == pytest.approx([3, 3, 3])


def test_a_resumed_run_keeps_the_conditions_that_each_answer_was_timed_under(tmp_path):
    (first,) = timed(tmp_path, limit=2, batch_size=1)["timings"]["toy_add"]
    assert (first["batch_size"], first["backend"], first["replicas"]) == (1, None, 1)

    assert timed(tmp_path, limit=2, batch_size=8)["timings"]["toy_add"] == [first]  # Nothing was decoded.
    earlier, later = timed(tmp_path, limit=4, batch_size=8)["timings"]["toy_add"]
    assert (earlier, later["batch_size"], later["hardware"]) == (first, 8, first["hardware"])
