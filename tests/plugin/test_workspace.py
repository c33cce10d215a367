"""Finding what a form names among the app's models, adaptors and data sets."""

import json
import re
import shutil
import uuid

import pytest
from werkzeug.utils import secure_filename

from dllm_runner.errors import UserError
from dllm_runner.plugin.datasets import dataset_tasks
from tests import tiny


def write_record(folder, **record):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "index.json").write_text(json.dumps(record))
    return folder


@pytest.mark.parametrize("parent", ["the trainer's", "TransformerLab_fused", "fused"])
@pytest.mark.parametrize("by_id", [False, True])
def test_a_local_models_adaptor_is_found_under_each_of_its_names(current, workspace, parent, by_id):
    folder = write_record(current.add_model("bert", "fused"), model_id="TransformerLab/fused")
    adaptor = current.add_adaptor("bert", secure_filename(str(folder)) if " " in parent else parent, "mine")

    model = workspace.find_model("TransformerLab/fused" if by_id else str(folder))

    assert (model.source, model.home) == (str(folder), folder)
    assert workspace.find_adaptor("mine", model) == str(adaptor)


def test_a_hub_model_stays_an_id(current, workspace):
    record = write_record(current.workspace / "models" / "org_base", json_data={"source": "huggingface"})
    trained, downloaded = (current.add_adaptor("bert", "org_base", name) for name in ("mine", "them_theirs"))
    current.add_adaptor("bert", "org_other", "elsewhere")

    model = workspace.find_model("org/base")

    assert (model.source, model.home) == ("org/base", record)
    assert workspace.find_adaptor("mine", model) == str(trained)
    assert workspace.find_adaptor("them/theirs", model) == str(downloaded)
    assert workspace.find_adaptor("them/on-the-hub", model) == "them/on-the-hub"
    with pytest.raises(UserError, match="'elsewhere' is not in"):
        workspace.find_adaptor("elsewhere", model)


def test_an_imported_model_is_read_where_it_is(current, workspace):
    details = {"source": "local", "source_id_or_path": tiny.model("bert")}
    home = write_record(current.workspace / "models" / "mine", model_id="mine", json_data=details)

    for name in ("mine", tiny.model("bert")):
        model = workspace.find_model(name)
        assert (model.source, model.home) == (tiny.model("bert"), home)


def test_only_what_changes_answers_changes_the_run_folder(workspace):
    form = {"model": "org/base", "tasks": ("piqa",)}
    folder = workspace.run_folder("alpha", form)

    assert workspace.run_folder("alpha", form | {"batch_size": 2, "allow_code_execution": True}) == folder
    assert workspace.run_folder("alpha", form | {"adaptor": "mine"}) != folder
    assert workspace.run_folder("beta", form) != folder


def test_a_run_folder_keeps_its_name_wherever_the_workspace_is_mirrored(workspace, tmp_path):
    names = set()
    for mirror in ("one machine", "another"):
        workspace.root = tmp_path / mirror
        names.add(workspace.run_folder("alpha", {"model": str(workspace.root / "models" / "mine")}).name)

    assert len(names) == 1


@pytest.mark.parametrize(
    ("files", "scored"),
    [
        (["quiz.csv"], ["quiz.csv"]),
        (["test.csv", "train.csv"], ["quiz.csv"]),
        (["data/test/part.jsonl.gz", "data/train/part.jsonl.gz", ".cache/test.json"], ["quiz.jsonl.gz"]),
        (["quiz_train.jsonl", "quiz_eval.jsonl", "quiz_test.jsonl"], ["quiz_test.jsonl"]),
        (["validation.csv", "test.csv", "dataset_info.json"], ["quiz.csv"]),
        (["contest.csv", "medieval.csv", "notes.txt"], ["quiz_contest.csv", "quiz_medieval.csv"]),
    ],
)
def test_a_data_sets_held_out_files_are_scored(current, workspace, tmp_path, files, scored):
    folder = write_record(current.workspace / "datasets" / "quiz", location="local")
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)

    _, tasks = dataset_tasks(workspace, "quiz", tmp_path / "run")

    assert [task.name for task in tasks] == scored
    assert not [task for task in tasks if re.search("train|eval\\.jsonl|validation|cache", task.read_text())]


def test_a_run_that_an_earlier_release_began_keeps_its_tasks_name(current, workspace, tmp_path):
    (file := write_record(current.workspace / "datasets" / "quiz") / "test.csv").touch()
    (tmp_path / "journal.jsonl").touch()

    assert dataset_tasks(workspace, "quiz", tmp_path) == ("quiz", [file])


def register(app, kind, name, sources, listed=None):
    """Saves versions as 0.40's Save to Registry does. A version that is not `listed` was deleted there."""
    for number, source in enumerate(sources, start=1):
        shutil.copytree(source, app.workspace / f"{kind}s" / name / f"v{number}")
    labels = listed or [f"v{number}" for number in range(1, len(sources) + 1)]
    group = write_record(app.workspace / "asset_groups" / f"{kind}s" / str(uuid.uuid4()), name=name)
    versions = [{"version_label": label, "asset_id": f"{name}/{label}"} for label in labels]
    (group / f"{kind}_list.json").write_text(json.dumps({"versions": versions}))


@pytest.mark.parametrize("has_records", [True, False])
def test_a_registry_name_means_its_newest_version(current, workspace, has_records):
    register(current, "model", "mine", [tiny.adaptor("bert")] * 11, listed=["v2", "v9", "v10"])
    if not has_records:
        shutil.rmtree(current.workspace / "asset_groups")
    folder = current.workspace / "models" / "mine"

    assert workspace.find_adaptor("mine", None) == str(folder / ("v10" if has_records else "v11"))
    assert workspace.find_model("mine/v2").source == workspace.find_model("mine v2").source == str(folder / "v2")
    with pytest.raises(UserError, match="mine has no version v12"):
        workspace.find_model("mine/v12")


@pytest.mark.slow
def test_a_job_on_the_registrys_model_adaptor_and_data_set_names_them(current, tmp_path):
    (rows := tmp_path / "rows" / "data").mkdir(parents=True)
    (rows / "test.csv").write_text("question,answer\nWhat is 2 + 3?,5\n")
    register(current, "dataset", "sums", [rows.parent])
    register(current, "model", "llada-instruct", [tiny.model("llada")] * 2)
    register(current, "model", "swap", [tiny.adaptor("llada")])
    config = current.workspace / "models" / "swap" / "v1" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "/models/other/v2"}))

    job = current.run_here(
        model="llada-instruct", adaptor="swap", dataset_name="sums", max_new_tokens=4, compare_with_base=True
    )

    assert job.data["task_name"] == "Mink: llada-instruct v2 + swap v1 on sums v1, with max_new_tokens=4", job.log
    assert job.results["settings"]["sums_v1"]["apply_chat_template"], "the registry's name marks a chat model"
    assert "was trained on /models/other/v2" in (job.folder / "artifacts/comparison-with-the-base.html").read_text()


def test_a_name_without_ascii_letters_is_not_every_data_set(current, workspace):
    write_record(current.workspace / "datasets" / "quiz")

    assert not workspace.dataset_folder("颜色").exists()


def test_an_empty_data_set_is_refused(current, workspace, tmp_path):
    write_record(current.workspace / "datasets" / "quiz", location="local")

    with pytest.raises(UserError, match="Upload one"):
        dataset_tasks(workspace, "quiz", tmp_path)


def test_the_jobs_data_set_is_a_task(current):
    folder = write_record(current.workspace / "datasets" / "sums", location="local")
    (folder / "sums.csv").write_text("Question,Answer\nWhat is 2 + 3?,5\nWhat is 1 + 1?,Three\n")

    job = current.run_here(
        model=current.add_model("llada"),
        dataset_name="sums",
        apply_chat_template="on",
        max_new_tokens=32,
        block_length=4,
        steps=30,
    )

    row = job.data["completion_details"]
    assert "no adaptor: sums 50.0%." in row, job.log
    assert [(line["input"], line["expected_output"]) for line in job.tables[1]] == [
        ("What is 2 + 3?", "5"),
        ("What is 1 + 1?", "Three"),
    ]
    assert "steps=32" in row, "each of the 8 blocks gets 4 steps"
    assert job.results["settings"]["sums"]["steps"] == 32


@pytest.mark.slow
def test_a_hub_data_sets_test_split_is_a_task(current, shared):
    job = current.run_here(
        model=current.add_model("llada"),
        dataset_name=shared / "datasets" / "openai" / "gsm8k" / "main",
        max_samples=2,
        max_new_tokens=4,
    )

    assert job.results["n-samples"] == {"main_test": {"original": 1319, "effective": 2}}, job.log
