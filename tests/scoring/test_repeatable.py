"""One reply always gets one verdict."""

import json
import random

import pytest

from tests import tiny
from tests.scoring.small_sets import write_lines


@pytest.mark.parametrize(
    ("task", "data"), [("ifeval", "google/IFEval"), ("leaderboard_ifeval", "wis-k/instruction-following-eval")]
)
def test_ifeval_gives_one_reply_one_verdict_and_counts_the_sign_asked_for(score, tmp_path, monkeypatch, task, data):
    monkeypatch.setattr("dllm_runner.tasks.loading.check_sentence_splitter", lambda _: None)  # None are split here.
    monkeypatch.setattr("nltk.data.find", lambda _: None)
    unused = {"letter": None, "let_relation": None, "let_frequency": None}
    cases = [("change_case:english_lowercase", unused, "a calm sea at dawn")] * 20
    for sign, relation in [("#", "at least"), ("!", "less than"), ("é", "at least"), ("Q", "at least")]:
        asked = {"letter": sign, "let_relation": relation, "let_frequency": 3}
        cases += [("keywords:letter_frequency", asked, text) for text in (sign.lower() * 3, "abcdefghijklmnop" * 3)]
    (folder := tmp_path / "data" / data).mkdir(parents=True)
    rows = [
        {"key": 0, "prompt": "Write.", "instruction_id_list": [name], "kwargs": [asked]} for name, asked, _ in cases
    ]
    write_lines(folder / "train.jsonl", rows)
    card = {"configs": [{"config_name": "default", "data_files": [{"split": "train", "path": "train.jsonl"}]}]}
    (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")

    replies = [{"doc_id": row, "reply": case[2]} for row, case in enumerate(cases)]
    _, samples = score(task, replies, "--data-dir", tmp_path / "data")
    verdicts = [int(sample["metrics"]["prompt_level_strict_acc,none"]) for sample in samples]
    assert len(set(verdicts[:20])) == 1
    assert verdicts[20:] == [1, 0, 0, 1, 1, 0, 1, 0]


def test_a_users_grader_draws_alike_for_every_document_and_leaves_the_generator_as_it_was(score, tmp_path):
    (tmp_path / "own.py").write_text(
        "import random, numpy\n"
        "def results(doc, replies):\n    return {'exact_match': random.random() * numpy.random.rand()}\n"
    )
    task = tiny.changed_task(tmp_path, "toy_add")
    with open(task, "a") as file:  # noqa: PTH123
        file.write("process_results: !function own.results\n")
    values = set()
    for seed in (1, 2):
        random.seed(seed)
        _, samples = score(task, [{"doc_id": row, "reply": "5"} for row in range(3)])
        values |= {sample["metrics"]["exact_match,number"] for sample in samples}
        assert random.random() == random.Random(seed).random()
    assert len(values) == 1
