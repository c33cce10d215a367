"""What a task gets from its data: the rows on disk, targets as they are meant, and examples other than itself."""

import os
import zipfile

import datasets
import nltk
import pytest
import yaml
from lm_eval.api.task import ConfigurableTask

from dllm_runner.errors import TaskError
from dllm_runner.options import Options
from dllm_runner.tasks import data
from dllm_runner.tasks.catalog.selection import select
from dllm_runner.tasks.loading import load_task
from dllm_runner.tasks.prompts.preparation import build_documents
from tests.scoring.small_sets import exact_match, write_lines

SUMS = [{"q": f"What is {n} + 1?", "a": str(n + 1)} for n in range(12)]
CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "options", "metric_list": [{"metric": "acc"}]}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def write_task(folder, rows, code="", **keys):
    write_lines(folder / "rows.jsonl", rows)
    config = {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}},
        "test_split": "test",
        "doc_to_text": "Q: {{q}}\nA:",
        "doc_to_target": "{{a}}",
        "metric_list": [{"metric": "exact_match"}],
    } | keys
    (folder / "own.yaml").write_text(yaml.safe_dump({k: v for k, v in config.items() if v is not None}) + code)
    return folder / "own.yaml"


def selected(name):
    (task,) = select([str(name)]).tasks.values()
    return task


def build(name, **options):
    return build_documents(selected(name), Options(**options), None)


def prompts(prepared):
    return {document.doc_id: document.instances[0].args[0] for document in prepared.documents}


def docs(prepared):
    return [document.instances[0].doc for document in prepared.documents]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"fewshot_config": {"sampler": "first_n"}, "training_split": "test"},
        {"test_split": None, "validation_split": "test", "fewshot_split": "test"},
        {"dataset_kwargs": {"data_files": {"test": "rows.jsonl", "train": "rows.jsonl"}}, "fewshot_split": "train"},
    ],
    ids=["only a test split", "the first rows", "a validation split", "one file for both"],
)
def test_no_document_is_its_own_example_and_the_others_keep_lm_evals(tmp_path, keys):
    path = write_task(tmp_path, SUMS, **keys)
    ours = build(path, num_fewshot=4)
    reference = load_task(selected(path), Options(num_fewshot=4), print)
    reference.build_all_requests()
    leaks = 0
    for row, prompt, theirs in zip(SUMS, prompts(ours).values(), reference.instances, strict=True):
        assert (prompt.count(row["q"]), prompt.count("Q:")) == (1, 5)
        leaks += (leaked := theirs.args[0].count(row["q"]) > 1)
        assert leaked or prompt == theirs.args[0]
    assert leaks
    assert f"lm-eval would show {leaks} of 12" in ours.warnings[0]


def test_a_row_that_reads_differently_each_time_is_still_not_its_own_example(tmp_path):
    (tmp_path / "helpers.py").write_text(
        "import itertools\nturns = itertools.count()\n"
        "def vary(docs):\n    return docs.add_column('turn', [next(turns)] * len(docs))\n"
    )
    prepared = build(write_task(tmp_path, SUMS[:3], "process_docs: !function helpers.vary\n"), num_fewshot=3)
    assert [prompts(prepared)[row].count(SUMS[row]["q"]) for row in range(3)] == [1, 1, 1]
    assert "3 documents have fewer than 3 examples" in prepared.warnings[1]


@pytest.mark.parametrize(
    ("keys", "code"),
    [
        ({}, ""),
        ({"fewshot_split": "test"}, ""),
        ({"doc_to_text": "{{q}} {{range(99) | random}}"}, ""),
        ({"doc_to_text": None}, "doc_to_text: !function helpers.ask\n"),
    ],
    ids=["leaking", "excluded", "a random template", "random code"],
)
def test_a_sample_has_the_prompts_of_a_full_run(tmp_path, keys, code):
    (tmp_path / "helpers.py").write_text("import random\ndef ask(doc):\n    return doc['q'] + str(random.random())\n")
    path = write_task(tmp_path, SUMS, code, **keys)
    sample = prompts(build(path, num_fewshot=3, max_samples=3))
    assert list(sample) != [0, 1, 2]
    assert sample.items() <= prompts(build(path, num_fewshot=3)).items()


def test_a_sample_builds_only_its_own_prompts(tmp_path, monkeypatch):
    built, usual = [], ConfigurableTask.fewshot_context
    monkeypatch.setattr(
        ConfigurableTask, "fewshot_context", lambda task, doc, **rest: built.append(doc) or usual(task, doc, **rest)
    )
    assert docs(build(write_task(tmp_path, SUMS), num_fewshot=2, max_samples=2)) == built


@pytest.mark.parametrize(
    ("answer", "keys", "shown"),
    [
        ([1], CHOICE, "blue"),
        ([1, 0], CHOICE | {"doc_to_target": "a"}, "blue"),
        (["blue"], CHOICE, "blue"),
        ("[0, 1]", CHOICE, "[0, 1]"),
        (7, {"doc_to_target": "a"}, "7"),
        ([7, 8], {"doc_to_target": "a"}, "7"),
        ("[5,6]", {}, "[5,6]"),
    ],
)
def test_an_example_shows_its_answer_as_text(tmp_path, answer, keys, shown):
    rows = [{"q": question, "options": ["red", "blue", "[0, 1]"], "a": answer} for question in "xy"]
    assert prompts(build(write_task(tmp_path, rows, **keys), num_fewshot=1))[0] == f"Q: y\nA: {shown}\n\nQ: x\nA:"


def test_a_target_that_looks_like_a_list_is_right_as_written(tmp_path):
    cases = {
        '["Oslo", "oslo"]': (['["Oslo", "oslo"]'], ["oslo", "Bergen"]),
        "[5, 6, 8]": (["[5, 6, 8]"], ["5"]),
        "[[1,2],[3]]": (["[[1,2],[3]]"], ["[1, 2]"]),
        "[1], [2]": (["[1], [2]"], ["[1]"]),
        "[]": (["[]"], [""]),
        "none": (["none"], ["n"]),
    }
    prepared = build(write_task(tmp_path, [{"q": "x", "a": answer} for answer in cases]))
    for doc, (right, wrong) in zip(docs(prepared), cases.values(), strict=True):
        scores = [exact_match(prepared.task, doc, reply) for reply in right + wrong]
        assert scores == [1] * len(right) + [0] * len(wrong), doc


def write_gsm8k(folder, question, splits=("train", "test")):
    (folder := folder / "openai/gsm8k").mkdir(parents=True, exist_ok=True)
    files = [{"split": split, "path": f"{split}.jsonl"} for split in splits]
    (folder / "README.md").write_text(
        f"---\n{yaml.dump({'configs': [{'config_name': 'main', 'data_files': files}]})}---\n"
    )
    for split in splits:
        os.utime(write_lines(folder / f"{split}.jsonl", [{"question": question, "answer": "#### 1"}]), (0, 0))


def test_a_data_folder_gives_the_rows_on_disk(tmp_path):
    for folder, question in (("first", "one"), ("second", "two"), ("first", "six")):
        write_gsm8k(tmp_path / folder, question)
        assert docs(build("gsm8k", data_dir=tmp_path / folder, num_fewshot=0))[0]["question"] == question


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.zip"])
def test_an_edit_that_keeps_the_files_time_is_seen(tmp_path, name):
    (tmp_path / "helpers.py").write_text("def shout(docs):\n    return docs.map(lambda doc: {'q': doc['q'].upper()})\n")
    for question in ("one", "two"):
        keys = {"dataset_kwargs": {"data_files": {"test": name}}}
        path = write_task(tmp_path, [{"q": question, "a": "1"}], "process_docs: !function helpers.shout\n", **keys)
        with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
            archive.write(tmp_path / "rows.jsonl", "rows.jsonl")
        os.utime(tmp_path / name, (0, 0))
        assert docs(build(path))[0]["q"] == question.upper()


def test_a_missing_split_is_named_and_matters_only_if_it_is_read(tmp_path):
    write_gsm8k(tmp_path, "one", ["test"])
    with pytest.raises(TaskError, match=r"no split 'train', from which the 5 examples come.*--num-fewshot 0"):
        build("gsm8k", data_dir=tmp_path)
    assert prompts(build("gsm8k", data_dir=tmp_path, num_fewshot=0)) == {0: "Question: one\nAnswer:"}
    write_gsm8k(tmp_path, "one", ["train"])
    with pytest.raises(TaskError, match="no split 'test', which is the one to score"):
        build("gsm8k", data_dir=tmp_path)


@pytest.mark.parametrize("downloaded", [False, True])
def test_cmmlu_loads_without_its_script(tmp_path, monkeypatch, downloaded):
    (folder := tmp_path / "haonan-li/cmmlu").mkdir(parents=True)
    (folder / "cmmlu.py").write_text("raise SystemExit")
    with zipfile.ZipFile(folder / "cmmlu_v1_0_1.zip", "w") as archive:
        for split in ("dev", "test"):
            archive.writestr(f"{split}/agronomy.csv", f",Question,A,B,C,D,Answer\n0,{split}问,1.50,NA,07,4,B\n")
    monkeypatch.setattr(data, "hf_hub_download", lambda repo, name, **_: tmp_path / repo / name)
    prompt = prompts(build("cmmlu_agronomy", num_fewshot=1, data_dir=tmp_path if downloaded else None))[0]
    choices = "\nA. 1.50\nB. NA\nC. 07\nD. 4\n答案\N{FULLWIDTH COLON}"
    assert prompt.endswith(f"dev问{choices} B\n\ntest问{choices}")


@pytest.mark.skipif(datasets.__version__ < "4", reason="it runs scripts")
def test_another_script_gets_a_remedy(tmp_path):
    (folder := tmp_path / "openai/gsm8k").mkdir(parents=True)
    (folder / "gsm8k.py").touch()
    with pytest.raises(TaskError, match=r"loading script \(gsm8k.py\).*--data-dir"):
        build("gsm8k", data_dir=tmp_path)


@pytest.mark.parametrize("name", ["ifeval", "leaderboard_ifeval"])
def test_a_failed_download_of_punkt_fails_that_task(monkeypatch, name):
    asked = []
    monkeypatch.setattr(nltk.data, "path", [])
    monkeypatch.setattr(nltk, "download", lambda package, **_: asked.append(package) or False)
    with pytest.raises(TaskError, match=r"nltk\.downloader punkt_tab"):
        build(name)
    assert asked == ["punkt_tab"]
