import shutil
from pathlib import Path

import pytest
import yaml

from dllm_runner import UserError, evaluate, events
from dllm_runner.cli.main import main
from dllm_runner.options import Options
from dllm_runner.options.recipes.reading import load_recipe, recipe_names, recipes_for
from dllm_runner.results import Results
from dllm_runner.run.recipe_layers import apply_recipe
from dllm_runner.tasks.catalog.selection import select
from tests import tiny

RECIPE = f"""
source: a paper
measured_on: {{dtype: float32}}
options:
  model: {tiny.model("llada")}
  include_path: {tiny.TINY / "tasks"}
  limit: 6
  seed: 3
  max_new_tokens: 16
tasks:
  toy_add: {{steps: 4, primary_metric: exact_match, published: 90}}
  toy_colour: {{mc_num: 15, primary_metric: acc, published: 20, deviations: [Their prompts differ.]}}
"""


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "paper.yaml").write_text(RECIPE)
    return tmp_path / "paper.yaml"


def run(**options):
    return evaluate(show_progress=False, **options)


def deviations(results):
    return {task: entry["deviations"] for task, entry in results["recipe"]["scores"].items()}


def test_a_recipe_runs_its_whole_table_and_weighs_each_gap(recipe, capsys):
    results = evaluate(recipe=recipe, cache="none", cfg_scale=0)  # Spelling out a default changes nothing.
    settings = results["settings"]
    assert (settings["toy_add"]["max_new_tokens"], settings["toy_add"]["steps"]) == (16, 4)
    assert (settings["toy_colour"]["mc_num"], settings["toy_colour"]["seed"]) == (15, 3)
    add, colour = results["recipe"]["scores"].values()
    assert (add["published"], add["within_noise"], add["source"]) == (0.9, True, "a paper")
    assert (colour["gap"], colour["within_noise"]) == (0.8, False)
    assert deviations(results) == {"toy_add": [], "toy_colour": ["Their prompts differ."]}
    assert "toy_colour acc: 100.0% against the published 20.0% (+80.0, beyond noise)" in capsys.readouterr().out


@pytest.mark.slow
def test_the_user_beats_the_recipe_and_every_deviation_is_listed(recipe):
    changes = {"steps": 8, "seed": 0, "threshold": 0.9, "num_fewshot": 1, "limit": 2, "dtype": "bfloat16"}
    results = run(recipe=recipe, model=tiny.model("dream"), tasks="toy_add,toy_place", **changes)
    assert sorted(deviations(results)["toy_add"]) == [
        "A partial run: 2 of 100 documents.",
        f"Another checkpoint: the model is {tiny.model('dream')}, not {tiny.model('llada')}.",
        "dtype is bfloat16, not float32.",
        "num_fewshot is 1, not the task's own.",
        "seed is 0, not 3.",
        "steps is 8, not 4.",
        "threshold is 0.9, not off.",
    ]
    assert any("no entry for toy_place" in warning for warning in results["warnings"])


def test_changing_an_included_recipes_options_is_a_deviation_from_its_scores(recipe):
    mine = recipe.with_name("mine.yaml")
    mine.write_text("include: paper.yaml\noptions: {max_new_tokens: 32}")
    assert "max_new_tokens is 32, not 16." in deviations(run(recipe=mine, tasks="toy_add"))["toy_add"]


@pytest.mark.slow
def test_every_run_writes_the_recipe_that_repeats_it(recipe, tmp_path, monkeypatch):
    shutil.copytree(tiny.model("dream"), tmp_path / "model")
    (tmp_path / "both.yaml").write_text(
        "group: both\ntask: [toy_colour, toy_place]\naggregate_metric_list: [{metric: acc}]"
    )
    monkeypatch.chdir(tmp_path)
    first = run(recipe=recipe, model="model", tasks="both.yaml,toy_add", output="a", temperature=3, max_samples=3)
    monkeypatch.chdir(tmp_path / "a")
    second = run(recipe="recipe.yaml", output="../b")
    assert (tmp_path / "a/samples.jsonl").read_text() == (tmp_path / "b/samples.jsonl").read_text()
    assert second["settings"] == first["settings"]
    assert deviations(second) == {"both": [], "toy_add": []}
    assert [entry["gap"] for entry in second["recipe"]["scores"].values()] == [0, 0]

    with (tmp_path / "model/config.json").open("a") as config:
        config.write("\n")
    (changed,) = deviations(run(recipe="recipe.yaml", tasks="toy_add"))["toy_add"]
    assert "has changed since the recipe was written" in changed


def test_a_recipes_adaptor_goes_only_with_its_model(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("options: {model: org/base, adaptor: org/lora}")
    assert apply_recipe(Options(recipe=path)).options.adaptor == "org/lora"
    assert apply_recipe(Options(recipe=path, model="org/base")).options.adaptor is None


def test_the_users_choice_of_documents_replaces_both_of_the_recipes(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("options: {limit: 6, max_samples: 4}")
    for given, expected in [({}, (6, 4)), ({"max_samples": 50}, (None, 50)), ({"limit": 50}, (50, None))]:
        options = apply_recipe(Options(recipe=path, **given)).options
        assert (options.limit, options.max_samples) == expected


def test_a_recipes_value_can_be_unset_and_stays_so_in_the_runs_own_recipe(recipe, tmp_path):
    task = tiny.changed_task(tmp_path, "toy_add", generation_kwargs={"max_gen_toks": 8, "threshold": 0.5})
    general = f"model: {tiny.model('llada')}, adaptor: {tiny.adaptor('llada')}, dtype: bfloat16, until: [is], limit: 1"
    entry = "threshold: 0.9, num_fewshot: 2, primary_metric: exact_match, published: 50"
    recipe.write_text(f"options: {{{general}}}\ntasks: {{{task}: {{{entry}}}}}")
    flags = ["--dtype=auto", "--threshold=off", "--adaptor=none", "--until=off", "--num-fewshot=off", "--device=cpu"]
    assert main(["run", "--recipe", str(recipe), "--output", str(tmp_path / "a"), *flags]) == 0
    first, again = Results.load(tmp_path / "a").to_json(), run(recipe=tmp_path / "a/recipe.yaml", device="cpu")
    for results in (first, again):
        settings = results["settings"]["toy_add"]
        assert (results["model"]["dtype"], results["adaptor"]) == ("float32", None)
        assert (settings["threshold"], settings["num_fewshot"], "is" in settings["until"]) == (None, 0, False)
    assert {"threshold is off, not 0.9.", "num_fewshot is the task's own, not 2."} <= set(deviations(first)["toy_add"])
    assert deviations(again) == {"toy_add": []}


def test_off_in_python_and_in_a_recipe_that_includes_another(recipe):
    def options(**given):
        applied = apply_recipe(Options.parse({"tasks": "toy_add", **given}))
        return applied.options_for(select(["toy_add"], applied.options.include_path).tasks["toy_add"])

    mine = recipe.with_name("mine.yaml")
    mine.write_text("include: paper.yaml\noptions: {limit: off}\ntasks: {toy_add: {max_new_tokens: off}}")
    assert (options(recipe=mine).limit, options(recipe=mine).max_new_tokens) == (None, None)
    assert options(recipe=mine, max_new_tokens=8).max_new_tokens == 8
    assert (options(recipe=recipe, steps=None).steps, options(recipe=recipe, steps="off").steps) == (4, None)


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("task_version: 2", None),
        ("task_version: 1", "measured with version 1 of the task, and this is 2"),
        ("measured_with: their scorer", "measured with their scorer"),
    ],
)
def test_a_gap_to_another_version_is_never_called_noise(recipe, tmp_path, key, said):
    task = tiny.changed_task(tmp_path, "toy_colour", metadata={"version": 2.0})
    recipe.write_text(f"tasks: {{{task}: {{primary_metric: acc, published: 90, {key}}}}}")
    results = run(recipe=recipe, model=tiny.model("llada"), limit=3, output=tmp_path / "run")
    score = results["recipe"]["scores"]["toy_colour"]
    assert (score["other_version"], score["within_noise"]) == (said, None if said else True)
    assert load_recipe(str(tmp_path / "run/recipe.yaml")).entries["toy_colour"].task_version == 2


def test_dreams_scores_name_the_versions_of_their_tasks():
    versions = {name: entry.task_version for name, entry in load_recipe("dream-7b-base").entries.items()}
    assert versions.items() >= {"minerva_math": 2, "bbh": 3, "gpqa_main_n_shot": 2, "race": 2}.items()


def test_scoring_writes_a_recipe_that_serves_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tiny.TINY)
    model = Path(tiny.model("llada")).relative_to(tiny.TINY)
    first = run(model=model, tasks="tasks/toy_add.yaml", limit=2, steps=8, output=tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    Path("replies.jsonl").write_text('{"doc_id": 0, "reply": "The answer is 5"}')
    assert main(["score", "run", "--output", "scored"]) == 0
    again = run(recipe="scored/recipe.yaml")
    assert (again["settings"], deviations(again)) == (first["settings"], {"toy_add": []})
    assert main(["score", "--task", tiny.task("toy_add"), "--replies", "replies.jsonl", "--output", "given"]) == 0
    given = load_recipe("given/recipe.yaml")
    assert (given.options, given.entries["toy_add"].published) == ({"tasks": (tiny.task("toy_add"),)}, 100)


def test_a_recipe_of_general_options_alone_gets_no_warning(recipe):
    recipe.write_text(RECIPE.partition("\ntasks:")[0])
    assert run(recipe=recipe, tasks="toy_colour", limit=1)["warnings"] == []


def test_a_metric_that_the_task_lacks_is_refused_before_the_run(recipe):
    recipe.write_text(RECIPE.replace("primary_metric: acc,", "primary_metric: acc_norm,"))
    with pytest.raises(UserError, match="toy_colour lacks the recipe's metric 'acc_norm'"):
        run(recipe=recipe)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tasks: {gsm8k: {stepz: 4}}", "unknown key 'stepz'. Did you mean 'steps'"),
        ("tasks: {gsm8k: {steps: many}}", "under gsm8k, steps must be a whole number"),
        ("tasks: {gsm8k: {limit: 4}}", "gsm8k cannot set limit. Give it under `options`"),
        ("tasks: {gsm8k: {published: 70}}", "primary_metric"),
        ("tasks: {gsm8k: {published: 70%}}", "published must be a number"),
        ("tasks:\n  gsm8k: {}\n  gsm8k: {}", "line 3 repeats gsm8k"),
        ("options: {allow_code_execution: true}", "with the command, not in a recipe"),
        ("include: bad.yaml", "includes itself"),
        ("tasks: [gsm8k]", "tasks must be lines of `name: value`"),
        ("tasks: {", "line 2"),
        ("# Nothing yet.", "the file is empty"),
    ],
)
def test_a_faulty_recipe_is_refused_with_its_name_and_the_cause(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=f"bad.yaml: .*{message}"):
        load_recipe(str(tmp_path / "bad.yaml"))


@pytest.mark.parametrize("name", recipe_names())
def test_each_shipped_entry_has_a_task_a_source_and_a_published_score(name):
    entries = load_recipe(name).entries
    selection = select(list(entries))
    assert entries.keys() <= selection.tasks.keys() | selection.groups.keys()
    assert all("https://" in entry.publication.source for entry in entries.values())
    unscored = [task for task, entry in entries.items() if entry.published is None]
    assert unscored == (["ifeval"] if name == "llada-8b-instruct" else [])


@pytest.mark.parametrize(
    ("name", "task", "expected"),
    [
        ("llada-8b-base", "mmlu_anatomy", {"num_fewshot": 5, "mc_num": 1}),
        ("llada-8b-base", "mmlu_pro_law", {"num_fewshot": None, "mc_num": 128}),
        ("llada-8b-base-cfg", "truthfulqa_mc2", {"cfg_scale": 2}),
        ("llada-8b-base-cfg", "gsm8k", {"cfg_scale": 0, "block_length": 1024}),
        ("llada-8b-base-256", "gsm8k", {"max_new_tokens": 256, "block_length": 256}),
        ("dream-7b-instruct", "gsm8k_cot", {"temperature": 0.1, "top_p": 0.9, "fewshot_as_multiturn": False}),
    ],
)
def test_a_task_gets_its_authors_settings(name, task, expected):
    options = apply_recipe(Options(recipe=name, tasks=task)).options_for(select([task]).tasks[task])
    assert {option: getattr(options, option) for option in expected} == expected


def test_a_known_checkpoint_suggests_its_recipes(tmp_path):
    assert recipes_for("/hub/models--Dream-org--Dream-v0-Base-7B/snapshots/1a2b") == [
        "dream-7b-base",
        "dream-7b-planning",
    ]
    assert recipes_for("GSAI-ML/LLaDA-8B-Instruct") == ["llada-8b-instruct", "llada-8b-instruct-blocks"]
    assert recipes_for("me/LLaDA-1.5-tuned") == []
    (tmp_path / "LLaDA-1.5").symlink_to(tiny.model("llada"))
    heard = []
    run(model=tmp_path / "LLaDA-1.5", tasks=tiny.task("toy_colour_word"), limit=1, listeners=[heard.append])
    assert any("--recipe llada-1.5" in event.text for event in heard if isinstance(event, events.Note))


def test_the_command_lists_recipes_and_prints_one(capsys):
    assert main(["recipes"]) == 0
    listing = capsys.readouterr().out
    assert all(name in listing for name in (*recipe_names(), "quick"))
    assert main(["recipes", "llada-1.5"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["options"]["model"] == "GSAI-ML/LLaDA-1.5"
    assert main(["recipes", "llada-15"]) == 2
    assert "Did you mean 'llada-1.5'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("recipe", "asked", "run"),
    [
        ("llada-8b-instruct", "gsm8k,mmlu,humaneval", "gsm8k_cot,mmlu_letter,humaneval_chat"),
        (
            "llada-8b-instruct",
            "arc_challenge,mbpp,gpqa",
            "arc_challenge_letter,mbpp_instruct,gpqa_diamond_generative_n_shot",
        ),
        ("llada-8b-instruct", "mmlu_pro,humaneval_instruct,piqa", "mmlu_pro,humaneval_instruct,piqa"),
        ("llada2.0-mini", "mbpp,mbpp_plus", "mbpp_instruct,mbpp_plus_instruct"),
        ("d1", "gsm8k,math500", "d1_gsm8k,d1_math500"),
        ("llada-8b-base", "gsm8k,mmlu", "gsm8k,mmlu"),
    ],
)
def test_a_benchmark_runs_in_the_recipes_form(recipe, asked, run):
    assert ",".join(apply_recipe(Options(recipe=recipe, tasks=asked)).options.tasks) == run


def test_and_the_run_says_so(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("tasks: {toy_add_chat: {max_new_tokens: 4}}")
    words = ["--recipe", str(tmp_path / "mine.yaml"), "--tasks", "toy_add", "--include-path", str(tiny.TINY / "tasks")]
    assert main(["run", "--model", tiny.model("llada"), *words, "--limit", "1", "--output", str(tmp_path / "run")]) == 0
    assert "toy_add as toy_add_chat" in capsys.readouterr().out
