"""Recipes, comparisons and sweeps, started from a form."""

from pathlib import Path

import pytest

from tests import tiny


def artifacts(job):
    return {Path(path).name for path in job.data["artifacts"]}


def test_a_job_is_compared_with_earlier_ones(current):
    model = current.add_model("llada")
    current.add_adaptor("llada", "tiny-llada", "swap")
    base = current.run_here(model=model, tasks=tiny.task("toy_colour"))
    unrelated = current.run_here(model=model, tasks=tiny.task("toy_place"), limit=0.05)

    job = current.run_here(
        model=model, adaptor="swap", tasks=tiny.task("toy_colour"), compare_with=f"#{base.id[:8]}, {unrelated.id}"
    )

    assert job.scores == {"toy_colour/acc": 0.0}
    [verdict] = [line for line in job.log.splitlines() if "toy_colour" in line and f"job {base.id[:8]}" in line]
    assert "worse" in verdict
    assert f"Warning: Cannot compare with job {unrelated.id}" in job.log
    assert {name for name in artifacts(job) if "comparison" in name} == {f"comparison-with-job-{base.id[:8]}.html"}


def test_a_recipe_sets_what_the_form_leaves_empty(current):
    model = current.add_model("llada")
    first = current.run_here(model=model, tasks=tiny.task("toy_add"), limit=0.05, steps=4, max_new_tokens=16)
    recipe = first.folder / "artifacts" / "recipe.yaml"

    job = current.run_here(model=model, recipe_file=recipe, steps=8)

    settings = job.results["settings"]["toy_add"]
    assert (settings["steps"], settings["max_new_tokens"]) == (8, 16)


def test_a_sweep_puts_each_settings_headline_on_the_row(current):
    model = current.add_model("llada")
    current.add_adaptor("llada", "tiny-llada", "swap")

    job = current.run_here(model=model, tasks=tiny.task("toy_colour"), vary="adaptor=none, swap; mc_num=15")

    assert job.status == "COMPLETE", job.log
    assert {"swap" in label: score for label, score in job.scores.items()} == {False: 1.0, True: 0.0}
    assert artifacts(job) >= {"sweep.json", "sweep.html", "adaptor=none+mc_num=15"}
    assert len({row["test_case_id"] for row in job.tables[1]}) == len(job.tables[1])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"compare_with": "12"}, "job 12, which left no results"),
        ({"compare_with": "12", "vary": "steps=1,2"}, "Empty either"),
        ({"vary": "treshold=0.5"}, "Did you mean 'threshold'"),
        ({"vary": "adaptor=none,lost"}, "'lost' is not in"),
        ({"tasks": ""}, "nothing to score"),
        ({"model": ""}, "no model"),
    ],
)
def test_a_mistake_fails_the_job_before_the_weights_load(current, fields, message):
    job = current.run_here(**{"model": tiny.model("llada"), "tasks": tiny.task("toy_colour")} | fields)

    assert job.status == "FAILED"
    assert message in job.data["completion_details"]
    assert "Loading the weights" not in job.log
