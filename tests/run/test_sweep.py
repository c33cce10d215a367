import hashlib
import json
import os
import shutil
import threading
from unittest import mock

import pytest

from dllm_runner import UserError, evaluate, events
from dllm_runner.cli.main import main
from dllm_runner.models import loading
from dllm_runner.models.sources import digest_files
from dllm_runner.options import Options
from dllm_runner.report.tradeoff import aup
from dllm_runner.run.series import Caller
from dllm_runner.run.sweep import sweep
from tests import tiny
from tests.run.test_curve import save_adaptor


def options(folder, task="toy_add", **more):
    values = {"model": tiny.model("llada"), "tasks": tiny.task(task), "limit": 8, "show_progress": False}
    return Options(output=folder, **values | more)


@pytest.mark.slow
def test_a_stopped_sweep_resumes_and_loads_the_model_once(tmp_path, capsys):
    vary, cancel = ["threshold=off,0.9", "cache=none,dual"], threading.Event()
    stopping = Caller(cancel=cancel, listeners=[lambda event: isinstance(event, events.Finished) and cancel.set()])
    first = sweep(options(tmp_path), vary, caller=stopping)
    assert (first["status"], [run["status"] for run in first["runs"]]) == ("stopped", ["complete"] + ["unfinished"] * 3)
    journal = tmp_path / first["runs"][0]["folder"] / "journal.jsonl"
    saved = journal.read_bytes()

    words = ["sweep", "--model", tiny.model("llada"), "--tasks", tiny.task("toy_add"), "--limit", "8", "--y-max", "90"]
    with mock.patch.object(loading, "_load_base", wraps=loading._load_base) as load:
        assert main([*words, "--output", str(tmp_path), "--vary", vary[0], "--vary", vary[1]]) == 0
    assert journal.parent.name == "cache=none+threshold=off"  # In whatever order they were named.
    assert (load.call_count, journal.read_bytes()) == (1, saved)

    found = json.loads((tmp_path / "sweep.json").read_text())["tasks"]["toy_add"]
    points = {point["setting"]: point for point in found["points"]}
    alone = evaluate(tiny.model("llada"), tiny.task("toy_add"), limit=8, threshold=0.9, cache="dual")
    assert points["threshold=0.9 cache=dual"]["tokens_per_forward"] == alone["cost"]["toy_add"]["tokens_per_forward"]
    curve = [(p["tokens_per_forward"], 100 * p["score"]) for p in points.values() if p["values"]["cache"] == "none"]
    assert (found["y_max"], list(found["aup"])) == (90, ["cache=none", "cache=dual"])
    assert found["aup"]["cache=none"]["value"] == pytest.approx(aup(curve, 90))
    assert "AUP of cache=none" in capsys.readouterr().out
    assert (tmp_path / "sweep.html").read_text().count('class="plot"') == 3


@pytest.mark.slow
def test_each_adaptor_is_applied_to_a_clean_base(tmp_path):
    summary = sweep(options(tmp_path, "toy_colour"), [f"adaptor={tiny.adaptor('llada')},none"])
    found = summary["tasks"]["toy_colour"]
    assert [(point["score"], point["verdict"]) for point in found["points"]] == [(0, "worse"), (1, "best")]
    assert found["points"][0]["setting"] == "adaptor=tiny-llada-lora"
    assert (found["fastest_within_noise"], found["aup"]) == ("adaptor=none", {})
    named = f"Weights: {tiny.model('llada')} + {tiny.adaptor('llada')}; {tiny.model('llada')}."
    assert named in (tmp_path / "sweep.html").read_text()


@pytest.mark.slow
def test_a_retrained_adaptor_costs_only_its_own_setting(tmp_path):
    adaptor, folder = save_adaptor(tmp_path, 1), tmp_path / "sweep"
    given, vary = options(folder, "toy_colour", history_csv=tmp_path / "history.csv"), [f"adaptor={adaptor},none"]
    sweep(given, vary)
    journal = (folder / "adaptor=none/journal.jsonl").read_bytes()
    save_adaptor(tmp_path, 1, strength=0.01)

    refused = sweep(given, vary)
    assert (refused["status"], [run["status"] for run in refused["runs"]]) == ("failed", ["unfinished", "complete"])
    assert "another model" in refused["failures"]["adaptor=checkpoint-1"]
    assert main(["report", str(folder)]) == 0
    assert "adaptor=checkpoint-1 is left out" in (folder / "sweep.html").read_text()

    restarted = sweep(given, vary, caller=Caller(restarts_changed_runs=True))
    assert [point["score"] for point in restarted["tasks"]["toy_colour"]["points"]] == [1, 1]
    assert (folder / "adaptor=none/journal.jsonl").read_bytes() == journal
    assert len((tmp_path / "history.csv").read_text().splitlines()) == 1 + 3


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ([], "Nothing is varied"),
        (["treshold=0.5"], "Did you mean 'threshold'"),
        (["threshold"], "lacks a value"),
        (["threshold=0.5,2"], "threshold must be from 0 to 1"),
        (["threshold=0.5,0.50"], "repeats"),
        (["steps=4", "steps=8"], "repeats"),
        (["adaptor=none,./missing"], "does not exist"),
        (["max_new_tokens=8,5000"], "With max_new_tokens=5000: .*leaves no room"),
        (["num_fewshot=0,1000"], "With num_fewshot=1000: "),
    ],
)
def test_a_mistake_in_any_setting_is_refused_before_the_first_runs(tmp_path, vary, message):
    with pytest.raises(UserError, match=message):
        sweep(options(tmp_path), vary)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_off_beats_the_recipe_and_the_task(tmp_path):
    task = tiny.changed_task(tmp_path, "toy_add", generation_kwargs={"max_gen_toks": 8, "threshold": 0.9})
    (tmp_path / "recipe.yaml").write_text("options: {threshold: 0.8}")
    heard = []
    run = options(tmp_path / "sweep", tasks=task, recipe=tmp_path / "recipe.yaml", limit=1)
    sweep(run, ["threshold=off,0.5"], caller=Caller(listeners=[heard.append]))
    assert [e.settings["toy_add"]["threshold"] for e in heard if isinstance(e, events.Started)] == [None, 0.5]


def test_a_task_that_only_one_setting_breaks_is_refused_too(tmp_path):
    run = options(
        tmp_path / "sweep", tasks=[tiny.changed_task(tmp_path, "toy_add", num_fewshot=0), tiny.task("toy_colour")]
    )
    with pytest.raises(UserError, match="With num_fewshot=1000: toy_colour"):
        sweep(run, ["num_fewshot=0,1000"])
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_the_weights_are_hashed_once_and_again_when_they_change(tmp_path):
    model = shutil.copytree(tiny.model("llada"), tmp_path / "model")
    shards = sorted(model.glob("*.safetensors"))
    weights, before = shards[0], shards[0].stat()
    with mock.patch.object(hashlib, "file_digest", wraps=hashlib.file_digest) as hashing:
        sweep(options(tmp_path / "sweep", model=model, limit=1), ["steps=4,8", "cache=none,dual"])
    hashed = sorted(call.args[0].name for call in hashing.call_args_list)
    assert hashed == [str(file) for file in (model / "config.json", *shards)]

    digest = digest_files([weights])
    weights.write_bytes(weights.read_bytes()[::-1])
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` and rsync do.
    assert digest_files([weights]) != digest
