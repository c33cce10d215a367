"""Each step of `upgrade`, on what release 90c9496 stored. It called itself 1.0.0."""

import json
import math
import shutil
from pathlib import Path

import pytest

from dllm_runner import evaluate
from dllm_runner.cli.main import main
from dllm_runner.plugin.saved_form import hidden_values, read_form
from dllm_runner.results import Results, upgrade
from dllm_runner.results.answers import Answer
from dllm_runner.results.journal import Journal, Label
from dllm_runner.results.secrecy import storable_options
from tests import tiny
from tests.releases.checks import assert_same_run, read_json
from tests.releases.test_stored_files import no_weights, repeat  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("stored"),
    pytest.mark.parametrize("stored", [Path(__file__).with_name("90c9496")], indirect=True, ids=[""]),
]


def kept(folder):
    results = read_json(Path(folder, "results.json"))
    return results["settings"], results["primary_metrics"]


@pytest.mark.usefixtures("no_weights")
def test_a_folder_resumes_with_the_first_defaults_again_and_again(capsys):
    """Today this run would get another temperature, length, stop, headline and prompt."""
    shutil.copytree("table", "new")
    for _ in range(2):
        repeat("table", "new")
        assert kept("new") == kept("table")
        assert_same_run(Path("new"), Path("table"))
    assert "primary_metric" not in read_json("new/results.json")["options"]


def test_overwriting_it_brings_todays_defaults():
    repeat("table", "table", "--overwrite", "--steps", "8")
    settings, headlines = kept("table")
    assert [settings["chats"][name] for name in ("temperature", "max_new_tokens", "until")] == [0.1, 256, []]
    assert headlines == {"chats": "exact_match,tolerant"}


def test_its_recipe_repeats_it_wherever_it_lies_and_so_does_the_repeats_recipe():
    shutil.copy("table/recipe.yaml", "moved.yaml")
    Path("mine.yaml").write_text("include: moved.yaml")
    for recipe, output in (("mine.yaml", "new"), ("new/recipe.yaml", "newer")):
        assert main(["run", "--recipe", recipe, "--output", output]) == 0
        assert kept(output) == kept("table")
        assert_same_run(Path(output), Path("table"))


@pytest.mark.parametrize(("line", "expected"), [("", True), ("defaults_version: 1", False)])
def test_a_hand_written_recipe_gets_todays_defaults_unless_it_asks(line, expected):
    Path("mine.yaml").write_text(f"options: {{max_new_tokens: 4, limit: 1}}\n{line}")
    results = evaluate(tiny.model("sdar"), tiny.task("toy_add"), recipe="mine.yaml", show_progress=False)
    assert results["settings"]["toy_add"]["apply_chat_template"] is expected


@pytest.mark.slow
def test_the_rest_of_a_sweep_gets_the_defaults_of_its_start():
    before = kept("sweep/threshold=0.9")
    shutil.rmtree("sweep/threshold=0.9")
    repeat("sweep", "sweep")
    assert kept("sweep/threshold=0.9") == before


@pytest.mark.slow
def test_a_curve_keeps_the_step_whose_weights_are_gone():
    for step in (2, 3):
        shutil.copytree(tiny.adaptor("dream"), f"training/checkpoint-{step}")
    repeat("curve", "curve")
    assert [point["step"] for point in read_json("curve/curve.json")["runs"]] == [0, 1, 2, 3]
    assert kept("curve/checkpoint-3") == kept("curve/checkpoint-1")


def test_a_copied_tasks_function_is_found_where_it_is_now():
    assert upgrade.task_function("dllm_runner.harness.reversal.contains") == "dllm_runner.tasks.reversal.contains"
    assert upgrade.task_function("harness.reversal.contains") == "harness.reversal.contains"  # The user's own module.


def test_blocks_that_were_missed_stay_as_they_were():
    shutil.copytree(tiny.model("sdar"), "SDAR-b32-Thinking")
    repeat("finished", "finished", "--model", "SDAR-b32-Thinking")
    assert kept("finished")[0]["toy_add"]["block_length"] == 4


def test_an_address_that_was_stored_with_its_key_still_matches_and_is_not_copied():
    old = {"model": "m", "url": "https://host.invalid/v1?code=abcdefgh1234", "backend_args": {"auth": "abcdefgh1234"}}
    assert upgrade.journal_header({"fingerprint": old})["fingerprint"] == storable_options(old)
    assert "abcdefgh1234" not in json.dumps(upgrade.results({"model": old, "options": old}))


def test_thinking_that_a_stop_string_cut_is_done_again():
    path = Path("journal.jsonl")
    journal = Journal(path, {}, {}, defaults_version=upgrade.FIRST_DEFAULTS)
    for text in ("<think>Six", "Six"):
        journal.append(Label(text, "task", 0, 0, 0), Answer("stop", text=text))
    journal.close()
    journal = Journal(path, {}, {})
    journal.close()
    assert (list(journal.saved), journal.outdated) == (["Six"], {"<think>Six"})


def test_the_sandbox_that_every_first_form_saved_is_no_choice():
    assert upgrade.saved_form({"sandbox": "bubblewrap", "seed": 1}) == {"seed": 1}
    assert upgrade.saved_form({"sandbox": "subprocess"}) == {"sandbox": "subprocess"}


def edited(folder, change):
    """Loads a stored run, once `change` has been applied to its results.json."""
    saved = read_json(f"{folder}/results.json")
    change(saved)
    Path(folder, "results.json").write_text(json.dumps(saved))
    return Results.load(folder)


def test_stored_results_have_the_first_defaults_and_are_left_as_they_are():
    before = Path("finished/results.json").read_bytes()
    assert Results.load("finished").defaults_version == upgrade.FIRST_DEFAULTS
    assert Path("finished/results.json").read_bytes() == before


def test_scales_that_were_not_recorded_come_from_the_samples():
    def rename(saved):  # By its name alone, this metric would be a plain number.
        saved["results"]["toy_place"] = {"solved,none": saved["results"]["toy_place"]["acc,none"]}
        del saved["metrics"]

    samples = Path("finished/samples.jsonl")
    samples.write_text(samples.read_text().replace("acc,none", "solved,none"))
    assert edited("finished", rename).tasks["toy_place"].headline.scale == "share"


def test_a_perplexity_gains_the_standard_error_of_its_logarithm(make_run):
    kind = {"t": {"perplexity,none": {"scale": "number", "aggregation": "perplexity"}}}
    run = make_run("old", {"t": [-1, -3]}, metric="perplexity,none", total=lambda _: math.exp(2), metrics=kind)
    assert Results.load(run).tasks["t"].headline.log_stderr == pytest.approx(1)


def test_a_group_gains_the_totals_that_its_file_did_not_name():
    def add_group(saved):
        saved["group_subtasks"], saved["results"]["all"] = {"all": ["toy_add"]}, {"other,none": 0.5}
        saved["metrics"]["all"] = {"other,none": {"scale": "share", "aggregation": "mean of tasks"}}

    results = edited("finished", add_group)
    assert results.tasks["all"].value("exact_match,number") == results.tasks["toy_add"].value("exact_match,number") == 1


def test_experiments_that_became_the_default_are_dropped():
    assert read_form({"experimental": "attention,graphs"}) == {"experimental": ("graphs",)}
    assert read_form({"more_options": "experimental=compile,attention"}) == {}
    assert hidden_values({"experimental": "compile"}) == {}
    results = edited("finished", lambda saved: saved["options"].update(experimental=["compile"]))
    assert "experimental" not in results.options
