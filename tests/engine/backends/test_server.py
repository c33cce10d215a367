import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import requests

from dllm_runner.errors import OtherRunError, UserError
from tests import tiny
from tests.engine.backends.stand_in_server import KEY, evaluate, reply, samples


def test_requests_are_concurrent_and_each_reply_finds_its_document(server, tmp_path):
    together = threading.Barrier(4, timeout=30)
    server.respond = lambda body: (together.wait(), reply(body["prompt"] + "\n\nQ: more", "length"))[1]

    results = evaluate(server.url, output=tmp_path)

    assert samples(tmp_path) == [[prompt] for prompt in samples(tmp_path, "prompt")]
    assert samples(tmp_path, "finish_reasons") == [["stop"]] * 4
    assert (results["model"]["name"], results["cost"]["toy_add"]["reply_tokens"]) == ("served", 12)
    assert {body["key"] for body in server.asked} == {f"Bearer {KEY}"}


def test_a_chat_goes_as_messages_with_a_seed_for_each_sample(server, tmp_path):
    task = tiny.changed_task(tmp_path, "toy_add", repeats=2, gen_prefix="So")
    server.respond = lambda body: reply("So the answer is 7", reasoning_content="The answer is 1")
    options = {"temperature": 0.5, "top_k": 5, "enable_thinking": True, "system_instruction": "Be\nbrief."}

    evaluate(server.url, task, tmp_path / "run", apply_chat_template=True, **options)

    body = server.asked[0]
    assert [message["role"] for message in body["messages"]] == ["system", "user", "assistant"]
    assert (body["path"], body["temperature"], body["top_k"]) == ("/v1/chat/completions", 0.5, 5)
    assert body["continue_final_message"] and body["chat_template_kwargs"] == {"enable_thinking": True}
    assert len({body["seed"] for body in server.asked}) == 8
    assert samples(tmp_path / "run")[0] == ["<think>The answer is 1</think> the answer is 7"] * 2
    assert samples(tmp_path / "run", "extracted")[0] == {"number": "7"}


def test_passing_trouble_is_retried(server):
    cut_off = json.dumps(reply("7")[1]).encode()[:30]
    trouble = [(429, {}), None, (503, {}), (200, cut_off), (200, cut_off, {"Content-Length": "200"})]
    server.respond = lambda body: trouble.pop() if trouble else reply("7")

    assert evaluate(server.url, backend_args="num_concurrent=1")["status"] == "complete"
    assert len(server.asked) == 4 + 5


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (None, "does not answer"),
        ((500, {"error": "CUDA"}), "document 2 of toy_add: HTTP 500.*CUDA"),
        ((401, {"error": f"Bad key {KEY}"}), "MODEL_API_KEY"),
        ((200, {"error": "overloaded"}), "no whole reply.*overloaded"),
        (reply("The ans", "abort"), "no whole reply.*abort"),
        ((400, {"error": "Your credit balance is too low"}), "credit balance"),
    ],
)
def test_a_failing_server_fails_the_run_which_resumes(server, tmp_path, failure, message):
    healthy, first_two = server.respond, iter(range(2))
    server.respond = lambda body: failure if next(first_two, None) is None else healthy(body)
    with pytest.raises(UserError, match=message) as error:
        evaluate(server.url, output=tmp_path, backend_args="num_concurrent=1,max_retries=1")
    assert json.loads((tmp_path / "results.json").read_text())["status"] == "failed"
    assert not any(KEY in text for text in (str(error.value), *(path.read_text() for path in tmp_path.iterdir())))

    server.respond = lambda body: reply("later")
    assert evaluate(server.url, output=tmp_path)["status"] == "complete"
    assert samples(tmp_path) == [[" The answer is 7"]] * 2 + [["later"]] * 2


def test_another_served_model_does_not_resume_and_no_recipe_chooses_a_server(server, tmp_path):
    evaluate(server.url, output=tmp_path)
    server.models = ["another"]
    with pytest.raises(OtherRunError, match="model was 'served'"):
        evaluate(server.url, output=tmp_path)
    with pytest.raises(UserError, match=f"pass --model {server.url}"):
        evaluate(None, recipe=str(tmp_path / "recipe.yaml"))


def test_a_stop_does_not_wait_for_the_server(server):
    cancel, release = threading.Event(), threading.Event()
    server.respond = lambda body: (cancel.set(), release.wait(), reply("late"))[2]
    try:
        assert evaluate(server.url, cancel=cancel)["status"] == "stopped"
    finally:
        release.set()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 8, "threshold": 0.9, "dtype": "bf16"}, "steps, threshold, dtype cannot apply to the server"),
        ({"tasks": tiny.task("toy_colour")}, "needs likelihoods"),
        ({"backend_args": "concurrent=2"}, "Did you mean 'num_concurrent'"),
        ({"backend_args": "num_concurrent=0"}, "must be from 1"),
        ({"backend_args": f"api_key={KEY}"}, "its key is read from the environment variable MODEL_API_KEY"),
        ({"backend": "hf"}, "Leave --backend out"),
    ],
)
def test_what_a_server_cannot_do_is_refused(server, options, message):
    with pytest.raises(UserError, match=message):
        evaluate(server.url, **options)
    assert not server.asked


@pytest.mark.parametrize(
    ("address", "extra"),
    [
        ("http://me:SECRET@{}/v1", None),
        ("http://SECRET@{}/v1", None),
        ("http://{}/v1?code=SECRET", None),
        ("http://{}/SECRET/v1", None),
        ("http://{}/v1#SECRET", None),
        ("http://{}/v1", {"accessToken": "SECRET"}),
        ("http://{}/v1", {"auth": ["me", "SECRET"]}),
        ("http://{}/v1", {"anything": {"SECRET": {"model": "Bearer SECRET"}}}),
        ("http://{}/v1", {"pin": 90817263544536}),
    ],
)
def test_no_key_is_stored_or_shown_whatever_its_name(server, tmp_path, capsys, address, extra):
    def run(secret):
        body = json.loads(json.dumps({"extra_body": {"top_a": 0.5, **(extra or {})}}).replace("SECRET", secret))
        url = address.format(f"127.0.0.1:{server.server_port}").replace("SECRET", secret)
        return evaluate(url, output=tmp_path, backend_args=body, show_progress=True, history_csv=tmp_path / "all.csv")

    assert run("90817263544536")["model"]["backend_args"]["extra_body"]["top_a"] == 0.5
    assert run("90817263544536")["status"] == "complete"
    assert "90817263544536" not in "".join([*capsys.readouterr(), *map(Path.read_text, tmp_path.iterdir())])
    if "SECRET" in f"{address} {extra}":
        with pytest.raises(OtherRunError):
            run("another")


def test_a_query_in_the_address_is_sent_and_never_quoted(server):
    server.respond = lambda body: (404, {"error": f"Cannot serve {server.asked[0]['path']}"})
    with pytest.raises(UserError, match="Cannot serve") as error:
        evaluate(f"{server.url}?code=open-sesame")
    assert server.asked[0]["path"] == "/v1/completions?code=open-sesame"
    assert "open-sesame" not in str(error.value)


@pytest.mark.parametrize("chat", [False, True])
def test_no_stop_string_cuts_a_served_models_thinking(server, tmp_path, chat):
    def respond(body):
        text = f"{'' if chat else '<think>'}The answer is 1\n\nNo.</think>\n\nThe answer is 5\n\nThe answer is 2"
        return reply(text.split(body["stop"][0])[0] if "stop" in body else text)

    server.respond = respond
    evaluate(server.url, output=tmp_path, limit=1, apply_chat_template=chat)
    assert samples(tmp_path, "extracted") == [{"number": "5"}]
    assert samples(tmp_path)[0][0].endswith("is 5")


def test_a_reply_that_runs_out_while_thinking_has_no_answer(server, tmp_path):
    said = [reply("Hm.</think>The answer is 5"), reply("The answer is 5", "length"), reply("The answer is 5")]
    server.respond = lambda body: said.pop(0)
    evaluate(server.url, output=tmp_path, limit=3, think_end_token="</think>", backend_args="num_concurrent=1")
    assert [found["number"] for found in samples(tmp_path, "extracted")] == ["5", "[invalid]", "5"]


@pytest.mark.parametrize(
    ("name", "path", "length"),
    [("Qwen/Qwen2.5-7B", "", 2048), ("org/LLaDA2.0-mini", "/chat", 2048), ("openai/gpt-oss-20b", "/chat", 8192)],
)
def test_a_served_model_is_told_by_its_name(server, tmp_path, name, path, length):
    server.models = [name]
    evaluate(server.url, tiny.changed_task(tmp_path, "toy_add", generation_kwargs={"until": ["."]}), limit=1)
    assert (server.asked[0]["path"], server.asked[0]["max_tokens"]) == (f"/v1{path}/completions", length)


def test_one_of_several_models_is_named(server):
    server.models = ["a", "b"]
    with pytest.raises(UserError, match=r"lists a, b.*model=NAME"):
        evaluate(server.url)
    assert evaluate(server.url, backend_args="model=b")["model"]["name"] == server.asked[0]["model"] == "b"


@pytest.mark.slow
def test_a_real_server_gives_the_replies_of_hf(autoregressive, tmp_path, port, monkeypatch):
    for module in ("transformers.cli.serving", "fastapi", "uvicorn", "openai"):
        pytest.importorskip(module)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", autoregressive, "--device", "cpu"]
    command += ["--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]
    url, named = f"http://127.0.0.1:{port}/v1", {"model": autoregressive, "max_retries": 0}
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as process:
        try:
            while not is_up(f"http://127.0.0.1:{port}/health"):
                assert process.poll() is None
                time.sleep(0.2)
            for chat in (False, True):
                options = {"apply_chat_template": chat, "max_new_tokens": 5}
                evaluate(url, output=tmp_path / f"served-{chat}", backend_args=named, **options)
                evaluate(autoregressive, output=tmp_path / f"hf-{chat}", device="cpu", **options)
                served, local = (
                    [text for (text,) in samples(tmp_path / f"{side}-{chat}")] for side in ("served", "hf")
                )
                assert served == [text.strip() if chat else text for text in local]  # It strips a chat's replies.
                assert any(served)
        finally:
            process.kill()
    with pytest.raises(UserError, match="does not answer"):
        evaluate(url, backend_args=named)


def is_up(url):
    try:
        return requests.get(url, timeout=5).ok
    except requests.RequestException:
        return False


@pytest.mark.parametrize("key", [KEY, ""])
def test_nothing_that_is_meant_for_openai_reaches_the_server(server, monkeypatch, key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nauthorization: private\nuser-agent: private")
    monkeypatch.setenv("MODEL_API_KEY", key)

    assert evaluate(server.url)["status"] == "complete"
    assert "private" not in str([server.headers, server.asked])
    assert {dict(headers).get("authorization") for headers in server.headers} == {f"Bearer {key}" if key else None}
