"""Whole runs on the tiny models."""

import json
import threading

import pytest

from dllm_runner import evaluate, events
from tests import tiny

TOY_SCORES = {
    "llada": {"toy_colour": 1, "toy_colour_word": 1, "toy_place": 1, "toy_add": 0.99, "toy_add_chat": 0.95},
    "dream": {"toy_colour": 1, "toy_colour_word": 1, "toy_place": 1, "toy_add": 1, "toy_add_chat": 1},
    "bert": {"toy_colour": 1, "toy_colour_word": 0.167, "toy_place": 1, "toy_add": 1, "toy_add_chat": 1},
}


def scores(family, tasks, **options):
    results = evaluate(tiny.model(family), list(map(tiny.task, tasks)), show_progress=False, device="cpu", **options)
    assert (results["status"], results["partial"]) == ("complete", False)
    return {task: round(results["results"][task][key], 3) for task, key in results["primary_metrics"].items()}


@pytest.mark.parametrize("batch_size", [1, 16])
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.slow
def test_toy_scores(family, batch_size):
    *plain, chat = TOY_SCORES[family]
    found = scores(family, plain, batch_size=batch_size)
    found |= scores(family, [chat], batch_size=batch_size, temperature=0)  # As the reference, also for Dream.
    assert found == TOY_SCORES[family]

    adapted = scores(family, ["toy_colour", "toy_colour_word"], batch_size=batch_size, adaptor=tiny.adaptor(family))
    assert adapted == {"toy_colour": 0, "toy_colour_word": 0.167 if family == "bert" else 0}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, heard = tmp_path_factory.mktemp("run"), []
    tasks = [tiny.task("toy_add"), tiny.task("toy_colour_word")]

    def listen(event):
        journalled = (folder / "journal.jsonl").read_text() if isinstance(event, events.Scored) else ""
        heard.append((event, threading.current_thread(), journalled))

    options = {"limit": 10, "block_length": 8, "batch_size": 1, "show_progress": False}
    return evaluate(tiny.model("llada"), tasks, folder, listeners=[listen], **options), folder, heard


def test_results(run):
    results, folder, _ = run
    cost = results["cost"]["toy_add"]

    assert json.loads((folder / "results.json").read_text()) == results
    assert (results["format_version"], results["status"], results["partial"]) == (1, "complete", True)
    assert results["n-samples"]["toy_add"] == {"original": 100, "effective": 10}
    assert results["settings"]["toy_add"].items() >= {"steps": 32, "block_length": 8, "until": ["\n\n"]}.items()
    assert results["model"].items() >= {"family": "llada", "tokenizer": "model", "load_in_4bit": False}.items()
    assert cost["forward_passes"] <= 10 * 10
    assert cost["tokens_per_forward"] == cost["reply_tokens"] / cost["forward_passes"]
    assert results["cost"]["toy_colour_word"]["forward_passes"] == 10


def test_samples_and_journal(run):
    _, folder, _ = run
    samples, journal = tiny.read_lines(folder / "samples.jsonl"), tiny.read_lines(folder / "journal.jsonl")
    answers = {line["key"]: line["answer"] for line in journal if "answer" in line}
    reply, choice = samples[0], samples[10]

    assert [sample["doc_id"] for sample in samples] == [*range(10), *range(10)]
    assert (reply["prompt"], reply["target"]) == ("Q: What is 2 + 3?\nA:", "5")
    assert (reply["replies"], reply["extracted"]) == ([" The answer is 5."], {"number": "5"})
    assert (choice["choices"][0], choice["extracted"], choice["metrics"]) == (" red", {"none": 0}, {"acc,none": 1})
    assert choice["replies"] == [answers[key]["loglikelihood"] for key in choice["keys"]]
    assert answers[choice["keys"][0]]["is_greedy"] is None
    trace = answers[reply["keys"][0]]["trace"]
    assert sorted(trace["steps"][:8]) == list(range(8))
    assert all(0 < confidence <= 1 for confidence in trace["confidences"][:8])


def test_each_document_is_announced_on_the_callers_thread_once_it_is_journalled(run):
    _, _, heard = run
    scored = [(event, journal) for event, _, journal in heard if isinstance(event, events.Scored)]

    assert {thread for _, thread, _ in heard} == {threading.current_thread()}
    assert [event.progress.documents_done for event, _ in scored] == list(range(1, 21))
    assert all(key in journal for event, journal in scored for key in event.sample["keys"])
    assert (scored[-1][0].running_score, scored[-1][0].progress.fraction) == (1, 1)
    assert isinstance(heard[-1][0], events.Finished)


def test_results_arrive_while_decoding_goes_on_and_a_stop_keeps_them(tmp_path):
    cancel = threading.Event()
    listeners = [lambda event: isinstance(event, events.Scored) and cancel.set()]

    options = {"batch_size": 1, "show_progress": False, "listeners": listeners, "cancel": cancel}
    results = evaluate(tiny.model("llada"), tiny.task("toy_add"), tmp_path, **options)
    assert (results["status"], results["partial"]) == ("stopped", True)
    assert 1 <= len(tiny.read_lines(tmp_path / "samples.jsonl")) < 100


def test_a_slow_sample_shows_progress_within_itself(monkeypatch):
    monkeypatch.setattr("dllm_runner.run.session._PROGRESS_SECONDS", 0)
    monkeypatch.setattr("dllm_runner.run.session._POLL_SECONDS", 0.001)
    heard = []

    options = {"limit": 1, "max_new_tokens": 96, "block_length": 96, "until": [], "logits_eos_inf": True}
    evaluate(tiny.model("llada"), tiny.task("toy_add"), listeners=[heard.append], show_progress=False, **options)
    within = [event for event in heard if isinstance(event, events.Progress) and event.furthest]
    assert len({event.furthest for event in within}) > 1
    assert all(event.seconds_left is not None for event in within)


@pytest.mark.parametrize(("options", "exact"), [({}, True), ({"threshold": 0.9}, False), ({"cache": "dual"}, False)])
def test_approximate_decoding_is_marked(options, exact, capsys):
    results = evaluate(tiny.model("dream"), tiny.task("toy_add"), limit=1, max_new_tokens=40, **options)

    settings = results["settings"]["toy_add"]
    assert (settings["exact"], settings["block_length"], settings["top_p"]) == (exact, 40 if exact else 32, 0.95)
    assert ("approximate" in capsys.readouterr().out) != exact
