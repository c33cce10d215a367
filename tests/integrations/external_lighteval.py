"""Needs Lighteval, so run-external.sh runs it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from lighteval.models.custom.custom_model import CustomModelConfig
from lighteval.models.model_loader import load_custom_model
from lighteval.tasks.requests import Doc

from dllm_runner import UserError
from dllm_runner.integrations.lighteval import DiffusionModel
from tests import tiny

EXAMPLE = Path(__file__).parents[2] / "examples" / "lighteval_model.py"
# Its command, without its built-in tasks, which download files as they are imported.
LIGHTEVAL = """
from lighteval.__main__ import app
from lighteval.tasks.registry import Registry

Registry._load_from_files = Registry._load_from_subdirs = lambda *_: {}
app()
"""
TASKS = """
from lighteval.metrics.metrics import Metrics
from lighteval.tasks.lighteval_task import LightevalTaskConfig
from lighteval.tasks.requests import Doc

def task(name, data, metric, read):
    return LightevalTaskConfig(
        name=name, prompt_function=lambda row, task_name: Doc(*read(row), task_name=task_name), hf_repo=data,
        hf_subset="default", hf_avail_splits=["test"], evaluation_splits=["test"], metrics=[metric],
        generation_size=32, stop_sequence=["\\n\\n"],
    )

def colour(row):
    return f"Q: What colour is the {row['thing']}?\\nA:", [f" {text}" for text in row["choices"]], row["label"]

TASKS_TABLE = [
    task("sums", "add", Metrics.exact_match, lambda row: (f"Q: {row['question']}\\nA:", [row["answer"]], 0)),
    task("colours", "colour", Metrics.loglikelihood_acc, colour),
    task("texts", "colour", Metrics.word_perplexity, lambda row: (f"The {row['thing']} lives here.", [""], 0)),
]
"""


def config(family="llada", **values):
    return CustomModelConfig(model_name=tiny.model(family), model_definition_file_path=str(EXAMPLE), **values)


def document(query, **values):
    return Doc(query, [""], 0, id="0", task_name="sums", **values)


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """One run of Lighteval's own command."""
    folder = tmp_path_factory.mktemp("lighteval")
    for name in ("add", "colour"):
        (folder / name).mkdir()
        shutil.copy(tiny.TINY / "tasks" / f"{name}.jsonl", folder / name / "test.jsonl")
    (folder / "toys.py").write_text(TASKS)
    (folder / "model.py").write_text("from dllm_runner.integrations.lighteval import DiffusionModel\n")
    command = [sys.executable, "-c", LIGHTEVAL, "custom", tiny.model("dream"), "model.py"]
    command += ["sums|0,colours|0,texts|0", "--custom-tasks", "toys.py", "--output-dir", "out", "--save-details"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder / "out"


def responses(outputs, task):
    (file,) = outputs.rglob(f"details_{task}*.parquet")
    rows = sorted(pd.read_parquet(file).itertuples(), key=lambda row: int(row.doc["id"]))
    return [row.model_response for row in rows]


def test_replies_are_those_of_a_run(outputs, run_samples):
    expected = [sample["replies"] for sample in run_samples("dream", "toy_add")]
    assert [list(response["text"]) for response in responses(outputs, "sums")] == expected


def test_likelihoods_are_those_of_a_run(outputs, run_samples):
    expected = [value for sample in run_samples("dream", "toy_colour") for value in sample["replies"]]
    found = [value for response in responses(outputs, "colours") for value in response["logprobs"]]
    assert found == pytest.approx(expected, abs=1e-3)


def test_lighteval_scores_them(outputs):
    (file,) = outputs.rglob("results_*.json")
    scores = json.loads(file.read_text())["results"]
    assert scores["colours|0"]["acc"] == 1
    assert 1 < scores["texts|0"]["word_perplexity"] < float("inf")


def test_the_example_follows_its_recipe(run_samples):
    model = load_custom_model(config(generation_parameters={"max_new_tokens": 32}))
    samples = run_samples(
        "llada", "toy_add_chat", limit=8, apply_chat_template=True, confidence_eos_eot_inf=True, until=[]
    )
    found = model.greedy_until([document(sample["doc"]["question"]) for sample in samples])
    assert [(each.input, each.text) for each in found] == [(each["prompt"], each["replies"]) for each in samples]
    assert (model._responder.options.block_length, model._responder.options.confidence_eos_eot_inf) == (512, True)


def test_samples_differ_and_need_a_temperature():
    docs = [document("Q: What is 2 + 3?\nA:", num_samples=3, generation_size=16)]
    (response,) = DiffusionModel(config(generation_parameters={"temperature": 5})).greedy_until(docs)
    assert len(set(response.text)) == 3
    with pytest.raises(UserError, match="Set a temperature"):
        DiffusionModel(config()).greedy_until(docs)


def test_a_parameter_without_meaning_is_refused():
    with pytest.raises(UserError, match="no use for repetition_penalty"):
        DiffusionModel(config(generation_parameters={"repetition_penalty": 1.2}))
