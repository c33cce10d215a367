"""What a run folder gives back, what it refuses, and what it leaves alone."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.robustness import runs

OUR_FILES = {
    "journal.jsonl",
    "results.json",
    "samples.jsonl",
    "scores.csv",
    "samples.csv",
    "report.html",
    "recipe.yaml",
}


def assert_refused(output, capsys, message, **options):
    before = runs.contents(output)
    assert runs.run(output, **options) == 2
    assert message in capsys.readouterr().err
    assert runs.contents(output) == before


def edit_json(path, change):
    content = json.loads(path.read_bytes())
    change(content)
    path.write_text(json.dumps(content))


def test_a_finished_run_is_scored_again_without_the_weights(finished, unbroken, no_weights):
    (finished / ".results.json.123.dllm-tmp").write_text("{")  # As a kill leaves it.
    assert runs.run(finished, batch_size=1) == 0
    assert runs.contents(finished).keys() == runs.contents(unbroken).keys()
    assert runs.journal_bytes(finished) == runs.journal_bytes(unbroken)
    assert runs.samples(finished) == runs.samples(unbroken)


def test_a_torn_last_record_is_done_again(finished, unbroken):
    (finished / "journal.jsonl").write_bytes(runs.journal_bytes(finished)[:-20])
    assert runs.run(finished) == 0
    assert runs.saved_keys(finished) == runs.saved_keys(unbroken)
    runs.assert_same_run(finished, unbroken)


@pytest.mark.parametrize(("kept", "line_end"), [(0, b""), (5, b"\n"), (60, b"\n"), (60, b"")])
def test_the_remedy_for_a_first_line_that_is_cut_short_works(finished, capsys, kept, line_end):
    first, rest = runs.journal_bytes(finished).split(b"\n", 1)
    (finished / "journal.jsonl").write_bytes(first[:kept] + line_end + rest)
    (finished / "results.json").unlink()  # As after a kill.
    assert_refused(finished, capsys, "run again with --overwrite", limit=1)
    assert runs.run(finished, limit=1, overwrite=True) == 0


@pytest.mark.parametrize("content", [b'{"form\n', b'{"format_version":1,"finger\r\n'])
def test_a_journal_that_is_only_part_of_a_first_line_starts_afresh(tmp_path, content):
    (tmp_path / "journal.jsonl").write_bytes(content)
    assert runs.run(tmp_path, limit=1) == 0


def test_a_larger_limit_and_a_further_task_reuse_the_answers(tmp_path, unbroken):
    assert runs.run(tmp_path, tasks=tiny.task("toy_place"), limit=2) == 0
    first = runs.journal_bytes(tmp_path)
    assert runs.run(tmp_path) == 0
    assert runs.journal_bytes(tmp_path).startswith(first)
    assert sorted(runs.saved_keys(tmp_path)) == sorted(runs.saved_keys(unbroken))
    runs.assert_same_run(tmp_path, unbroken)


CHANGES = {
    "model": tiny.model("dream"),
    "adaptor": tiny.adaptor("llada"),
    "dtype": "bfloat16",
    "seed": 8,
    "max_length": 40,
    "num_fewshot": 1,
    "apply_chat_template": True,
    "system_instruction": "Be brief.",
    "max_new_tokens": 32,
    "steps": 8,
    "block_length": 8,
    "until": ".",
    "temperature": 1.0,
    "top_p": 0.5,
    "top_k": 5,
    "cfg_scale": 0.5,
    "remasking": "entropy",
    "logits_eos_inf": True,
    "confidence_eos_eot_inf": True,
    "threshold": 0.9,
    "factor": 1.0,
    "cache": "prefix",
    "mc_num": 4,
}


@pytest.mark.parametrize("name", CHANGES)
def test_another_setting_is_refused_by_name(finished, capsys, no_weights, name):
    assert_refused(finished, capsys, f"{name} was", **{name: CHANGES[name]})


def retrain(weights):
    """Changes one number, and keeps the file's size and times."""
    status, tensors = weights.stat(), {name: tensor.clone() for name, tensor in load_file(weights).items()}
    next(iter(tensors.values())).view(-1)[0] += 1
    save_file(tensors, weights, metadata={"format": "pt"})
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))


def swap_two_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["q"], vocabulary["z"] = vocabulary["z"], vocabulary["q"]


OVERWRITTEN = {
    "weights": ("model", lambda folder: retrain(folder / "model-00002-of-00002.safetensors")),
    "config": ("model", lambda folder: edit_json(folder / "config.json", lambda c: c.update(rope_theta=77.0))),
    "vocabulary": ("tokenizer", lambda folder: edit_json(folder / "tokenizer.json", swap_two_tokens)),
    "decoder": ("tokenizer", lambda folder: edit_json(folder / "tokenizer.json", lambda t: t.update(decoder=None))),
    "adaptor": ("adaptor", lambda folder: retrain(folder.parent / "adaptor" / "adapter_model.safetensors")),
    "adaptor's scale": (
        "adaptor",
        lambda folder: edit_json(folder.parent / "adaptor" / "adapter_config.json", lambda c: c.update(lora_alpha=1)),
    ),
}


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    output = tmp_path_factory.mktemp("adapted")
    assert runs.run(output, adaptor=tiny.adaptor("llada"), limit=1) == 0
    return output


@pytest.mark.parametrize("part", OVERWRITTEN)
def test_a_moved_checkpoint_is_the_same_and_an_overwritten_one_is_not(tmp_path, adapted, capsys, no_weights, part):
    output = shutil.copytree(adapted, tmp_path / "run")
    moved = {
        "model": shutil.copytree(tiny.model("llada"), tmp_path / "model"),
        "adaptor": shutil.copytree(tiny.adaptor("llada"), tmp_path / "adaptor"),
    }
    assert runs.run(output, limit=1, **moved) == 0
    named, change = OVERWRITTEN[part]
    change(moved["model"])
    assert_refused(output, capsys, f"{named} was", limit=1, **moved)


def test_an_edited_question_is_asked_again_and_an_edited_answer_is_only_scored_again(tmp_path):
    quiz, greedy = tmp_path / "quiz.csv", dict.fromkeys(runs.RANDOM)
    quiz.write_text("question,answer\nWhat is 2 + 3?,5\nWhat is 0 + 8?,8\n")
    assert runs.run(tmp_path / "run", tasks=quiz, **greedy) == 0
    quiz.write_text("question,answer\nWhat is 2 + 3?,The answer is 5.\nWhat is 1 + 8?,8\n")
    assert runs.run(tmp_path / "run", tasks=quiz, **greedy) == 0
    assert [
        (sample["replies"], sample["metrics"]["exact_match,none"]) for sample in runs.samples(tmp_path / "run")
    ] == [
        ([" The answer is 5."], 1),
        ([" The answer is 9."], 0),
    ]
    assert len(runs.saved_keys(tmp_path / "run")) == 3


def test_overwrite_starts_afresh_and_removes_only_our_files(finished):
    theirs = {Path("notes.txt"): b"mine", Path("results.json.bak"): b"{}", Path("plots/samples.csv"): b"a,b"}
    for name, content in theirs.items():
        (finished / name).parent.mkdir(exist_ok=True)
        (finished / name).write_bytes(content)
    old_keys = runs.saved_keys(finished)
    assert runs.run(finished, seed=8, limit=1, overwrite=True) == 0
    assert set(old_keys).isdisjoint(runs.saved_keys(finished))
    assert len(runs.samples(finished)) == 2
    assert theirs.items() <= runs.contents(finished).items()


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("results.json", '{"accuracy": 1}'),
        ("samples.csv", "question,answer\n"),
        ("journal.jsonl", '{"day": 1}\n{"day": 2}\n'),
        ("journal.jsonl", "Dear diary"),
    ],
)
def test_someone_elses_file_of_the_same_name_is_never_touched(tmp_path, capsys, name, content, overwrite):
    (tmp_path / name).write_text(content)
    assert runs.run(tmp_path, limit=1, overwrite=overwrite) == 2
    assert name in capsys.readouterr().err
    assert (tmp_path / name).read_text() == content


def test_a_newer_format_is_refused(finished, capsys):
    newer = runs.journal_bytes(finished).replace(b'"format_version":1', b'"format_version":2')
    (finished / "journal.jsonl").write_bytes(newer)
    assert_refused(finished, capsys, "format version 2, and this release reads up to 1. Upgrade")


def test_inputs_are_not_written_to_and_nothing_temporary_stays(tmp_path, monkeypatch):
    inputs, scratch = tmp_path / "inputs", tmp_path / "scratch"
    options = {
        "model": shutil.copytree(tiny.model("llada"), inputs / "model"),
        "adaptor": shutil.copytree(tiny.adaptor("llada"), inputs / "adaptor"),
        "tasks": shutil.copytree(tiny.TINY / "tasks", inputs / "tasks") / "toy_add.yaml",
        "limit": 1,
    }
    (inputs / "tasks" / "helpers.py").write_text("def score(doc, replies):\n    return {'exact_match': 1}\n")
    with options["tasks"].open("a") as file:
        file.write("process_results: !function helpers.score\n")
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    monkeypatch.chdir(scratch)

    def stamps():
        return {path: path.stat().st_mtime_ns for path in inputs.rglob("*")}

    before = stamps()
    assert runs.run(tmp_path / "run", **options) == 0
    assert runs.run(options["model"], **options) == 2
    assert stamps() == before
    assert not any(scratch.iterdir())
    assert set(map(str, runs.contents(tmp_path / "run"))) <= OUR_FILES
