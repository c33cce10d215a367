"""A server that refuses a field, a length or a document, or that holds back a reply."""

import threading
import time

import pytest

from dllm_runner.cli.main import main
from dllm_runner.errors import UserError
from tests import tiny
from tests.engine.backends.stand_in_server import evaluate, refusal, reply, samples


def table(folder, name, questions):
    path = folder / f"{name}.csv"
    path.write_text("question,answer\n" + "".join(f"{question},7\n" for question in questions))
    return str(path)


def question_in(body):
    return body["messages"][-1]["content"] if "messages" in body else body["prompt"]


def like_vllm(body):
    if body.get("temperature", 1) != 1 or "seed" in body:
        return refusal("For diffusion models, the temperature and seed sampling parameters are not supported.")
    return None


def like_a_reasoning_model(body):
    if "max_tokens" in body:
        return refusal("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    if "stop" in body:
        return refusal("Unsupported parameter: 'stop'.")
    if "temperature" in body:
        return refusal("Unsupported value: 'temperature' does not support 0.")
    return None


def naming_no_field(body):
    return refusal("Unprocessable", 422) if "seed" in body else None


@pytest.mark.parametrize(
    ("rule", "options", "refused", "temperature"),
    [
        (like_vllm, {}, ["temperature"], None),
        (like_vllm, {"temperature": 1}, ["seed"], 1),
        (like_a_reasoning_model, {"max_new_tokens": 32}, ["max_tokens", "stop", "temperature"], None),
        (naming_no_field, {"temperature": 0.5}, ["seed"], 0.5),
    ],
)
def test_a_refused_field_is_dropped_or_renamed_and_recorded(server, tmp_path, rule, options, refused, temperature):
    server.respond = lambda body: rule(body) or reply("The answer is 7\n\nThe answer is 8")

    for _ in range(2):  # The second run has only the journal to go by.
        results = evaluate(server.url, output=tmp_path, **options)
        settings = results["settings"]["toy_add"]
        assert (settings["refused_fields"], settings["temperature"]) == (refused, temperature)
        assert any(f"refuses the request's {refused[-1]}," in warning for warning in results["warnings"])
    assert samples(tmp_path) == [["The answer is 7"]] * 4
    assert [body.get("temperature") for body in server.answered] == [temperature] * 4
    assert {body.get("max_tokens") or body["max_completion_tokens"] for body in server.answered} == {32}


def test_a_refused_field_is_learned_once(server):
    server.respond = lambda body: like_vllm(body) or reply("7")
    evaluate(server.url, backend_args="num_concurrent=1")
    assert ["temperature" in body for body in server.asked[-4:]] == [False] * 4


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"temperature": 0}, "temperature"),
        ({"temperature": 1, "seed": 3}, "seed"),
        ({"temperature": 1, "backend_args": {"extra_body": {"seed": 3}}}, "seed"),
    ],
)
def test_a_field_that_the_user_set_is_never_dropped(server, tmp_path, options, name):
    server.respond = lambda body: like_vllm(body) or reply("7")
    with pytest.raises(UserError, match=f"refuses the {name} that you set"):
        evaluate(server.url, output=tmp_path, **options)
    assert not samples(tmp_path)


@pytest.mark.parametrize("status", [400, 403, 413, 422, 500])
@pytest.mark.parametrize("concurrent", [1, 8])
def test_a_refused_document_is_left_out_and_counted(server, tmp_path, status, concurrent):
    tasks = [table(tmp_path, "first", ["Bad temperature?", "A?", "B?"]), table(tmp_path, "second", ["C?", "D?"])]
    server.respond = lambda body: refusal(question_in(body), status) if "Bad" in question_in(body) else reply("7")
    arguments = {"num_concurrent": concurrent, "max_retries": 1}

    for _ in range(2):  # When it resumes, the refused document is the only one to ask.
        results = evaluate(server.url, tasks, tmp_path / "run", backend_args=arguments)
        assert (results["status"], results["partial"]) == ("complete", True)
        assert results["n-samples"]["first"] == {"original": 3, "effective": 2}
        assert results["counts"]["first"]["refused_documents"] == 1
        assert [results["results"][task]["exact_match,none"] for task in ("first", "second")] == [1, 1]
        assert results["settings"]["first"]["temperature"] == 0
        assert any("1 of 3 documents" in text and f"Document 0: HTTP {status}" in text for text in results["warnings"])

    server.respond, server.asked = lambda body: reply("7"), []
    assert not evaluate(server.url, tasks, tmp_path / "run")["partial"]
    assert len(server.asked) == 1


def test_a_task_fails_alone_if_most_of_it_is_refused(server, tmp_path):
    half, most = table(tmp_path, "half", ["Bad?", "A?"]), table(tmp_path, "most", ["Bad?", "Bad too?", "B?"])
    server.respond = lambda body: refusal("Too long") if "Bad" in question_in(body) else reply("7")

    assert main(["run", "--model", server.url, "--tasks", half, "--output", str(tmp_path / "alone")]) == 0
    results = evaluate(server.url, [most, half])
    assert (results["status"], list(results["results"])) == ("failed", ["half"])
    assert "refused most" in results["failures"]["most"] and "Too long" in results["failures"]["most"]


def test_answers_in_flight_are_kept_when_the_server_fails(server, tmp_path):
    together = threading.Barrier(4, timeout=30)

    def respond(body):
        if together.wait() == 0:
            return refusal("The key has expired", 401)
        time.sleep(0.3)
        return reply("7")

    server.respond = respond
    with pytest.raises(UserError, match="expired"):
        evaluate(server.url, output=tmp_path)
    assert sum("answer" in line for line in tiny.read_lines(tmp_path / "journal.jsonl")) == 3


def with_context(tokens):
    def respond(body):
        if len(question_in(body)) // 4 + body.get("max_tokens", 0) + body.get("max_completion_tokens", 0) > tokens:
            return refusal(f"'max_tokens' or 'max_completion_tokens' is too large. The context has {tokens} tokens.")
        return reply("7")

    return respond


@pytest.mark.parametrize("listed", [True, False])
def test_a_tasks_length_is_fitted_to_the_context(server, tmp_path, listed):
    task = tiny.changed_task(tmp_path, "toy_add", generation_kwargs={"until": ["."], "max_gen_toks": 32768})
    server.models, server.context, server.respond = ["a", "b"], 32768 if listed else None, with_context(32768)

    results = evaluate(server.url, task, backend_args="model=b")

    assert (results["status"], results["n-samples"]["toy_add"]["effective"]) == ("complete", 4)
    assert results["settings"]["toy_add"]["max_new_tokens"] == max(b["max_tokens"] for b in server.answered) == 16384
    assert results["counts"]["toy_add"].get("shortened") == (None if listed else 4)


def test_a_long_prompt_gets_a_shorter_reply_unless_the_user_set_its_length(server, tmp_path):
    task = table(tmp_path, "gates", ["A?", "long " * 160, "longer " * 200, "B?", "C?"])
    server.context, server.respond = 256, with_context(256)
    options = {"limit": None, "apply_chat_template": True}

    fitted = evaluate(server.url, task, **options)
    assert fitted["settings"]["gates"]["max_new_tokens"] == 128
    assert (fitted["counts"]["gates"]["shortened"], fitted["counts"]["gates"]["refused_documents"]) == (1, 1)
    assert any("lowest was 32 tokens" in warning for warning in fitted["warnings"])

    kept = evaluate(server.url, task, max_new_tokens=128, **options)["counts"]["gates"]
    assert ("shortened" in kept, kept["refused_documents"]) == (False, 2)
    with pytest.raises(UserError, match="no room for a prompt in the server's 256"):
        evaluate(server.url, task, max_new_tokens=256, **options)


def test_a_reply_that_is_held_back_is_not_counted_as_empty(server, tmp_path):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "8?"}]}
    said = {
        "filtered": reply(None, "content_filter"),
        "bare": (200, {"choices": [{"finish_reason": "content_filter"}]}),
        "declined": reply(None, refusal="I cannot."),
        "null": reply(None),
        "empty": reply(""),
        "parts": reply([thinking, {"type": "text", "text": "7"}, "."]),
    }
    server.respond = lambda body: said[question_in(body)]
    task = table(tmp_path, "held", said)

    results = evaluate(server.url, task, tmp_path / "run", limit=None, apply_chat_template=True)

    counts = results["counts"]["held"]
    assert [counts[name] for name in ("replies", "filtered", "refused", "null", "empty")] == [6, 2, 1, 1, 1]
    assert samples(tmp_path / "run")[-1] == ["<think>8?</think>7."]
    assert sum("scored as they came" in warning for warning in results["warnings"]) == 3
