"""Finding what a form names among the app's models, adaptors and data sets."""

import json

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
        (["quiz_train.jsonl", "quiz_eval.jsonl", "quiz_test.jsonl"], ["quiz_test.jsonl"]),
        (["validation.csv", "test.csv"], ["test.csv"]),
        (["contest.csv", "medieval.csv", "notes.txt"], ["contest.csv", "medieval.csv"]),
    ],
)
def test_a_data_sets_held_out_files_are_scored(current, workspace, tmp_path, files, scored):
    folder = write_record(current.workspace / "datasets" / "quiz", location="local")
    for name in files:
        (folder / name).touch()

    assert dataset_tasks(workspace, "quiz", tmp_path) == [folder / name for name in scored]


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
    assert "sums tolerant 50.0%; sums exact_match 0.0%" in row, job.log
    assert "steps=32" in row, "each of the 8 blocks gets 4 steps"
    assert job.results["settings"]["sums"]["steps"] == 32


def test_a_hub_data_sets_test_split_is_a_task(current, shared):
    job = current.run_here(
        model=current.add_model("llada"),
        dataset_name=shared / "datasets" / "openai" / "gsm8k" / "main",
        max_samples=2,
        max_new_tokens=4,
    )

    assert job.results["n-samples"] == {"main_test": {"original": 1319, "effective": 2}}, job.log
