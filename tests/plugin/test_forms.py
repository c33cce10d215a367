"""The two forms, and what their saved values mean."""

import json

import pytest
import yaml

from dllm_runner.errors import UserError
from dllm_runner.options import SPECS
from dllm_runner.plugin.builtin_template import is_builtin_template, keep_builtin_meaning, lost_builtin_meaning
from dllm_runner.plugin.fields import BUILTIN_FIELDS, FIELDS, name_fields, read_form
from dllm_runner.plugin.forms import REGENERATE, render_forms
from dllm_runner.recipes.suites import SUITES
from dllm_runner.tasks.catalog.selection import list_tasks
from tests.plugin.apps import ROOT
from tests.plugin.test_jobs import BUILTIN_TEMPLATE

MANIFEST = json.loads((ROOT / "index.json").read_text())
TASK = yaml.safe_load((ROOT / "task.yaml").read_text())


def untouched(form):
    return {name: field.get("default", "") for name, field in form["parameters"].items()}


@pytest.mark.parametrize("name", ["index.json", "task.yaml"])
def test_the_forms_follow_the_options(name):
    assert (ROOT / name).read_text() == render_forms()[name], f"{name} is out of date. Run: {REGENERATE}"


def test_the_classic_form_replaces_the_builtin_one():
    fields, hints = MANIFEST["parameters"], MANIFEST["parameters_ui"]

    assert (MANIFEST["uniqueId"], MANIFEST["name"]) == ("dllm_evaluator", "Diffusion LLM Evaluator")
    assert set(list(fields)[: len(BUILTIN_TEMPLATE)]) == set(BUILTIN_TEMPLATE)
    assert all(hints[name]["ui:help"] for name in fields)
    assert all("ui:widget" in hints[name] for name, field in fields.items() if "enum" in field), "the broken dropdown"
    assert [fields[name][end] for name in ("limit", "steps") for end in ("minimum", "maximum")] == [0.05, 1, 1, 2048]


def test_every_task_on_the_menu_exists():
    menu = MANIFEST["parameters"]["tasks"]["enum"]

    assert set(menu) <= {*list_tasks(None, ()), *SUITES}
    assert "quick" in menu
    assert len(set(menu) - {"mmlu_pro", "mmlu_generative"} & set(list_tasks("mmlu_*", ()))) == 57


def test_the_current_app_accepts_the_task():
    assert set(TASK) == {"name", "setup", "run", "parameters"}
    # The app copies parameters over these keys of the job.
    assert not set(TASK["parameters"]) & {"stop", "score", "status", "run", "setup", "description", "cpus", "memory"}
    # Its dialog reads an empty box as 0, and checks that against the minimum.
    assert all(field["min"] <= field.get("default", 0) for field in TASK["parameters"].values() if "min" in field)


@pytest.mark.parametrize("form", [MANIFEST, TASK], ids=["classic", "current"])
def test_an_untouched_form_sets_nothing(form):
    assert read_form(untouched(form)) == {}
    assert not is_builtin_template(untouched(form) | {"model_type": "llada"})


def test_every_option_has_a_field():
    assert set(SPECS) - set(FIELDS) == {"output", "show_progress"}


@pytest.mark.parametrize(
    ("saved", "meaning"),
    [
        ({"limit": 1}, {}),
        ({"limit": "1"}, {}),
        ({"limit": 0.15000000000000002}, {"limit": 0.15}),
        ({"num_fewshot": 0, "steps": "64", "top_k": " "}, {"num_fewshot": 0, "steps": 64}),
        ({"apply_chat_template": "False", "allow_code_execution": "False"}, {"apply_chat_template": False}),
        ({"apply_chat_template": "on", "remasking": "auto"}, {"apply_chat_template": True}),
        ({"tasks": '["piqa", "gsm8k"]'}, {"tasks": ("piqa", "gsm8k")}),
        ({"tasks": ["piqa"], "other_tasks": "sciq, boolq"}, {"tasks": ("piqa", "sciq", "boolq")}),
        ({"recipe": "none", "recipe_file": "mine.yaml"}, {"recipe": "mine.yaml"}),
        ({"tasks": [""], "run_name": "Mink", "until": "\n"}, {"until": ("\n",)}),
    ],
)
def test_saved_values(saved, meaning):
    assert read_form(saved) == meaning


@pytest.mark.parametrize(
    "saved",
    [
        {"limit": 50},
        {"limit": 0},
        {"steps": 4096},
        {"apply_chat_template": "maybe"},
        {"recipe_file": "a", "recipe": "b"},
    ],
)
def test_a_bad_value_is_named(saved):
    with pytest.raises(UserError, match=next(iter(saved))):
        read_form(saved)


def test_what_the_builtin_plugin_ignored_for_llada_stays_ignored():
    saved, notes = keep_builtin_meaning(BUILTIN_TEMPLATE | {"temperature": 1, "num_fewshot": 3, "limit": 0}, "llada")

    assert set(BUILTIN_FIELDS) - set(saved) == {"temperature", "top_p", "limit"}
    assert len(notes) == 3


def test_a_builtin_template_saved_again_warns_that_zero_shots_means_none():
    edited = untouched(MANIFEST) | BUILTIN_TEMPLATE

    assert not is_builtin_template(edited)
    assert "now means no examples" in lost_builtin_meaning(edited)
    assert lost_builtin_meaning(untouched(MANIFEST) | {"num_fewshot": 0}) is None


def test_messages_name_fields_in_place_of_flags():
    assert name_fields("Lower --batch-size, or see --help.") == "Lower batch_size, or see --help."
