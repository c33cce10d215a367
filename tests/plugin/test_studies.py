"""Recipes, comparisons and sweeps, started from a form."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

from tests import tiny
from tests.plugin.test_jobs import write_task
from tests.run.test_curve import save_adaptor


def artifacts(job):
    return {Path(path).name for path in job.data["artifacts"]}


@pytest.mark.slow
def test_a_job_is_compared_with_earlier_ones(current):
    model = current.add_model("llada")
    current.add_adaptor("llada", "tiny-llada", "swap")
    base = current.run_here(model=model, tasks=tiny.task("toy_colour"))
    unrelated = current.run_here(model=model, tasks=tiny.task("toy_place"), limit=0.05)

    job = current.run_here(
        model=model, adaptor="swap", tasks=tiny.task("toy_colour"), compare_with=f"#{base.id[:8]}, {unrelated.id}"
    )

    assert job.scores == {"toy_colour/acc": 0.0}
    assert f"for job {base.id[:8]} on 12 shared documents (-100.0 points, worse)" in job.data["completion_details"]
    assert f"It could not be compared with job {unrelated.id}." in job.data["completion_details"]
    assert f"Warning: Cannot compare with job {unrelated.id}" in job.log
    assert {name for name in artifacts(job) if "comparison" in name} == {f"comparison-with-job-{base.id[:8]}.html"}


@pytest.mark.slow
def test_a_verdict_comes_with_both_scores_on_the_shared_documents(current, tmp_path):
    model, right = current.add_model("llada"), {"question": "What is 2 + 3?", "answer": "5"}
    form = {"model": model, "tasks": write_task(tmp_path, "sums", [right, right | {"answer": "?"}])}
    earlier = current.run_here(**form, more_options="limit=1")
    name = f"job {earlier.id[:8]}"

    row = current.run_here(**form, compare_with=earlier.id[:8]).data["completion_details"]

    assert f"sums 50.0%, and on 1 shared document 100.0% against 100.0% for {name} (+0.0 points, identical)." in row
    assert row.endswith("The log has 1 warning.")

    file = earlier.folder / "artifacts" / "results.json"
    file.write_text(json.dumps(earlier.results | {"status": "stopped"}))
    write_task(tmp_path, "sums", [right | {"question": "What is 1 + 4?"}, right])

    row = current.run_here(**form, compare_with=earlier.id[:8]).data["completion_details"]

    assert f"{name.capitalize()} was stopped and had other data" in row


@pytest.mark.slow
def test_one_job_compares_an_adaptor_with_its_base(current):
    model = current.add_model("llada")
    current.add_adaptor("llada", "tiny-llada", "swap")
    form = {"model": model, "adaptor": "swap", "tasks": tiny.task("toy_colour"), "compare_with_base": True}

    first = current.run_here(**form, more_options=f"history_csv={current.home / 'history.csv'}")

    assert first.scores == {"toy_colour/acc": 0.0, "toy_colour/acc at adaptor=none": 1.0}, first.log
    row = "tiny-llada + swap: toy_colour 0.0%, against 100.0% for the base on 12 shared documents"
    assert first.data["completion_details"] == f"{row} (-100.0 points, worse)."
    assert artifacts(first) >= {"report.html", "comparison-with-the-base.html", "base"}
    assert "base/results.json" in zipfile.ZipFile(first.folder / "artifacts" / "subfolders.zip").namelist()
    assert {row["model"] for row in first.tables[1]} == {"tiny-llada + swap", "tiny-llada, no adaptor"}
    assert first.log.count("Loading the weights") == 2
    assert len((current.home / "history.csv").read_text().splitlines()) == 2

    again, other_draws = current.run_here(**form), current.run_here(**form, mc_num=1)

    assert (again.scores, again.log.count("Loading the weights")) == (first.scores, 1)
    assert other_draws.log.count("Loading the weights") == 2


@pytest.mark.slow
def test_only_the_same_bases_answers_are_reused(current):
    from safetensors.torch import load_file, save_file

    model = current.add_model("llada")
    current.add_adaptor("llada", "tiny-llada", "swap")
    form = {"model": model, "adaptor": "none", "tasks": tiny.task("toy_colour"), "compare_with_base": True}
    alone = current.run_here(**form, limit=0.5)
    assert "no adaptor to compare" in alone.data["completion_details"]

    assert "Resuming: " in current.run_here(**form | {"adaptor": "swap"}).log

    file = min(model.glob("*.safetensors"))
    save_file({name: tensor * 1.01 for name, tensor in load_file(file).items()}, file, {"format": "pt"})
    retrained = current.run_here(**form | {"adaptor": "swap"})
    assert retrained.status == "COMPLETE"
    assert "Resuming: " not in retrained.log


@pytest.mark.slow
def test_a_recipe_sets_what_the_form_leaves_empty(current):
    model = current.add_model("llada")
    first = current.run_here(model=model, tasks=tiny.task("toy_add"), limit=0.05, steps=4, max_new_tokens=16)
    recipe = first.folder / "artifacts" / "recipe.yaml"

    job = current.run_here(model=model, more_options=f"recipe={recipe}", steps=8)

    settings = job.results["settings"]["toy_add"]
    assert (settings["steps"], settings["max_new_tokens"]) == (8, 16)


@pytest.mark.slow
def test_a_sweeps_row_names_the_best_and_its_table_has_every_setting(current):
    model = current.add_model("llada")
    current.add_adaptor("llada", "tiny-llada", "swap")

    job = current.run_here(model=model, tasks=tiny.task("toy_colour"), vary="adaptor=none, swap; mc_num=15")

    assert job.status == "COMPLETE", job.log
    assert {"swap" in label: score for label, score in job.scores.items()} == {False: 1.0, True: 0.0}
    best = "adaptor=none+mc_num=15"
    assert job.data["completion_details"].startswith(f"tiny-llada: toy_colour: best at {best}, 100.0%, which is also")
    assert job.data["task_name"] == 'Mink: tiny-llada on toy_colour, with vary="adaptor=none, swap; mc_num=15"'
    verdicts = {row["test_case_id"]: row["against_the_best"] for row in job.tables[3]}
    assert verdicts == {best: "best", "adaptor=swap+mc_num=15": "worse"}
    assert [(row["adaptor"], row["mc_num"]) for row in job.tables[3]] == [("none", "15"), ("swap", "15")]
    assert all(float(row["passes_per_request"]) > 0 for row in job.tables[3])
    assert artifacts(job) >= {"subfolders.zip", "sweep.json", "sweep.html", "adaptor=none+mc_num=15"}
    assert len({row["test_case_id"] for row in job.tables[1]}) == len(job.tables[1])


@pytest.mark.slow
def test_a_sweep_over_models_is_not_named_after_one_of_them(current):
    models = f"{tiny.model('llada')},{tiny.model('dream')}"

    job = current.run_here(model=tiny.model("llada"), tasks=tiny.task("toy_colour"), limit=0.1, vary=f"model={models}")

    assert job.data["completion_details"].startswith("several models: toy_colour: "), job.log
    assert {row["test_case_id"] for row in job.tables[3]} == {"model=tiny-llada", "model=tiny-dream"}


@pytest.fixture
def curve_form(current, tmp_path):
    """The form of a curve job, for an adaptor whose training left two checkpoints in `tmp_path / "sft"`."""
    for step in (5, 10):
        shutil.copytree(tiny.adaptor("llada"), tmp_path / f"sft/checkpoint-{step}")
    form = {"model": current.add_model("llada"), "adaptor": "swap", "limit": 0.2}
    current.add_adaptor("llada", "tiny-llada", "swap")
    trained = {
        "plugin_name": "dllm_trainer_multi_gpu",
        "lora": True,
        "model_name": "tiny-llada",
        "adaptor_name": "swap",
    }
    record = {"status": "COMPLETE", "job_data": {"config": trained, "tensorboard_output_dir": str(tmp_path / "sft")}}
    (current.workspace / "jobs/1").mkdir(parents=True)
    (current.workspace / "jobs/1/index.json").write_text(json.dumps(record))
    return form | {"tasks": tiny.task("toy_colour"), "more_options": "checkpoints=on apply_chat_template=off"}


@pytest.mark.slow
def test_a_job_scores_each_checkpoint_and_leaves_the_curve_and_the_table(current, curve_form):
    job = current.run_here(**curve_form)

    assert job.status == "COMPLETE", job.log
    assert job.data["completion_details"].startswith("tiny-llada + swap: toy_colour: highest at step=0, 100.0%")
    steps = {row["test_case_id"]: row["score"] for row in job.tables[3]}
    assert steps == {"step=0": "1.0", "step=5": "0.0", "step=10": "0.0"}
    assert artifacts(job) >= {"curve.html", "table.md", "table.tex", "base", "checkpoint-10"}
    assert "checkpoint-10" in next(Path(path) for path in job.data["artifacts"] if "table.md" in path).read_text()


@pytest.mark.slow
def test_a_curve_job_starts_afresh_after_retraining_and_keeps_the_bases_answers(current, curve_form, tmp_path):
    diverged = save_adaptor(tmp_path / "sft", 15, strength=float("nan"))
    failed = current.run_here(**curve_form)  # A job that fails keeps its answers for the next.
    assert failed.status == "FAILED"
    assert "checkpoint-15 is left out" in failed.data["completion_details"]

    shutil.rmtree(diverged)
    shutil.rmtree(tmp_path / "sft/checkpoint-5")
    save_adaptor(tmp_path / "sft", 10, strength=0.01)
    job = current.run_here(**curve_form)

    assert job.status == "COMPLETE", job.log
    assert {row["test_case_id"]: row["score"] for row in job.tables[3]} == {"step=0": "1.0", "step=10": "1.0"}
    assert (job.log.count("starts afresh"), job.log.count("Loading the weights")) == (1, 1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"compare_with": "12"}, "job 12, which left no results"),
        ({"compare_with": "12", "vary": "steps=1,2"}, "Empty either"),
        ({"compare_with_base": True, "more_options": "vary=steps=1,2"}, 'Turn off "Compare with the base"'),
        ({"vary": "treshold=0.5"}, "Did you mean 'threshold'"),
        ({"vary": "adaptor=none,lost"}, "'lost' is not in"),
        ({"more_options": "checkpoints=on"}, "no job in the app trained this model"),
        ({"more_options": "resume=12345678"}, "no such job"),
        ({"tasks": ""}, "nothing to score"),
        ({"model": ""}, "no model"),
    ],
)
def test_a_mistake_fails_the_job_before_the_weights_load(current, fields, message):
    job = current.run_here(**{"model": tiny.model("llada"), "tasks": tiny.task("toy_colour")} | fields)

    assert job.status == "FAILED"
    assert message in job.data["completion_details"]
    assert "Loading the weights" not in job.log
