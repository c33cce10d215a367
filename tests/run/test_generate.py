import random
import re

import pytest
import transformers

from dllm_runner import DiffusionLM, UserError, evaluate, generate
from dllm_runner.cli.main import main
from dllm_runner.models.loading import Loader
from dllm_runner.options import Options
from dllm_runner.run.generate import open_for_generating, requests_for_prompts
from tests import tiny
from tests.engine.backends.conftest import autoregressive, server  # noqa: F401
from tests.engine.backends.stand_in_server import refusal, reply


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "folder", "limit": 2}, "no use for limit, output"),
        ({"repeats": 4}, "4 replies would all be the same"),
        ({"mc_num": 4}, "no use for mc_num"),
        ({"history_csv": "all.csv"}, "no use for history_csv"),
        ({"num_fewshot": 2}, "num_fewshot only for a task's document"),
        ({"tasks": "gsm8k"}, "call evaluate"),
        ({"t_max": 0.5}, "t_max has no effect on llada"),
        ({"device": "cpu,cpu"}, "one replica"),
        ({"backend_args": "a=1"}, "no backend to take it"),
        ({"tokenizer": object()}, "goes with a live model"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(options, message, monkeypatch):
    monkeypatch.setattr(Loader, "load", lambda *_: pytest.fail("weights were loaded"))
    with pytest.raises(UserError, match=message):
        generate(tiny.model("llada"), "Hello", **options)


@pytest.mark.slow
def test_an_autoregressive_model_replies_as_in_a_run(autoregressive, tmp_path, capsys):  # noqa: F811
    options = {"max_new_tokens": 4, "device": "cpu", "until": "nothing"}
    evaluate(autoregressive, tiny.task("toy_add"), tmp_path, limit=1, show_progress=False, **options)
    (sample,) = tiny.read_lines(tmp_path / "samples.jsonl")

    assert generate(autoregressive, sample["prompt"], **options) == sample["replies"]
    assert main(["generate", "--model", autoregressive, "Hello", "--html", str(tmp_path / "replay.html")]) == 2
    assert "no canvas to replay" in capsys.readouterr().err
    with pytest.raises(UserError, match="autoregressive or served"):
        DiffusionLM(autoregressive)


def test_a_served_model_replies_or_says_why_not(server):  # noqa: F811
    server.respond = lambda body: refusal("Too long") if body["messages"][0]["content"] == "Bad" else reply("Hi")
    assert generate(server.url, ["A", "B"], apply_chat_template=True) == ["Hi", "Hi"]
    with pytest.raises(UserError, match=r"refused prompt 1: .*Too long"):
        generate(server.url, ["A", "Bad"], apply_chat_template=True)


HOT = {"temperature": 5, "max_new_tokens": 8, "device": "cpu"}
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 2 + 3?"}]


def test_each_call_draws_afresh_unless_it_has_a_seed():
    llada, state = tiny.model("llada"), random.getstate()
    assert generate(llada, "Hello", **HOT) != generate(llada, "Hello", **HOT)
    assert random.getstate() == state
    assert generate(llada, "Hello", seed=0, **HOT) == generate(llada, "Hello", seed=0, **HOT)


def test_repeats_are_distinct_and_grouped_by_prompt():
    llada = tiny.model("llada")
    replies = generate(llada, ["Hello", "Bye", "Hello"], repeats=2, seed=1, **HOT)
    assert len(set(replies)) == 6
    assert replies[2:4] == generate(llada, "Bye", repeats=2, seed=1, **HOT)


def test_the_command_prints_every_repeat_and_the_seed_that_gives_them_again(capsys):
    words = [
        "generate",
        "--model",
        tiny.model("llada"),
        "Hello",
        "--temperature=5",
        "--max-new-tokens=8",
        "--repeats=2",
    ]
    assert main(words) == 0
    first = capsys.readouterr()
    assert len(set(first.out.strip("\n").split("\n\n---\n\n"))) == 2
    assert main([*words, *re.search(r"--seed \d+", first.err)[0].split()]) == 0
    again = capsys.readouterr()
    assert (again.out, "--seed" in again.err) == (first.out, False)


@pytest.mark.parametrize(
    "chat",
    [
        CHAT,
        [*CHAT, {"role": "assistant", "content": "5"}, {"role": "user", "content": "And 1 + 1?"}],
        [*CHAT, {"role": "assistant", "content": "It is"}],
    ],
)
def test_a_chat_is_rendered_as_transformers_renders_it(chat):
    applied, model = open_for_generating(Options(model=tiny.model("bd3lm"), max_new_tokens=4))
    (request,) = requests_for_prompts(applied, model, [chat])
    is_begun = chat[-1]["role"] == "assistant"
    expected = transformers.Qwen2TokenizerFast.from_pretrained(tiny.model("bd3lm")).apply_chat_template(
        chat, tokenize=False, add_generation_prompt=not is_begun, continue_final_message=is_begun, enable_thinking=False
    )
    assert model.checkpoint.tokenizer.decode(request.prompt, keep_special=True) == expected


def test_one_chat_and_a_list_of_chats_and_texts_reach_a_server_as_messages(server):  # noqa: F811
    server.respond = lambda body: reply(" / ".join(message["role"] for message in body["messages"]))
    assert generate(server.url, CHAT) == ["system / user"]
    assert generate(server.url, [CHAT[1:], CHAT, "Hi"], apply_chat_template=True) == ["user", "system / user", "user"]


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([{"role": "robot", "content": "Hi"}], "Prompt 0: a message has the role 'robot'"),
        (["Hi", [{"role": "user"}]], "Prompt 1: each message needs text"),
        (CHAT[:1], "a chat with a user's message"),
        ([7], "must be text"),
    ],
)
def test_a_bad_prompt_is_refused(prompts, message):
    with pytest.raises(UserError, match=message):
        generate(tiny.model("llada"), prompts)
