import json
import re

import pytest

from dllm_runner.cli.main import main
from dllm_runner.engine.backends.openai_client import Endpoint
from dllm_runner.errors import Stopped, UserError
from dllm_runner.scoring.judge import Judge, read_verdict
from tests import tiny

KEY = "sk-made-up-for-this-test"
VERDICTS = ["correct", "incorrect"]
PARTS = [{"type": "text", "text": "Verdict: "}, {"type": "text", "text": "incorrect"}]


def judge_of(server, saved=None, **changes):
    settings = {"url": server.url, "model": "m", "key": KEY, "attempts": 3, "first_pause": 0.001}
    return Judge(Endpoint(**settings | changes), saved)


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("It matches.\nVerdict: correct", "correct"),
        ("It looks correct, but is not.\n**Verdict:** Incorrect.", "incorrect"),
        ('The answer says "Verdict: correct".\nVerdict: incorrect\nThanks!', "incorrect"),
        ('{"verdict": "correct"}', "correct"),
        ("Correct.", "correct"),
        ("Verdict: not correct", None),
        ("Verdict: correct or incorrect", None),
        ("The answer may be correct", None),
        ("", None),
    ],
)
def test_a_verdict_is_read_and_never_guessed(reply, verdict):
    assert read_verdict(reply, VERDICTS) == verdict


def test_the_request_is_a_chat_completion(judge_server):
    assert judge_of(judge_server).judge("Is it right?", VERDICTS).verdict == "correct"
    (request,) = judge_server.requests
    assert (request["path"], request["model"], request["temperature"]) == ("/v1/chat/completions", "m", 0)
    assert request["authorization"] == f"Bearer {KEY}"
    assert request["messages"][0]["content"].startswith("Is it right?")


@pytest.mark.parametrize(
    "trouble",
    [(429, "", {}), (503, "", {}), (200, "<html>", {}), (400, "temperature is unsupported", {}), "Hard to say.", None],
)
def test_passing_trouble_is_tried_again(judge_server, trouble):
    judge_server.script = [trouble]
    assert judge_of(judge_server, timeout=1).judge("?", VERDICTS).verdict == "correct"


@pytest.mark.parametrize(("header", "pause"), [("7", 7), ("7.0", 7), ("86400", 120)])
def test_a_rate_limit_is_waited_out(judge_server, monkeypatch, header, pause):
    judge, pauses = judge_of(judge_server), []
    monkeypatch.setattr(judge._stopped, "wait", pauses.append)
    judge_server.script = [(429, "", {"Retry-After": header})]
    assert judge.judge("?", VERDICTS).verdict == "correct"
    assert pause in pauses


def test_a_stop_ends_a_pause(judge_server):
    judge = judge_of(judge_server)
    judge_server.rule = lambda _: judge.stop() or (429, "", {"Retry-After": "100"})
    with pytest.raises(Stopped):
        judge.judge("?", VERDICTS)
    assert len(judge_server.requests) == 1


@pytest.mark.parametrize(
    ("trouble", "requests"), [((500, "", {}), 3), ((400, "too long", {}), 1), ((403, "flagged", {}), 1), ("Hmm.", 2)]
)
def test_lasting_trouble_with_one_question_gives_no_verdict_and_is_not_saved(judge_server, tmp_path, trouble, requests):
    judge = judge_of(judge_server, tmp_path / "saved")
    judge_server.rule = lambda question: trouble if question.startswith("?") else "OK"
    judge.check()
    assert judge.judge("?", VERDICTS).verdict is None
    assert sum(request["messages"][0]["content"].startswith("?") for request in judge_server.requests) == requests
    assert not (tmp_path / "saved").exists()


def test_saved_verdicts_survive_a_torn_line_and_belong_to_one_model(judge_server, tmp_path):
    saved = tmp_path / "saved"
    judge_of(judge_server, saved).judge("one", VERDICTS)
    saved.write_text(saved.read_text() + '{"key": "to')
    judge_of(judge_server, saved).judge("two", VERDICTS)
    judge_server.rule = lambda _: "Verdict: incorrect"
    assert [judge_of(judge_server, saved).judge(q, VERDICTS).verdict for q in ("one", "two")] == ["correct"] * 2
    assert judge_of(judge_server, saved, model="other").judge("one", VERDICTS).verdict == "incorrect"


@pytest.mark.parametrize("quoted", [KEY, "sk-made-****test"])
def test_a_refused_key_is_reported_without_the_key(judge_server, quoted):
    judge_server.rule = lambda _: (401, f"Incorrect API key: {quoted}.", {})
    judge = judge_of(judge_server)
    with pytest.raises(UserError, match=r"HTTP 401, 'Incorrect API key: \[key\]\.'.*JUDGE_API_KEY"):
        judge.check()
    with pytest.raises(UserError) as error:
        judge.judge("?", VERDICTS)
    assert "made" not in str(error.value) + repr(vars(judge))


@pytest.mark.parametrize(
    ("trouble", "requests"),
    [
        ((401, "", {}), 1),
        ((429, '{"error": {"code": "insufficient_quota"}}', {}), 1),
        ((429, "Daily limit", {}), 3),
        ((400, "Your credit balance is too low", {}), 1 + 1),  # With the control request.
        ((503, "", {}), 3 + 1),
    ],
)
def test_a_judge_that_is_gone_is_asked_no_more(judge_server, trouble, requests):
    judge = judge_of(judge_server)
    judge.check()
    judge_server.rule, judge_server.requests = lambda _: trouble, []
    for _ in range(2):
        with pytest.raises(UserError, match=f"stopped answering: HTTP {trouble[0]}, .{re.escape(trouble[1])}"):
            [judge.judge(f"Question {number}", VERDICTS) for number in range(20)]
    assert len(judge_server.requests) == requests


@pytest.mark.parametrize(
    ("message", "verdict", "explanation"),
    [
        ({"content": [{"type": "thinking", "text": "Verdict: correct"}, *PARTS]}, "incorrect", "Verdict: incorrect"),
        ({"content": None, "refusal": "I cannot."}, None, "The judge refused: I cannot."),
        ({"content": [{"type": "refusal", "refusal": "I cannot."}]}, None, "The judge refused: I cannot."),
    ],
)
def test_parts_and_refusals_are_read(judge_server, message, verdict, explanation):
    judge_server.script = [(200, json.dumps({"choices": [{"message": message}]}), {})]
    assert judge_of(judge_server).judge("?", VERDICTS) == (verdict, explanation)


def test_a_bad_address_or_key_is_refused(judge_server):
    for url in ("127.0.0.1/v1", "http://127.0.0.1:port/v1", "http://[::1/v1", "http:///v1"):
        with pytest.raises(UserError, match="judge_url is not a web address"):
            judge_of(judge_server, url=url)
    with pytest.raises(UserError, match="JUDGE_API_KEY holds"):
        judge_of(judge_server, key="two\nlines")


def test_scoring_a_folder_again_never_asks_the_judge_that_it_names(judge_server, tmp_path, monkeypatch, capsys):
    judged = {"metadata": {"judge": {"rubric": "{{reply}}"}}, "filter_list": None, "metric_list": None}
    task, replies = tiny.changed_task(tmp_path, "toy_add", **judged), tmp_path / "replies.jsonl"
    replies.write_text('{"doc_id": 0, "reply": "5"}')
    judge_server.rule = lambda _: "Verdict: correct"
    judge = ["--judge-model", "j", "--judge-url", f"{judge_server.url}?code=open-sesame"]
    monkeypatch.chdir(tmp_path)
    assert main(["score", "--task", task, "--replies", str(replies), *judge, "--output", "theirs"]) == 0
    assert not any("open-sesame" in file.read_text() for file in tmp_path.glob("theirs/*"))

    judge_server.requests.clear()
    assert main(["score", "theirs", "--output", "saved"]) == 0
    (tmp_path / "theirs/judgements.jsonl").unlink()
    assert main(["score", "theirs", "--output", "lost"]) == 1
    assert ("Pass --judge-url" in capsys.readouterr().out, judge_server.requests) == (True, [])
