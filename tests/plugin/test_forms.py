"""The two forms, and what their saved values mean."""

import json

import pytest
import yaml

from dllm_runner.errors import UserError
from dllm_runner.options import SPECS
from dllm_runner.options.recipes.suites import SUITES
from dllm_runner.plugin.builtin_template import is_builtin_template, keep_builtin_meaning, lost_builtin_meaning
from dllm_runner.plugin.fields import BUILTIN_FIELDS, IGNORE_DATASET, TYPED_TASKS
from dllm_runner.plugin.forms import REGENERATE, render_forms
from dllm_runner.plugin.saved_form import as_pairs, hidden_values, read_form, read_more_options, resumed_form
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
    hints = MANIFEST["parameters_ui"]
    fields = {name: field for name, field in MANIFEST["parameters"].items() if "ui:style" not in hints[name]}

    assert (MANIFEST["uniqueId"], MANIFEST["name"]) == ("dllm_evaluator", "Diffusion LLM Evaluator")
    assert set(list(fields)[: len(BUILTIN_TEMPLATE) + 2]) == {*BUILTIN_TEMPLATE, TYPED_TASKS, IGNORE_DATASET}
    assert (len(fields), len(TASK["parameters"])) == (20, 20)
    assert all("default" in field for field in fields.values()), "a reset would leave its text on the screen"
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
    assert not [name for name, field in TASK["parameters"].items() if "ui_widget" in field], "each has a fault"
    # Its dialog reads an empty box as 0, and checks that against the minimum.
    assert all(field["min"] <= field.get("default", 0) for field in TASK["parameters"].values() if "min" in field)


@pytest.mark.parametrize("form", [MANIFEST, TASK], ids=["classic", "current"])
def test_an_untouched_form_sets_nothing(form):
    assert read_form(untouched(form)) == {}
    assert not is_builtin_template(untouched(form) | {"model_type": "llada"})


def test_more_options_takes_every_option():
    names = set(SPECS) - {"output", "show_progress"}

    assert read_more_options(" ".join(f"{name}=" for name in names)) == dict.fromkeys(names)


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("seed=1 top_k=5", {"seed": 1, "top_k": 5}),
        (" seed = 1,\r\n--top-k=5;overwrite=on;\n", {"seed": 1, "top_k": 5, "overwrite": True}),
        ("seed= top_k=5", {"seed": None, "top_k": 5}),
        ("limit=1", {"limit": 1}),
        (
            "system_instruction=Don't; stop. seed=1",
            {"system_instruction": "Don't; stop.", "seed": 1},
        ),
        ('system_instruction="Say x=1 " seed=1', {"system_instruction": "Say x=1 ", "seed": 1}),
        ("system_instruction=“Be brief.”", {"system_instruction": "Be brief."}),
        ("sampler_args=count=4,seed=2", {"sampler_args": {"count": 4, "seed": 2}}),
        ('sampler_args={"a": "b c=1"} seed=1', {"sampler_args": {"a": "b c=1"}, "seed": 1}),
        (r'until=["\n\n", " Q="] data_dir=/my data/new', {"until": ("\n\n", " Q="), "data_dir": "/my data/new"}),
        (r"until=\n compare_with=3, 4", {"until": ("\n",), "compare_with": ("3", "4")}),
        ("vary=threshold=0.5,0.9 vary=cache=none,dual", {"vary": "threshold=0.5,0.9; cache=none,dual"}),
    ],
)
def test_more_options(text, meaning):
    assert read_more_options(text) == meaning
    given = {name: value for name, value in meaning.items() if value is not None}
    assert read_more_options(as_pairs(given)) == given


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("treshold=0.9", "Did you mean 'threshold'"),
        ("threshold=9", "threshold must be from 0 to 1"),
        ("threshold 0.9", "cannot read 'threshold 0.9'"),
        ("seed=1 seed=2", "seed twice"),
        ('system_instruction="Be brief. seed=1', "quotes"),
        ("output=/tmp/mine", "no option 'output'"),
    ],
)
def test_a_mistake_in_more_options_is_named(text, message):
    with pytest.raises(UserError, match=f"More options.*{message}"):
        read_form({"more_options": text})


def test_resume_takes_the_earlier_jobs_form_without_its_overwrite():
    first = {"steps": 8, "more_options": 'overwrite=on batch-size=9 system_instruction="Say x=1" vary=seed=1,2'}
    jobs = {"1": TASK["parameters"] | first, "2": {"more_options": "resume=#1 batch_size=2 device=cpu"}}

    form = resumed_form({"steps": 4, "more_options": "batch_size=1; resume=2"}, jobs.get)

    expected = {"steps": 8, "system_instruction": "Say x=1", "vary": "seed=1,2", "device": "cpu", "batch_size": 1}
    assert read_form(form) == expected


def test_values_without_a_field_apply_until_they_are_overridden():
    saved = untouched(MANIFEST) | {"threshold": "0.5", "seed": 3, "top_k": 5, "dtype": "auto", "sandbox": "bubblewrap"}

    assert read_form(saved) == hidden_values(saved) == {"threshold": 0.5, "seed": 3, "top_k": 5}
    edited = saved | {"speed": "fastest", "steps": 8, "more_options": "seed= cache=prefix steps=4"}
    assert read_form(edited) == {"threshold": 0.9, "top_k": 5, "cache": "prefix", "steps": 4}
    assert hidden_values(edited) == {"top_k": 5}


@pytest.mark.parametrize(
    ("saved", "meaning"),
    [
        ({"limit": 1}, {}),
        ({"limit": "1"}, {}),
        ({"dataset_name": "quiz", IGNORE_DATASET: True}, {}),
        ({"limit": 0.15000000000000002}, {"limit": 0.15}),
        ({"num_fewshot": 0, "steps": "64", "top_k": " "}, {"num_fewshot": 0, "steps": 64}),
        ({"apply_chat_template": "False", "allow_code_execution": "False"}, {"apply_chat_template": False}),
        ({"apply_chat_template": "on", "remasking": "auto"}, {"apply_chat_template": True}),
        ({"tasks": '["piqa", "gsm8k"]'}, {"tasks": ("piqa", "gsm8k")}),
        ({"tasks": ["piqa"], "other_tasks": "sciq, boolq"}, {"tasks": ("piqa", "sciq", "boolq")}),
        ({"tasks": "", "other_tasks": "sciq", TYPED_TASKS: "boolq"}, {"tasks": ("sciq", "boolq")}),
        ({"dtype": "auto", "more_options": "threshold=off recipe=none"}, {"threshold": "off"}),
        ({"dtype": "float16", "more_options": "dtype=auto"}, {"dtype": "auto"}),
        ({"limit": 0.5, "more_options": "limit=1"}, {"limit": 1}),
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
    with pytest.raises(UserError, match=f"(?i){next(iter(saved)).replace('_', '.')}"):
        read_form(saved)


def test_what_the_builtin_plugin_ignored_for_llada_stays_ignored():
    saved, notes = keep_builtin_meaning(BUILTIN_TEMPLATE | {"temperature": 1, "num_fewshot": 3, "limit": 0}, "llada")

    assert set(BUILTIN_FIELDS) - set(saved) == {"temperature", "top_p", "limit"}
    assert len(notes) == 3


def test_a_builtin_template_saved_again_warns_that_zero_shots_means_none():
    edited = untouched(MANIFEST) | BUILTIN_TEMPLATE

    assert is_builtin_template(BUILTIN_TEMPLATE | {TYPED_TASKS: ""})
    assert not is_builtin_template(edited)
    assert "0 means none" in lost_builtin_meaning(edited)
    assert lost_builtin_meaning(untouched(MANIFEST) | {"num_fewshot": 0}) is None
