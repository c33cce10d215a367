import json
import shutil

import pytest

from dllm_runner import evaluate
from dllm_runner.cli.main import main
from dllm_runner.errors import UserError
from dllm_runner.models.loading import Loader
from dllm_runner.options import Options
from dllm_runner.results import Results
from dllm_runner.run.replies_file import read_replies
from dllm_runner.run.rescoring import from_replies_file, from_samples
from dllm_runner.run.score import score_run
from dllm_runner.tasks.catalog.selection import select
from tests import tiny
from tests.scoring.small_sets import HEADER, RIGHT, WRONG, read_run, scores, write_lines


@pytest.fixture(scope="module")
def finished(bubblewrap, tmp_path_factory):
    """A run of written, chosen and executed answers, on copies of the tasks."""
    folder = tmp_path_factory.mktemp("finished")
    shutil.copytree(tiny.TINY / "tasks", folder / "tasks")
    tasks = [str(folder / f"tasks/{name}.yaml") for name in ("toy_add_chat", "toy_colour", "toy_code")]
    options = {"max_samples": 3, "apply_chat_template": True, "allow_code_execution": True}
    evaluate(tiny.model("dream"), tasks, folder / "run", **options)
    return folder


def command(*words):
    return main(["score", *map(str, words)])


def test_a_run_is_scored_again_with_no_model(finished, tmp_path, monkeypatch):
    monkeypatch.delattr(Loader, "load")
    assert command(finished / "run", "--output", tmp_path / "again", "--allow-code-execution") == 0
    (before, samples_before), (after, samples_after) = read_run(finished / "run"), read_run(tmp_path / "again")
    assert samples_after == samples_before
    for part in ("results", "settings", "cost", "counts", "n-samples", "model", "primary_metrics", "partial"):
        assert after[part] == before[part]
    assert not [warning for warning in after["warnings"] if "changed" in warning]


@pytest.mark.parametrize(
    ("chat", "then", "same"),
    [
        (False, "Q: What is 2 + 3?\nA:", True),
        (False, "Question: What is 2 + 3?\nA:", False),
        (True, "<|im_start|>user\nQ: What is 2 + 3?\nA:<|im_end|>\n<|im_start|>assistant\n", True),
        (True, "<|start_header_id|>user<|end_header_id|>\n\nQ: What is 2 + 3?\nA:<|eot_id|>", True),
        (True, "<|im_start|>user\nQ: What is 2 + 3?\nA: Think.<|im_end|>", False),
        (True, "<|im_start|>user\nBe brief.\nQ: What is 2 + 3?\nA:<|im_end|>", False),
        (True, "User: Q: What is 2 + 3?\nA:\nAssistant:", True),
        (True, "User: What is 2 + 3?\nAssistant:", False),
    ],
)
def test_replies_to_another_prompt_are_warned_of(chat, then, same):
    doc = tiny.read_lines(tiny.TINY / "tasks/add.jsonl")[0]
    sample = {"doc_id": 0, "doc": doc, "prompt": then, "keys": ["k"], "replies": ["5"], "finish_reasons": ["stop"]}
    selected = select([tiny.task("toy_add")]).tasks["toy_add"]
    prepared, _ = from_samples(selected, Options(apply_chat_template=chat), [sample], {})
    assert ["prompts of 1 of 1 documents have changed" in warning for warning in prepared.warnings] == [True][same:]


def test_a_prompt_in_a_file_of_replies_is_held_against_the_tasks(tmp_path):
    lines = [{"doc_id": row, "prompt": "<user>Q: What is 2 + 3?\nA:", "reply": "5"} for row in range(3)]
    selected = select([tiny.task("toy_add")]).tasks["toy_add"]
    prepared, _ = from_replies_file(selected, Options(), write_lines(tmp_path / "replies.jsonl", lines))
    assert "for 2 documents, the prompt in the file" in prepared.warnings[0]


def test_a_mended_task_changes_the_score_and_other_questions_are_refused(finished, tmp_path, capsys):
    shutil.copytree(finished / "tasks", tmp_path / "tasks")
    task, data = tmp_path / "tasks/toy_add_chat.yaml", tmp_path / "tasks/add.jsonl"
    words = (finished / "run", "--task", task, "--output", tmp_path / "again", "--overwrite")
    task.write_text(task.read_text().replace("answer is", "reply is"))
    assert command(*words) == 0
    assert scores(read_run(finished / "run")[0], "toy_add_chat") == {"exact_match,number": 1}
    assert scores(read_run(tmp_path / "again")[0], "toy_add_chat") == {"exact_match,number": 0}
    write_lines(data, tiny.read_lines(data)[::-1])
    assert command(*words) == 2
    assert "is not the one that the run answered" in capsys.readouterr().err


def test_score_neither_inherits_consent_nor_overwrites_a_run(finished, tmp_path, capsys):
    run = finished / "run"
    shutil.copytree(run, tmp_path / "other")
    for words, message in [
        ((run, "--output", tmp_path / "new"), "--allow-code-execution"),
        ((run, "--output", run, "--overwrite"), "never written to"),
        ((run, "--output", tmp_path / "other", "--allow-code-execution"), "holds a run already"),
        ((tmp_path,), "not a whole run folder"),
        ((run, "--replies", "file"), "either a run folder"),
        (("--task", tiny.task("toy_colour"), "--replies", "file"), "scores likelihoods"),
    ]:
        assert command(*words) == 2
        assert message in capsys.readouterr().err


def test_replies_from_elsewhere_are_samples_and_the_result_is_partial(score, tmp_path):
    lines = [
        {"task_id": "HumanEval/2", "completion": RIGHT},
        {"task_id": "HumanEval/0", "solution": f"import math\n{HEADER}{RIGHT}"},
        {"doc_id": 2, "reply": WRONG},
        {"task_id": "HumanEval/0", "completion": RIGHT},
    ]
    results, samples = score("humaneval", lines)
    expected = {f"pass@{k},{how}": value for how in ("create_test", "sanitized") for k, value in ((1, 0.75), (2, 1))}
    assert scores(results, "humaneval") == expected
    assert (results["status"], results["partial"]) == ("complete", True)
    assert [sample["doc_id"] for sample in samples] == [0, 2]

    assert command(tmp_path / "scored", "--output", tmp_path / "again", "--allow-code-execution") == 0
    assert read_run(tmp_path / "again")[1] == samples
    exported = tiny.read_lines(tmp_path / "again/evalplus-humaneval.jsonl")
    assert scores(score("humaneval", exported)[0], "humaneval") == expected


DOCS = [{"task_id": 11}, {"task_id": 12}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["{}\r\n\r\n{}", "[{},\n{}]"])
def test_a_replies_file_is_read_however_it_was_saved(tmp_path, encoding, form):
    lines = {"task_id": "Mbpp/12", "reply": " é\u2028\n"}, {"task_id": "11", "completion": ""}
    text = form.format(*(json.dumps(line, ensure_ascii=False) for line in lines))
    (tmp_path / "file").write_bytes(text.encode(encoding))
    answers = read_replies(tmp_path / "file", DOCS)[0]
    assert {row: [answer.text for answer in answers[row]] for row in answers} == {0: [""], 1: [" é\u2028\n"]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"task_id": 13, "reply": ""}', "no task_id 13"),
        ('{"doc_id": -1, "reply": ""}', "from 0 to 1"),
        ('{"doc_id": true, "reply": ""}', "from 0 to 1"),
        ('{"reply": ""}', "Add its task_id"),
        ('{"doc_id": 0, "reply": null}', "needs text"),
        ('{"doc_id": 0, "reply": "cut of', "not valid JSON"),
        ('"text"', "not a JSON object"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "file").write_text(f'{{"doc_id": 0, "reply": ""}}\n\n{line}')
    with pytest.raises(UserError, match=f"line 3[:,] .*{message}"):
        read_replies(tmp_path / "file", DOCS)


def test_documents_that_a_server_refused_stay_counted(tmp_path):
    saved = evaluate(tiny.model("llada"), tiny.task("toy_add"), tmp_path / "run", limit=2, show_progress=False)
    saved["counts"]["toy_add"]["refused_documents"] = 1
    (tmp_path / "run/results.json").write_text(json.dumps(saved))
    (tmp_path / "run/samples.jsonl").write_text((tmp_path / "run/samples.jsonl").read_text().splitlines()[0])
    again = Results.from_json(score_run(tmp_path / "run", {"show_progress": False})).tasks["toy_add"]
    assert (again.scored_documents, again.finished) == (1, True)
