"""People's own tasks, run for real: tables, copies of built-in tasks, and YAML with mistakes in it."""

import json
import shutil
from pathlib import Path

import pytest

from dllm_runner import evaluate
from dllm_runner.cli.main import main
from dllm_runner.errors import UserError
from dllm_runner.options import Options
from dllm_runner.run.score import score_replies
from dllm_runner.tasks.catalog.selection import select
from dllm_runner.tasks.loading import read_config
from dllm_runner.tasks.prompts.preparation import build_documents
from tests import tiny
from tests.scoring.small_sets import scores, write_lines

SUMS = Path(tiny.task("toy_add")).read_text()


def run(tasks, output=None, **options):
    return evaluate(tiny.model("dream"), [str(task) for task in tasks], output, show_progress=False, **options)


def test_tables_are_scored(tmp_path):
    sums = "Sums\r\n\r\nQuestion;Answer\r\nWhat is 2 + 3?;The answer is 5.\r\nWhat is 0 + 8?;007\r\n"
    (tmp_path / "my sums.CSV").write_text(sums, encoding="utf-16")
    (tmp_path / "colours.tsv").write_text(
        "question\tA\tB\tC\tanswer\n"
        "What colour is the cat?\tIt is blue.\tIt is red.\t\tB\n"
        "What colour is the dog?\tIt is pink.\tIt is red.\tIt is blue.\tIt is blue.\n"
        "What colour is the dog?\tIt is pink.\tIt is blue.\t\tA\n"
    )
    accepted = [{"question": "What is 2 + 3?", "answer": answer} for answer in ("5", ["5", "The answer is 5."])]
    (tmp_path / "accepted.json").write_text(json.dumps(accepted))

    results = run(sorted(tmp_path.iterdir()), tmp_path / "run")
    samples = tiny.read_lines(tmp_path / "run" / "samples.jsonl")
    assert results["primary_metrics"] == {
        "accepted": "exact_match,tolerant",
        "colours": "acc,none",
        "my sums": "exact_match,tolerant",
    }
    right = [sample["metrics"][results["primary_metrics"][sample["task"]]] for sample in samples]
    assert right == [1, 1, 1, 1, 0, 1, 0]
    assert (samples[-1]["prompt"], samples[-1]["target"]) == ("Q: What is 0 + 8?\nA:", "007")
    assert results["warnings"] == []


def test_a_row_is_never_its_own_example(tmp_path):
    (path := tmp_path / "quiz.csv").write_text("question,answer\none,1\ntwo,2\n{{three}},3\n")
    selected = select([str(path)]).tasks["quiz"]
    for document in build_documents(selected, Options(num_fewshot=2), None).documents:
        prompt = document.instances[0].args[0]
        assert [prompt.count(f"Q: {question}\n") for question in ("one", "two", "{{three}}")] == [1, 1, 1]
    with pytest.raises(UserError, match=r"num_fewshot is 3.*there are 2"):
        build_documents(selected, Options(num_fewshot=3), None)


@pytest.mark.parametrize(
    ("name", "message"),
    [("bad.csv", "bad.csv, row 3: 'answer' is empty"), ("absent.csv", "Cannot read"), ("a.ods", "Save it as .xlsx")],
)
def test_a_bad_table_is_refused_before_anything_is_written(tmp_path, capsys, name, message):
    (tmp_path / "bad.csv").write_text("question,answer\nx,y\nz,\n")
    words = ["--model", tiny.model("dream"), "--tasks", str(tmp_path / name), "--output", str(tmp_path / "run")]
    assert main(["run", *words]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.fixture
def hellaswag_data(tmp_path):
    """A made-up data set in HellaSwag's layout."""
    (folder := tmp_path / "data" / "Rowan" / "hellaswag").mkdir(parents=True)
    endings = ["is red. [title] Yes", "is blue."]
    rows = [
        {"activity_label": "Colours", "ctx_a": "Look.", "ctx_b": f"the {thing}", "endings": endings, "label": label}
        for thing, label in (("cat", "0"), ("dog", "1"))
    ]
    for split in ("train", "validation"):
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "data"


def test_a_copy_scores_as_the_builtin_task_and_follows_edits(tmp_path, hellaswag_data, capsys):
    def samples(name, tasks, **options):
        run(tasks, tmp_path / name, data_dir=hellaswag_data, mc_num=2, **options)
        return tiny.read_lines(tmp_path / name / "samples.jsonl")

    copy = tmp_path / "copy"
    assert main(["tasks", "--copy", "hellaswag", str(copy)]) == 0
    assert f"--include-path {copy} --tasks hellaswag" in capsys.readouterr().out
    assert samples("copied", [copy / "hellaswag.yaml"]) == samples("original", ["hellaswag"])

    (copy / "utils.py").write_text(edited := (copy / "utils.py").read_text().replace('": "', '" - "'))
    assert samples("edited", ["hellaswag"], include_path=copy)[0]["prompt"] == "Colours - Look. The cat"
    assert main(["tasks", "--copy", "hellaswag", str(copy)]) == 2
    assert (copy / "utils.py").read_text() == edited


@pytest.mark.parametrize(
    "name",
    ["mmlu_stem", "ai2_arc", "arc_challenge", "mmlu_prox_en_biology", "mmmlu_de_de_anatomy"],
    ids=["group", "tag", "includes a task", "module reads its folder's name", "module reads a file above"],
)
def test_a_copy_is_whole(tmp_path, name):
    def described(selected):
        config = read_config(selected, resolve_functions=True)
        return json.dumps(config, default=lambda function: getattr(function, "func", function).__name__)

    assert main(["tasks", "--copy", name, str(tmp_path)]) == 0
    original, copied = select([name]).tasks, select([name], [str(tmp_path)]).tasks
    assert all(selected.path.is_relative_to(tmp_path) for selected in copied.values())
    assert list(map(described, copied.values())) == list(map(described, original.values()))


def test_a_copy_brings_its_data_and_runs_from_any_folder(tmp_path):
    folder = tmp_path / "tasks [old]"
    assert main(["tasks", "--copy", "quiz_short_answer", str(folder)]) == 0
    (folder / "short_answer.jsonl").write_text('{"sentence": "Only", "answer": "this"}\n')
    assert run([folder / "quiz_short_answer.yaml"])["n-samples"]["quiz_short_answer"]["original"] == 1


def test_a_copied_subject_takes_its_place_in_the_whole_group(tmp_path):
    main(["tasks", "--copy", "mmlu_anatomy", str(tmp_path)])
    members = select(["mmlu"], [str(tmp_path)]).tasks
    assert len(members) == 57
    assert [name for name, selected in members.items() if selected.path.is_relative_to(tmp_path)] == ["mmlu_anatomy"]


def test_a_broken_copy_is_not_replaced_by_the_builtin_task(tmp_path):
    main(["tasks", "--copy", "mmlu_anatomy", str(tmp_path)])
    (tmp_path / "_default_template_yaml").write_text("doc_to_text: Question: {{question}}\n")
    with pytest.raises(UserError, match="_default_template_yaml, line 1, key 'doc_to_text': not valid YAML"):
        run(["mmlu_anatomy"], include_path=tmp_path)


@pytest.fixture(scope="module")
def task_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yaml")
    shutil.copy(tiny.TINY / "tasks" / "add.jsonl", folder)
    (folder / "helpers.py").write_text("def crash(*_):\n    return 1 / 0\n")
    (folder / "base").write_text("description: '{{ topic }}'\n")
    return folder


TARGET, TEXT = "doc_to_target: answer", r'doc_to_text: "Q: {{question}}\nA:"'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (TEXT, "doc_to_text: Q: {{question}}", "line 8, key 'doc_to_text': not valid YAML"),
        (TEXT, "doc_to_text: {{question}}", "line 8, key 'doc_to_text': .*needs quotes"),
        (TEXT, 'doc_to_text: "{{question"', "line 8, key 'doc_to_text': TemplateSyntaxError"),
        (TEXT, 'doc_to_text: "{{problem}}"', "line 8, key 'doc_to_text': .*'problem' is undefined"),
        (TEXT, "doc_to_txet: question", "line 8, key 'doc_to_txet': .*Did you mean 'doc_to_text'"),
        (TEXT, "", "the key 'doc_to_text' is missing"),
        (TEXT, "doc_to_text: !funtcion helpers.crash", "line 8, key 'doc_to_text': there is no tag '!funtcion'"),
        (TEXT, "doc_to_text: !function absent.prompt", "line 8, key 'doc_to_text': .*absent"),
        (TEXT, "doc_to_text: !function helpers.prompt", "line 8, key 'doc_to_text': .*has no function 'prompt'"),
        (TEXT, "doc_to_text: !function helpers.crash", r"key 'doc_to_text': ZeroDivisionError.*helpers.py, line 2"),
        (TARGET, "doc_to_target: answr", "line 9, key 'doc_to_target': the data has no column 'answr'"),
        (TARGET, f"{TARGET}\ndoc_to_target: question", "line 10, key 'doc_to_target': line 9 sets this key too"),
        (TARGET, f"{TARGET}\ninclude: absent", "line 10, key 'include': there is no file"),
        (TARGET, f"{TARGET}\ninclude: sums.yaml", "line 10, key 'include': .*including itself"),
        (TARGET, f"{TARGET}\ninclude: base", "base, line 1, key 'description': .*'topic' is undefined"),
        (TARGET, f"{TARGET}\nnum_fewshot: two", "line 10, key 'num_fewshot': expected a whole number"),
        ("test_split: test", "test_split: dev", "line 6, key 'test_split': the data has no split 'dev'"),
        ("add.jsonl", "absent.jsonl", "line 3, key 'dataset_kwargs': .*absent.jsonl"),
        ("generate_until", "generate", "line 7, key 'output_type': .*Did you mean 'generate_until'"),
        ("metric: exact_match", "metric: exact_macth", "key 'metric_list': .*Did you mean 'exact_match'"),
        ("aggregation: mean", "aggregation: average", "key 'metric_list': there is no aggregation 'average'"),
        ("function: regex", "function: regexp", "key 'filter_list': .*Did you mean 'regex'"),
        ("answer is (", "answer is ((", "key 'filter_list': .*unterminated subpattern"),
    ],
)
def test_a_mistake_in_yaml_names_the_file_and_the_key(task_folder, old, new, message):
    assert old in SUMS
    (task_folder / "sums.yaml").write_text(SUMS.replace(old, new))
    with pytest.raises(UserError, match=message) as refusal:
        run([task_folder / "sums.yaml"], limit=1)
    assert str(task_folder) in str(refusal.value)


def test_a_crash_while_scoring_names_the_key(task_folder):
    (task_folder / "scored.yaml").write_text(f"{SUMS}process_results: !function helpers.crash\n")
    [failure] = run([task_folder / "scored.yaml"], limit=1)["failures"].values()
    assert "scored.yaml, line 23, key 'process_results': ZeroDivisionError" in failure


def test_a_table_has_a_tolerant_metric_after_the_exact_one(tmp_path):
    (tmp_path / "quiz.csv").write_text('question,answer\na,2\nb,7\nc,2\nd,"[""Oslo"", ""Christiania""]"\n')
    replies = ["The answer is 2.", "7", "The answer is 12.", "The answer is Oslo."]
    file = write_lines(tmp_path / "replies.jsonl", [{"doc_id": row, "reply": text} for row, text in enumerate(replies)])
    results = score_replies(file, Options(tasks=(str(tmp_path / "quiz.csv"),)))
    assert scores(results, "quiz") == {"exact_match,none": 0.25, "exact_match,tolerant": 0.75}
    assert results["primary_metrics"] == {"quiz": "exact_match,tolerant"}


def test_thinking_in_a_reference_is_dropped_and_the_old_headline_can_be_asked_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        {"question": "4 + 5?", "answer": "<think>\nFrom 5.\n</think>\n\n9"},
        {"question": "Bees?", "answer": "[THINK]Hm[/THINK]Honey"},
    ]
    Path("quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("replies.jsonl").write_text('{"doc_id": 0, "reply": "9"}\n{"doc_id": 1, "reply": "<think>So</think>Honey"}')
    words = ["--task", "quiz.jsonl", "--replies", "replies.jsonl", "--primary-metric", "first", "--output", "run"]
    assert main(["score", *words]) == 0
    results = json.loads(Path("run/results.json").read_text())
    assert (results["primary_metrics"], results["results"]["quiz"]["exact_match,none"]) == (
        {"quiz": "exact_match,none"},
        1,
    )
