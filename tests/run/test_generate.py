import pytest

from dllm_runner import DiffusionLM, UserError, evaluate, generate
from dllm_runner.cli.main import main
from dllm_runner.models.loading import Loader
from tests import tiny
from tests.engine.backends.conftest import autoregressive, server  # noqa: F401
from tests.engine.backends.stand_in_server import refusal, reply


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "folder", "limit": 2}, "no use for limit, output"),
        ({"repeats": 4, "temperature": 1}, "no use for repeats"),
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
