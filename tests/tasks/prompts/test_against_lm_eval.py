"""Our runs beside lm-eval's own `simple_evaluate`, on the same model."""

import math

import pytest
import yaml
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.tasks import TaskManager

from dllm_runner import DiffusionLM, UserError, evaluate
from dllm_runner.tasks.catalog.selection import select
from tests import tiny

DATA = tiny.TINY / "tasks"
SHUFFLER = """
import random

def shuffle(dataset):
    return dataset.map(lambda doc: {"thing": f"{doc['thing']} {random.random():.3f}"}, load_from_cache_file=False)
"""


def toy(name, file, **changes):
    config = yaml.safe_load((DATA / f"{name}.yaml").read_text())
    return config | {"dataset_kwargs": {"data_files": {"test": str(DATA / file)}}} | changes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    votes = [
        {"function": "regex", "regex_pattern": r"(\d+)"},
        {"function": "majority_vote"},
        {"function": "take_first"},
    ]
    text = toy("toy_add", "add.jsonl", doc_to_target=" The answer is {{answer}}.")
    text = {key: value for key, value in text.items() if key not in ("filter_list", "metric_list", "generation_kwargs")}
    configs = {
        "shots": toy("toy_add", "add.jsonl", num_fewshot=2, fewshot_split="test", gen_prefix="The answer"),
        "sampled": toy("toy_add", "add.jsonl", repeats=3, filter_list=[{"name": "vote", "filter": votes}])
        | {"generation_kwargs": {"until": ["\n"], "do_sample": True, "temperature": 5.0, "max_gen_toks": 8}},
        "colour": toy("toy_colour_word", "colour_word.jsonl", tag="words"),
        "place": toy("toy_place", "place.jsonl", fewshot_split="test"),
        "cloze": text | {"output_type": "loglikelihood"},
        "rolling": text | {"output_type": "loglikelihood_rolling", "doc_to_text": ""},
    }
    for name, config in configs.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config | {"task": name}))
    inline = toy("toy_colour", "colour.jsonl", task="inline")
    group = {"group": "both", "task": ["words", {"task": "place", "num_fewshot": 1}, inline]}
    (folder / "both.yaml").write_text(yaml.safe_dump(group | {"aggregate_metric_list": [{"metric": "acc"}]}))
    (folder / "shuffler.py").write_text(SHUFFLER)
    for name in ("shuffled", "shuffled_too"):
        config = yaml.safe_dump(toy("toy_colour_word", "colour_word.jsonl", task=name))
        (folder / f"{name}.yaml").write_text(config + "process_docs: !function shuffler.shuffle\n")
    return folder


def ours(folder, output, tasks, family="dream", **options):
    results = evaluate(tiny.model(family), tasks, output, include_path=folder, show_progress=False, mc_num=6, **options)
    samples = tiny.read_lines(output / "samples.jsonl")
    return results, {(sample["task"], sample["doc_id"]): sample for sample in samples}


@pytest.mark.parametrize(("family", "chat"), [("dream", False), ("bert", True)])
@pytest.mark.slow
def test_prompts_replies_and_scores_are_lm_evals_own(folder, tmp_path, monkeypatch, family, chat):
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")
    tasks = ["shots", "sampled", "both", "cloze", "rolling"]
    results, samples = ours(folder, tmp_path, tasks, family, limit=3, apply_chat_template=chat)
    reference = simple_evaluate(
        DiffusionLM(pretrained=tiny.model(family), mc_num=6, show_progress=False),
        tasks=tasks,
        task_manager=TaskManager(include_path=folder, include_defaults=False),
        limit=3,
        apply_chat_template=chat,
    )

    assert results["results"].keys() == reference["results"].keys()
    for task, scores in reference["results"].items():
        for key in (key for key in scores if "," in key):
            expected = "N/A" if scores[key] == "N/A" else pytest.approx(scores[key], rel=1e-3, abs=1e-6)
            assert results["results"][task][key] == expected, (task, key)
    for task, theirs in reference["samples"].items():
        for sample in theirs:
            replies = [reply[0] if isinstance(reply, tuple) else reply for each in sample["resps"] for reply in each]
            assert samples[task, sample["doc_id"]]["prompt"] == sample["arguments"][0][0]
            assert samples[task, sample["doc_id"]]["replies"] == pytest.approx(replies, abs=1e-3)
    assert any(len(set(samples["sampled", doc]["replies"])) > 1 for doc in range(3))
    assert results["bounds"]["rolling"]["word_perplexity"] == results["bounds"]["cloze"]["perplexity"] == "upper bound"


@pytest.mark.slow
def test_a_prompt_does_not_depend_on_what_else_runs(folder, tmp_path):
    options = {"max_new_tokens": 1}
    _, full = ours(folder, tmp_path / "full", ["shots", "shuffled_too", "shuffled"], **options)
    _, few = ours(folder, tmp_path / "few", ["shuffled", "shots"], max_samples=4, seed=3, **options)
    _, more = ours(folder, tmp_path / "more", ["shots"], max_samples=6, seed=3, **options)

    assert all(sample["prompt"] == full[key]["prompt"] for key, sample in few.items())
    chosen = {key for key in few if key[0] == "shots"}
    assert len(chosen) == 4
    assert chosen != {("shots", doc) for doc in range(4)}
    assert chosen < more.keys()


@pytest.mark.parametrize(("limit", "count"), [(1, 1), ("1", 1), (1.0, 12), ("1.0", 12), (0.3, 4), (50, 12)])
def test_limit(limit, count):
    results = evaluate(tiny.model("llada"), tiny.task("toy_colour_word"), limit=limit, show_progress=False)
    assert (results["n-samples"]["toy_colour_word"]["effective"], results["partial"]) == (count, count < 12)


def test_globs_tags_and_overlaps_run_each_task_once(folder, tmp_path):
    results, _ = ours(folder, tmp_path, ["shuffled*", "words", "colour"], limit=1)
    assert list(results["n-samples"]) == ["shuffled", "shuffled_too", "colour"]


def test_cut_prompts_are_counted(folder, tmp_path):
    results, _ = ours(folder, tmp_path, ["shots"], limit=2, max_length=20, max_new_tokens=4)
    assert results["counts"]["shots"]["truncated_prompts"] == 2
    assert any("were cut to fit" in warning for warning in results["warnings"])


@pytest.mark.slow
def test_builtin_tasks_on_real_data(shared, tmp_path):
    tasks = ["arc_easy", "mmlu_anatomy", "lambada_openai", "gsm8k", "winogrande"]
    options = {"data_dir": shared / "datasets", "limit": 2, "max_new_tokens": 4, "primary_metric": "acc_norm"}
    results, samples = ours([], tmp_path, tasks, "bert", **options)

    assert results["status"] == "complete"
    assert results["primary_metrics"]["arc_easy"] == "acc_norm,none"
    assert results["settings"]["gsm8k"]["num_fewshot"] == samples["gsm8k", 0]["prompt"].count("Question:") - 1 == 5
    assert len(set(samples["mmlu_anatomy", 0]["replies"])) == 4
    assert len(samples["winogrande", 0]["contexts"]) == 2
    assert math.isfinite(results["results"]["lambada_openai"]["perplexity,none"])
    answers = [line for line in tiny.read_lines(tmp_path / "journal.jsonl") if "answer" in line]
    assert {line["task"] for line in answers if line["answer"].get("is_greedy") is not None} == {"lambada_openai"}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_lm_knows_a_rendered_prompt_when_it_sees_one(family):
    cases = [case for case in tiny.cases("generation", family, False) if case["settings"]["steps"] == 32][:1]
    cases += [case for case in tiny.cases("generation", family, False) if case["chat"] != cases[0]["chat"]][:1]
    requests = [Instance("generate_until", {}, (case["prompt"], case["settings"]), 0) for case in cases]

    assert DiffusionLM(tiny.model(family), show_progress=False).generate_until(requests) == [c["reply"] for c in cases]


def test_the_lm_refuses_options_that_it_would_ignore():
    with pytest.raises(UserError, match="num_fewshot is an option of a run"):
        DiffusionLM(tiny.model("llada"), num_fewshot=2)


def test_an_edit_to_a_tasks_code_takes_effect(tmp_path):
    config = yaml.safe_dump(toy("toy_colour_word", "colour_word.jsonl", task="edited"))
    (tmp_path / "edited.yaml").write_text(config + "process_docs: !function renaming.process\n")
    for thing in ("owl", "rabbit"):
        code = (
            f"def rename(doc):\n    return {{'thing': '{thing}'}}\n\ndef process(docs):\n    return docs.map(rename)\n"
        )
        (tmp_path / "renaming.py").write_text(code)

        _, samples = ours(tmp_path, tmp_path / thing, ["edited"], limit=1)
        assert thing in samples["edited", 0]["prompt"]


def test_files_near_a_group_file_replace_no_other_task(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "group.yaml").write_text("group: mine\ntask: [arc_easy]\n")
    for path, name in [("old/stray.yaml", "arc_easy"), ("stray.yaml", "piqa")]:
        (tmp_path / path).write_text(yaml.safe_dump(toy("toy_place", "place.jsonl", task=name)))

    tasks = select([str(tmp_path / "group.yaml"), "piqa"]).tasks
    assert [selected.path.name for selected in tasks.values()] == ["arc_easy.yaml", "piqa.yaml"]


def test_a_blank_choice_does_not_win_by_default(tmp_path):
    choices = "{{[' red', ' blue', '' if thing == 'dog' else ' pink']}}"  # lm-eval refuses one in the first document.
    config = toy("toy_colour_word", "colour_word.jsonl", task="blank", doc_to_choice=choices)
    (tmp_path / "blank.yaml").write_text(yaml.safe_dump(config | {"target_delimiter": ""}))

    results, samples = ours(tmp_path, tmp_path / "run", ["blank"], limit=2)
    assert samples["blank", 1]["extracted"] == {"none": 1}
    assert any("blank answer" in warning for warning in results["warnings"])


def test_a_group_that_cannot_be_totalled_keeps_its_tasks_scores(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("lm_eval.api.group.Group.aggregate", lambda *_: 1 / 0)

    results, _ = ours(folder, tmp_path, ["both"], limit=1)
    assert (results["status"], list(results["failures"]), len(results["results"])) == ("failed", ["both"], 3)
