"""Faults end in a clear message or a failed task, never in a score."""

import csv
import json
import math
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from dllm_runner import lm_eval_internals
from dllm_runner.cli.main import main
from dllm_runner.errors import TaskError
from dllm_runner.models.transformer import Transformer
from dllm_runner.options import MAX_CANVAS, MAX_DRAWS, MAX_LENGTH
from dllm_runner.run import plan
from tests import tiny
from tests.robustness import runs

SUMS = Path(tiny.task("toy_add")).read_text().replace("add.jsonl", json.dumps(str(tiny.TINY / "tasks" / "add.jsonl")))
HELPERS = """
import os

def crash(*_):
    raise ZeroDivisionError("no luck")

def offline(**_):
    raise ConnectionError("Couldn't reach the Hub")

def leak(**_):
    raise PermissionError(f"https://me:made-up-1@hub.invalid/data?key=made-up-2 {os.environ['HF_TOKEN']}")

def escape(*_):
    raise ValueError("\\x1b[2J\\x9b31m\\x07[bold]")
"""
BROKEN = {
    "no network": SUMS + "custom_dataset: !function helpers.offline\n",
    "bad template": SUMS.replace("{{question}}", "{{question"),
    "missing column": SUMS.replace("{{question}}", "{{problem}}"),
    "crashing metric": SUMS + "process_results: !function helpers.crash\n",
    "crashing aggregation": SUMS.replace("aggregation: mean", "aggregation: !function helpers.crash"),
}


def task_file(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "helpers.py").write_text(HELPERS)
    (folder / "broken.yaml").write_text(text.replace("toy_add", "broken"))
    return folder / "broken.yaml"


def limit_memory(monkeypatch, most_tokens, error):
    """Returns the sizes of the passes that were turned away."""
    encode, refused = Transformer.encode, []

    def limited(self, feeds, *arguments):
        if (tokens := sum(len(feed.tokens) for feed in feeds)) > most_tokens:
            refused.append(tokens)
            raise error
        return encode(self, feeds, *arguments)

    monkeypatch.setattr(Transformer, "encode", limited)
    return refused


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
    ids=["GPU", "CPU"],
)
def test_out_of_memory_shrinks_the_batch_and_changes_no_answer(tmp_path, unbroken, monkeypatch, error):
    refused = limit_memory(monkeypatch, 60, error)
    assert runs.run(tmp_path) == 0
    assert refused
    runs.assert_same_run(tmp_path, unbroken)


def test_a_request_that_cannot_fit_says_what_to_change_and_the_change_resumes(tmp_path, unbroken, monkeypatch, capsys):
    assert runs.run(tmp_path, tasks=tiny.task("toy_place")) == 0
    limit_memory(monkeypatch, 60, MemoryError())
    assert runs.run(tmp_path, max_new_tokens=128) == 2
    assert re.search("runs out of memory.*--max-new-tokens", capsys.readouterr().err)
    assert runs.results(tmp_path)["status"] == "failed"
    assert runs.run(tmp_path) == 0
    runs.assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("fault", BROKEN)
def test_a_failing_task_takes_no_other_down(tmp_path, unbroken, fault):
    tasks, output = f"{task_file(tmp_path / 'task', BROKEN[fault])},{runs.TASKS}", tmp_path / "run"
    assert runs.run(output, tasks=tasks) == 1
    results = runs.results(output)
    assert (results["status"], results["partial"], list(results["failures"])) == ("failed", True, ["broken"])
    assert results["results"] == runs.results(unbroken)["results"]


def test_a_run_that_lacks_a_task_is_partial_though_the_others_are_whole(tmp_path):
    (tmp_path / "quiz.csv").write_text("question,A,B,answer\nIs it?,yes,no,A\n")
    tasks = f"{task_file(tmp_path / 'task', BROKEN['no network'])},{tmp_path / 'quiz.csv'}"
    assert runs.run(tmp_path / "run", tasks=tasks) == 1
    assert runs.results(tmp_path / "run")["partial"]


@pytest.mark.parametrize("step", ["check_task", "prepare_task"])
def test_a_task_that_cannot_load_fails_alone_in_a_dry_run(tmp_path, capsys, monkeypatch, step):
    def without_sums(selected, *arguments, original=getattr(plan, step)):  # noqa: B008
        if selected.task_name == "toy_add":
            raise TaskError("it lacks a package.")
        return original(selected, *arguments)

    monkeypatch.setattr(plan, step, without_sums)
    assert runs.run(tmp_path, dry_run=True) == 1
    assert re.search("Failed: toy_add: it lacks a package.*toy_place: 4 documents", capsys.readouterr().out, re.DOTALL)


def test_scoring_again_goes_on_without_a_task_that_cannot_load(tmp_path):
    assert runs.run(tmp_path / "run", tasks=f"{task_file(tmp_path / 'task', SUMS)},{runs.TASKS}", limit=1) == 0
    task_file(tmp_path / "task", BROKEN["no network"])
    trusted = ["--include-path", str(tmp_path / "task")]
    assert main(["score", str(tmp_path / "run"), *trusted, "--output", str(tmp_path / "again")]) == 1
    results = runs.results(tmp_path / "again")
    assert (list(results["failures"]), list(results["results"])) == (["broken"], ["toy_add", "toy_place"])


@pytest.mark.parametrize("closed", ["pipe", "from the start"])
def test_a_closed_stdout_fails_no_run(tmp_path, unbroken, monkeypatch, closed):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        for name in ("stdout", "stderr"):
            patch.setattr(sys, name, pipe if closed == "pipe" else None)
        assert runs.run(tmp_path) == 0
    runs.assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("terminal", [False, True])
def test_the_streams_of_the_process_are_never_replaced(tmp_path, monkeypatch, terminal):
    """If they are, another thread's `print` can crash the interpreter."""
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    seen, aggregate = set(), lm_eval_internals._compute_task_aggregations

    def watched(*arguments):
        seen.add((sys.stdout, sys.stderr))
        return aggregate(*arguments)

    monkeypatch.setattr(lm_eval_internals, "_compute_task_aggregations", watched)
    assert runs.run(tmp_path) == 0
    assert seen == {(sys.stdout, sys.stderr)}


def test_fail_on_error_stops_before_the_weights_load(tmp_path, capsys, no_weights):
    tasks = f"{runs.TASKS},{task_file(tmp_path / 'task', BROKEN['no network'])}"
    assert runs.run(tmp_path / "run", tasks=tasks, fail_on_error=True) == 1
    assert "Couldn't reach the Hub" in capsys.readouterr().err


def test_fail_on_error_stops_at_a_crashing_metric(tmp_path):
    tasks = f"{task_file(tmp_path / 'task', BROKEN['crashing metric'])},{runs.TASKS}"
    assert runs.run(tmp_path / "run", tasks=tasks, fail_on_error=True, limit=None, batch_size=1) == 1
    results = runs.results(tmp_path / "run")
    assert (results["status"], list(results["failures"]), results["results"]) == ("failed", ["broken"], {})


def test_a_scoring_failure_loses_no_replies(tmp_path, request):
    assert runs.run(tmp_path / "run", tasks=task_file(tmp_path / "task", BROKEN["crashing metric"])) == 1
    request.getfixturevalue("no_weights")
    assert runs.run(tmp_path / "run", tasks=task_file(tmp_path / "task", SUMS)) == 0
    assert len(runs.samples(tmp_path / "run")) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": f"{runs.TASKS},toy_nothing"}, "Unknown task"),
        ({"primary_metric": "bleu"}, "No task has the metric"),
        ({"adaptor": tiny.adaptor("bert")}, "adaptor"),
        ({"max_new_tokens": 4096}, "leaves no room"),
        ({"max_new_tokens": MAX_CANVAS + 1}, "32,768"),
        ({"steps": MAX_CANVAS + 1}, "32,768"),
        ({"mc_num": MAX_DRAWS + 1}, "65,536"),
        ({"max_length": MAX_LENGTH + 1}, "1,048,576"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_what_can_be_checked_is_refused_before_the_weights_load(tmp_path, capsys, no_weights, options, message):
    assert runs.run(tmp_path / "run", **options) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SUMS.replace("max_gen_toks: 32", "max_gen_toks: 1000000000"), "32,768"),
        (SUMS + "repeats: 1000000000\n", "65,536"),
        (SUMS + "repeats: 0\n", "65,536"),
        (SUMS.replace("{{question}}", "{{question * 1000000}}"), "8,388,608"),
    ],
    ids=["canvas", "samples", "no samples", "prompt"],
)
def test_the_limits_hold_for_a_task_file_too(tmp_path, capsys, no_weights, text, message):
    assert runs.run(tmp_path / "run", tasks=task_file(tmp_path / "task", text), max_new_tokens=None, limit=1) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("value", "dtype", "task"),
    [(math.nan, "float32", "toy_add"), (math.inf, "bfloat16", "toy_place"), (-math.inf, "float16", "toy_add")],
)
def test_logits_that_are_not_finite_are_an_error_that_names_the_dtype(
    tmp_path, monkeypatch, capsys, value, dtype, task
):
    logits = Transformer.logits
    monkeypatch.setattr(
        Transformer, "logits", lambda *arguments: logits(*arguments).index_fill(-1, torch.tensor(9), value)
    )
    assert runs.run(tmp_path, dtype=dtype, tasks=tiny.task(task)) == 2
    assert f"NaN or infinite in {dtype}" in capsys.readouterr().err
    assert (runs.results(tmp_path)["status"], runs.results(tmp_path)["results"]) == ("failed", {})
    assert runs.saved_keys(tmp_path) == []


@pytest.mark.parametrize(
    "options", [{"steps": 1}, {"steps": 3, "block_length": 5}, {"threshold": 1.0}, {"temperature": None}], ids=str
)
def test_a_model_that_prefers_the_mask_still_leaves_none_in_a_reply(tmp_path, monkeypatch, options):
    logits, mask = Transformer.logits, tiny.load(tiny.model("llada"))[0].tokenizer.mask_id
    monkeypatch.setattr(
        Transformer, "logits", lambda *arguments: logits(*arguments).index_fill(-1, torch.tensor(mask), 99)
    )
    assert runs.run(tmp_path, tasks=tiny.task("toy_add"), logits_eos_inf=True, until="never", **options) == 0
    for record in tiny.read_lines(tmp_path / "journal.jsonl")[2:]:
        tokens = record["answer"]["trace"]["tokens"]
        assert mask not in tokens
        assert None not in tokens or record["answer"]["finish_reason"] == "end"


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_document_that_spells_the_mask_stays_text(tmp_path, family):
    tokenizer = tiny.load(tiny.model(family))[0].tokenizer
    spelled = tokenizer.backend.id_to_token(tokenizer.mask_id)
    (tmp_path / "quiz.csv").write_text(f"question,A,B,answer\nIs {spelled} text?,{spelled},no,A\n")
    assert runs.run(tmp_path / "run", model=tiny.model(family), tasks=tmp_path / "quiz.csv") == 0
    [sample] = runs.samples(tmp_path / "run")
    for text in (sample["prompt"], sample["choices"][0]):
        assert spelled in tokenizer.decode(tokenizer.encode(text))
        assert tokenizer.mask_id not in tokenizer.encode(text)


def test_no_token_or_key_is_shown_or_saved(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "made-up-for-this-test")
    unused = "https://judge.invalid/v1?api_key=made-up-3"
    leaking = task_file(tmp_path / "task", SUMS + "custom_dataset: !function helpers.leak\n")
    assert runs.run(tmp_path / "run", tasks=f"{leaking},{runs.TASKS}", limit=1, judge_url=unused) == 1
    assert runs.run(tmp_path / "alone", tasks=leaking) == 2
    assert runs.run(tmp_path / "first", tasks=leaking, fail_on_error=True) == 1
    everything = "".join(capsys.readouterr()) + str(runs.contents(tmp_path / "run"))
    assert "hub.invalid/data" in runs.results(tmp_path / "run")["failures"]["broken"]
    assert "made-up" not in everything


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("option", "folder", "name"),
    [
        ("model", tiny.model("llada"), "pytorch_model.bin"),
        ("model", tiny.model("bert"), "pytorch_model.bin"),
        ("adaptor", tiny.adaptor("llada"), "adapter_model.bin"),
    ],
    ids=["llada", "bert", "adaptor"],
)
def test_pickled_weights_load_but_run_no_code(tmp_path, capsys, option, folder, name):
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {key: value for file in Path(folder).glob("*.safetensors") for key, value in load_file(file).items()}
    torch.save(tensors, copy / name)
    assert runs.run(tmp_path / "plain", limit=1, **{option: copy}) == 0
    torch.save(tensors | {"extra": MakesAFile(tmp_path / "ran")}, copy / name)
    assert runs.run(tmp_path / "run", limit=1, **{option: copy}) == 2
    assert "could run code" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("terminal", [False, True])
def test_text_stays_text_in_cells_pages_and_terminals(tmp_path, monkeypatch, capsys, terminal):
    answers = ["=1+1", "+1+1", "-1+1", "@SUM(A1)", "<img src=x>", "\x1b[2J"]
    quiz = tmp_path / "=\x1b[2J<img src=x>[bold].jsonl"
    quiz.write_text("\n".join(json.dumps({"question": answer, "answer": answer}) for answer in answers))
    escaping = task_file(tmp_path / "task", SUMS + "process_results: !function helpers.escape\n")
    monkeypatch.setattr("dllm_runner.models.tokenizer.Tokenizer.decode", lambda *_, **__: " =\x1b[2J<img src=x>")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    monkeypatch.setenv("COLUMNS", "300")
    output = tmp_path / "run"
    assert runs.run(output, tasks=f"{quiz},{escaping}", limit=None, max_samples=6) == 1

    shown = "".join(capsys.readouterr())
    assert r"\x1b[2J<img src=x>[bold]" in shown
    assert not re.search("\x1b\\[2J|[\x9b\x07]", shown)
    assert [sample["target"] for sample in runs.samples(output)] == answers
    for table in ("scores.csv", "samples.csv"):
        with (output / table).open(encoding="utf-8-sig", newline="") as file:
            cells = [cell for row in csv.reader(file) for cell in row]
        assert "'=\x1b[2J<img src=x>[bold]" in cells
        assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]
    for page in output.glob("*.html"):
        assert "<img src=x>" not in page.read_text(encoding="utf-8")
