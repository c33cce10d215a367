"""What the bare command chooses."""

import json
import shutil
import threading

import pytest
import yaml

from dllm_runner import DiffusionLM, evaluate, generate
from dllm_runner.cli.main import main
from dllm_runner.errors import UserError
from dllm_runner.options import Options
from dllm_runner.run.log import RunLog
from dllm_runner.run.plan import make_plan
from tests import tiny

ADD, ADD_CHAT = tiny.task("toy_add"), tiny.task("toy_add_chat")
CHAT = [("system", "One word."), ("user", "My boat is Wren."), ("assistant", "Noted."), ("user", "Its name?")]


@pytest.fixture
def named(tmp_path):
    return lambda family, name: str(shutil.copytree(tiny.model(family), tmp_path / name))


@pytest.fixture
def table(tmp_path):
    def write(*rows):
        (tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, rows or [{"question": "Why?", "answer": "So"}])))
        return str(tmp_path / "mine.jsonl")

    return write


def prepare(model, task, **options):
    log = RunLog([], fail_on_error=True)
    return make_plan(
        Options.parse({"model": model, "tasks": task, "limit": 1} | options), log, threading.Event()
    ).tasks[0]


def prompt(task):
    return task.documents[0].instances[0].args[0]


def messages(turns):
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def test_the_bare_command_asks_a_chat_model_as_one_and_says_so(named, tmp_path, capsys):
    model, folder = named("llada", "LLaDA-8B-Instruct"), tmp_path / "run"
    assert main(["run", "--model", model, "--tasks", ADD_CHAT, "--limit", "4", "--output", str(folder)]) == 0
    results = json.loads((folder / "results.json").read_text())
    assert (results["results"]["toy_add_chat"]["exact_match,number"], results["warnings"]) == (1, [])
    origins = results["origins"]["toy_add_chat"]
    assert [origins[name] for name in ("limit", "max_new_tokens", "top_p")] == ["user", "task", "default"]
    line = "Chosen for toy_add_chat: the chat template on, since the task is made for chat; replies of up to 32 tokens"
    assert line in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "task", "expected", "reason"),
    [
        ("x-Instruct", "gsm8k", True, "instruct"),
        ("x-Instruct", "humaneval", True, "instruct"),
        ("x-Instruct", "humaneval_fim", False, "gap"),
        ("x", "humaneval_instruct", True, "made for chat"),
        ("x-Base", "humaneval_instruct", False, "base"),
        ("x", "gsm8k", False, "could not tell"),
    ],
)
def test_the_first_evidence_decides_the_template(bubblewrap, data_dir, named, name, task, expected, reason):
    prepared = prepare(named("llada", name), task, data_dir=data_dir, allow_code_execution=True, num_fewshot=0)
    assert prepared.settings["apply_chat_template"] is ("<|start_header_id|>" in prompt(prepared)) is expected
    assert reason in prepared.reasons["apply_chat_template"]


@pytest.mark.parametrize(
    "changes",
    [
        {"output_type": "loglikelihood_rolling", "metric_list": None},
        {"output_type": "loglikelihood", "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}]},
        {"doc_to_text": "<|start_header_id|>user<|end_header_id|>{{question}}"},
    ],
)
def test_running_text_and_marked_up_prompts_get_no_template(named, tmp_path, changes):
    task = tiny.changed_task(tmp_path, "toy_add", filter_list=None, **changes)
    assert prepare(named("llada", "x-Instruct"), task).settings["apply_chat_template"] is False


def test_generate_chooses_too_and_diffusion_lm_does_not(named):
    model = named("llada", "x-Instruct")
    options = {"max_new_tokens": 16, "show_progress": False}
    assert generate(model, "What is 2 + 3?", **options) == generate(
        tiny.model("llada"), "What is 2 + 3?", apply_chat_template=True, **options
    )
    assert DiffusionLM(model).options.apply_chat_template is None


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("x-Instruct", {}, 0.1),
        ("x-Instruct", {"temperature": 0}, 0),
        ("x-Instruct", {"temperature": "off"}, 0),
        ("x-Instruct", {"recipe": "llada-8b-instruct"}, 0),
        ("x-Base", {}, 0),
    ],
)
def test_dream_chat_is_warm_also_on_a_greedy_task(named, tmp_path, name, options, expected):
    task = tiny.changed_task(tmp_path, "toy_add", generation_kwargs={"until": ["."], "do_sample": False})
    assert prepare(named("dream", name), task, **options).settings["temperature"] == expected


@pytest.mark.parametrize(
    ("family", "options", "length", "until"),
    [
        ("llada", {}, 32, ["\n"]),
        ("llada", {"apply_chat_template": True}, 256, []),
        ("llada", {"apply_chat_template": True, "max_new_tokens": "off", "until": "off"}, 32, ["\n"]),
        ("sdar", {}, 1024, []),
        ("sdar", {"enable_thinking": True}, 2048, []),
        ("sdar", {"steps": 128}, 256, []),
    ],
)
def test_a_reply_to_a_table_has_room(table, family, options, length, until):
    settings = prepare(tiny.model(family), table(), **options).settings
    assert (settings["max_new_tokens"], settings["until"]) == (length, until)


def test_a_reply_gets_what_a_short_context_leaves_whatever_the_limit(table):
    task = table({"question": "Why?", "answer": "So"}, {"question": "Why so? " * 8, "answer": "So"})
    first, whole = (
        prepare(tiny.model("bert"), task, apply_chat_template=True, max_length=200, limit=n) for n in (1, 2)
    )
    assert first.settings == whole.settings
    assert max(request.length for document in whole.documents for request in document.requests.values()) == 200
    assert not any(document.truncated for document in whole.documents)


@pytest.mark.parametrize(
    ("family", "named_length", "expected"),
    [("llada", None, 256), ("sdar", None, 1024), ("sdar", 64, 64), ("llada", 32768, 1024), ("sdar", 32768, 2048)],
)
def test_unused_length_is_given_where_it_is_free(tmp_path, family, named_length, expected):
    arguments = {"until": ["."]} | ({"max_gen_toks": named_length} if named_length else {})
    prepared = prepare(tiny.model(family), tiny.changed_task(tmp_path, "toy_add", generation_kwargs=arguments))
    assert (prepared.settings["max_new_tokens"], prepared.warnings) == (expected, [])


@pytest.mark.parametrize(
    ("opening", "closing"), [("<think>\n", "</think>"), ("[THINK]", "[/THINK]"), ("<my_thoughts>", "</my_thoughts>")]
)
def test_a_template_that_opens_thinking_says_what_ends_it(tmp_path, opening, closing):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[-1].content }}" + opening)
    prepared = prepare(tiny.model("llada"), ADD, chat_template=template)
    (request,) = prepared.documents[0].requests.values()
    assert (prepared.settings["think_end_token"], request.stops) == (closing, ())


@pytest.mark.parametrize("change", [{"gen_prefix": "<think>"}, {"doc_to_text": "{{question}}\n<think>\n"}])
def test_so_does_a_task_that_opens_it(tmp_path, change):
    prepared = prepare(tiny.model("llada"), tiny.changed_task(tmp_path, "toy_add", **change))
    assert prepared.settings["think_end_token"] == "</think>"


def test_a_chat_file_keeps_its_roles_also_in_examples(table):
    task = table(messages([*CHAT, ("assistant", "Wren")]), messages([("user", "Hi"), ("assistant", "Ho")]))
    rendered = [
        f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in (*CHAT, ("user", "Hi"), ("assistant", "Ho"))
    ]
    prepared = prepare(tiny.model("dream"), task)
    assert (prompt(prepared), prepared.warnings) == ("".join(rendered[:4]) + "<|im_start|>assistant\n", [])
    with_example = "".join([rendered[0], *rendered[4:], *rendered[1:4]])
    assert prompt(prepare(tiny.model("dream"), task, num_fewshot=1)).startswith(with_example)
    assert prompt(prepare(tiny.model("dream"), task, apply_chat_template=False)).startswith("Q: One word.\n\nMy boat")


def test_a_system_column_is_a_system_turn(table):
    task = table({"System": "One word.", "question": "Why?", "answer": "So"}, {"question": "How?", "answer": "So"})
    prepared = prepare(tiny.model("dream"), task, system_instruction="Be kind.", limit=2)
    first, second = (document.instances[0].args[0] for document in prepared.documents)
    assert first.startswith("<|im_start|>system\nBe kind.\n\nOne word.<|im_end|>\n<|im_start|>user\nWhy?<")
    assert second.startswith("<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\nHow?<")
    assert prepared.warnings == []


@pytest.mark.parametrize(
    "style", [{"apply_chat_template": False}, {}, {"fewshot_as_multiturn": False}], ids=["plain", "turns", "one turn"]
)
@pytest.mark.parametrize("task", ["toy_add", "toy_colour"])
def test_a_long_prompt_loses_its_first_examples_whole(task, style):
    options = {"system_instruction": "Be brief. ", "max_new_tokens": 8, "num_fewshot": 6, **style}
    whole = prepare(tiny.model("sdar"), tiny.task(task), **options)
    longest = max(request.length for request in whole.documents[0].requests.values())
    short = prepare(tiny.model("sdar"), tiny.task(task), max_length=longest - 1, **options)

    start, end = prompt(whole).index("Q:"), prompt(whole).index("Q:", prompt(whole).index("Q:") + 1)
    assert {instance.args[0] for instance in short.documents[0].instances} == {
        prompt(whole)[:start] + prompt(whole)[end:]
    }
    assert short.documents[0].truncated


def test_then_it_loses_earlier_turns_and_the_start_of_the_text_but_no_marker(table, tmp_path):
    task = table(messages([*CHAT[:3], ("user", "The hall is wide. " * 40 + "Its name?"), ("assistant", "Wren")]))
    options = {"max_length": 100, "max_new_tokens": 8, "show_progress": False}
    results = evaluate(tiny.model("sdar"), task, tmp_path / "run", **options)
    (sample,) = tiny.read_lines(tmp_path / "run/samples.jsonl")
    assert sample["prompt"].startswith("<|im_start|>system\nOne word.<|im_end|>\n<|im_start|>user\n")
    assert sample["prompt"].endswith("is wide. Its name?<|im_end|>\n<|im_start|>assistant\n")
    assert "Noted" not in sample["prompt"]
    assert results["counts"]["mine"]["truncated_prompts"] == 1

    assert main(["score", str(tmp_path / "run"), "--output", str(tmp_path / "again")]) == 0
    again = json.loads((tmp_path / "again/results.json").read_text())
    assert (again["warnings"], again["counts"], again["origins"]) == ([], results["counts"], results["origins"])
    with pytest.raises(UserError, match="no room for the question"):
        prepare(tiny.model("sdar"), task, system_instruction="Be kind. " * 40, **options)


@pytest.mark.parametrize(
    ("options", "is_refused"),
    [
        ({}, True),
        ({"temperature": 0.5, "top_k": 1}, True),
        ({"sampler": "klass"}, True),
        ({"temperature": 0.5}, False),
        ({"remasking": "random"}, False),
    ],
)
def test_repeats_that_would_all_be_equal_are_refused(options, is_refused):
    if is_refused:
        with pytest.raises(UserError, match="4 samples are all the same"):
            prepare(tiny.model("llada"), ADD, repeats=4, **options)
    else:
        assert len(prepare(tiny.model("llada"), ADD, repeats=4, **options).documents[0].requests) == 4


def test_a_dry_run_needs_no_consent(bubblewrap, data_dir, capsys):
    words = ["run", "--model", tiny.model("sdar"), "--tasks", "humaneval", "--data-dir", str(data_dir), "--limit", "1"]
    assert main([*words, "--max-new-tokens", "8", "--dry-run"]) == 0
    assert "will need --allow-code-execution" in capsys.readouterr().out
    assert main(words) == 2


def test_a_runs_recipe_holds_what_was_chosen_and_repeats_it_under_any_name(named, table, tmp_path):
    first = evaluate(named("dream", "x-Instruct"), table(), tmp_path / "run", steps=8, show_progress=False)
    written = yaml.safe_load((tmp_path / "run/recipe.yaml").read_text())["options"]
    assert written.items() >= {"apply_chat_template": True, "temperature": 0.1, "max_new_tokens": 256}.items()
    again = evaluate(named("dream", "x-Base"), recipe=tmp_path / "run/recipe.yaml", show_progress=False)
    assert (again["settings"], again["warnings"]) == (first["settings"], first["warnings"])
    assert again["recipe"]["scores"]["mine"]["deviations"] == []


@pytest.mark.slow
def test_a_base_gets_its_adaptors_prompts_in_a_sweep_and_a_curve(named, tmp_path):
    adaptor = shutil.copytree(tiny.adaptor("llada"), tmp_path / "training/checkpoint-1")
    (adaptor / "chat_template.jinja").write_text("Mine: {{ messages[0].content }}")
    words = ["--model", named("llada", "x-Base"), "--tasks", ADD, "--limit", "1", "--max-new-tokens", "4"]
    assert main(["sweep", *words, "--vary", f"adaptor=none,{adaptor}", "--output", str(tmp_path / "out/sweep")]) == 0
    assert main(["curve", str(adaptor.parent), *words, "--output", str(tmp_path / "out/curve")]) == 0
    prompts = [tiny.read_lines(file)[0]["prompt"] for file in tmp_path.glob("out/*/*/samples.jsonl")]
    assert prompts == ["Mine: Q: What is 2 + 3?\nA:"] * 4
