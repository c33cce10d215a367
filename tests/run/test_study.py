"""A sweep over models and methods, and the recipe that repeats it."""

import csv
import json
import os
import weakref

import pytest
import yaml

from dllm_runner import UserError, evaluate
from dllm_runner.cli.main import main
from dllm_runner.models import loading
from dllm_runner.options import Options
from dllm_runner.options.recipes.reading import Recipe, load_recipe
from dllm_runner.report.paper_table import build_table
from dllm_runner.results import Results
from dllm_runner.run.sweep import sweep
from dllm_runner.run.sweep_grid import Grid, with_short_paths
from tests import tiny

SMALL = {"tasks": tiny.task("toy_add"), "limit": 2, "max_new_tokens": 8, "show_progress": False}


@pytest.fixture
def no_pages(monkeypatch):
    monkeypatch.setattr("dllm_runner.run.sweep.write_sweep_page", lambda *_: None)


def runs_of(folder):
    runs = json.loads((folder / "sweep.json").read_text())["runs"]
    loaded = {run["setting"]: Results.load(folder / run["folder"]) for run in runs}
    return {
        name: (run.weights[1], run.tasks["toy_add"].settings, run.tasks["toy_add"].timings[0]["batch_size"])
        for name, run in loaded.items()
    }


@pytest.mark.usefixtures("no_pages")
@pytest.mark.slow
def test_models_by_methods_load_once_each_and_repeat_from_one_file(tmp_path, monkeypatch):
    loaded, load = [], loading._load_base

    def load_alone(checkpoint, placement):
        assert not any(weights() is not None for weights in loaded)  # The last model's weights have been freed.
        network = load(checkpoint, placement)
        loaded.append(weakref.ref(next(network.parameters()).untyped_storage()))
        return network

    monkeypatch.setattr(loading, "_load_base", load_alone)
    monkeypatch.chdir(tmp_path)
    models = ",".join(os.path.relpath(tiny.model(name)) for name in ("llada", "dream"))
    (tmp_path / "paper.yaml").write_text("options: {block_length: 4}\ntasks:\n  toy_add: {max_new_tokens: 32}\n")
    options = Options(output="first", recipe="paper.yaml", batch_size=1, **SMALL)
    summary = sweep(options, ["threshold=off,0.9", f"model={models}"])
    monkeypatch.setattr(loading, "_load_base", load)

    assert len(loaded) == 2
    assert list(summary["tasks"]["toy_add"]["by_model"]) == ["tiny-llada", "tiny-dream"]
    rows = list(csv.DictReader(build_table("first", cost=True).render("csv").splitlines()))
    assert [(row["model"], row["run"], row["toy_add Speed-up"] == "1.00") for row in rows][::2] == [
        (model, "threshold=off", True) for model in ("tiny-llada", "tiny-dream")
    ]
    assert "threshold" not in rows[1]["toy_add notes"]  # The row's name says so already.

    monkeypatch.chdir(tmp_path / "first")
    assert main(["sweep", "--recipe", "recipe.yaml", "--output", "../again", "--no-show-progress"]) == 0
    assert runs_of(tmp_path / "again") == runs_of(tmp_path / "first")

    before = {
        path: path.read_bytes()
        for name in ("recipe.yaml", "*/journal.jsonl")
        for path in tmp_path.glob(f"first/{name}")
    }
    monkeypatch.setattr(loading, "_load_base", None)  # In its own folder, the recipe finds the finished runs.
    sweep(Options(recipe="recipe.yaml", output=".", show_progress=False), [])
    assert all(path.read_bytes() == saved for path, saved in before.items())
    with pytest.raises(UserError, match=r"varies threshold, model\. Run it with `dllm-eval sweep --recipe"):
        evaluate(recipe="recipe.yaml")


@pytest.mark.slow
@pytest.mark.usefixtures("no_pages")
def test_an_adaptor_and_a_samplers_arguments_are_repeated_with_what_is_varied(tmp_path):
    options = Options(output=tmp_path / "a", adaptor=tiny.adaptor("llada"), sampler_args="conf_threshold=0.7", **SMALL)
    sweep(options, [f"model={tiny.model('llada')}", "sampler=off,klass"])
    sweep(Options(recipe=tmp_path / "a/recipe.yaml", output=tmp_path / "b", show_progress=False), [])
    assert runs_of(tmp_path / "b") == runs_of(tmp_path / "a")


@pytest.mark.usefixtures("no_pages")
def test_a_users_own_recipe_in_the_folder_is_never_replaced(tmp_path):
    (tmp_path / "recipe.yaml").write_text("description: Mine\n")
    sweep(Options(model=tiny.model("llada"), output=tmp_path, **SMALL), ["threshold=0.9"])
    assert (tmp_path / "recipe.yaml").read_text() == "description: Mine\n"


def written(tmp_path, text):
    (tmp_path / "study.yaml").write_text(text)
    return load_recipe(str(tmp_path / "study.yaml"))


def test_the_command_beats_what_a_written_recipe_varies(tmp_path):
    recipe = written(tmp_path, "vary:\n  threshold: [off, 0.9]\n  cache: none, dual\n  num-fewshot: [0, 5]\n")
    assert recipe.vary == {"threshold": ["off", "0.9"], "cache": ["none", "dual"], "num_fewshot": ["0", "5"]}
    grid = Grid.of(["cache=prefix"], [], recipe, Options(num_fewshot=3))
    assert grid.axes == {"threshold": ["off", "0.9"], "cache": ["prefix"]}


def test_a_recipes_sampler_file_runs_only_if_the_command_names_it(tmp_path):
    recipe = written(tmp_path, yaml.safe_dump({"curves": ["mine.py:f count=2,4", ["klass"]]}))
    with pytest.raises(UserError, match=f"If you trust them, pass --curve {tmp_path}/mine.py:f$"):
        Grid.of([], [], recipe, Options())
    assert Grid.of([], [["mine.py:f"]], recipe, Options()).curves == [["klass"], ["mine.py:f", "count=2,4"]]
    with pytest.raises(UserError, match=f"pass --vary sampler=off,{tmp_path}/mine.py:f$"):
        Grid.of([], [], written(tmp_path, "vary: {sampler: [off, 'mine.py:f']}"), Options())


def test_a_servers_address_is_neither_varied_nor_repeated_in_the_message():
    with pytest.raises(UserError, match="cannot vary a server") as refusal:
        Grid.of(["model=a,http://127.0.0.1/v1?key=secret"], [], Recipe(), Options()).settings()
    assert "secret" not in str(refusal.value)


def test_a_version_in_a_registry_is_labelled_with_its_name():
    settings = [{"adaptor": path} for path in ("none", "/models/swap/v1", "/adaptors/mine")]

    assert [values["adaptor"] for values in with_short_paths(settings)] == ["none", "swap/v1", "mine"]
