"""A user's sampler from the ways in: runs, recipes, sweeps, replicas and `generate`."""

import base64
import gzip
import io
import json
import re
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from dllm_runner import DiffusionLM, UserError, evaluate, generate
from dllm_runner.cli.main import main
from dllm_runner.models import loading
from dllm_runner.options import Options
from dllm_runner.report.paper_table import build_table
from dllm_runner.samplers.loading import load_sampler
from tests import tiny

GUIDE = (Path(__file__).parents[2] / "docs" / "samplers.md").read_text()
SOURCE = "\n".join(re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL))
MODEL = {"model": tiny.model("llada"), "max_new_tokens": 16, "block_length": 8}
RUN = MODEL | {"tasks": tiny.task("toy_add"), "limit": 3, "show_progress": False}
STORY = "Q: Tell a story about the pig.\nA:"


def flags(options):
    return [f"--{name}={value}" for name, value in options.items() if name != "show_progress"]


def replies(folder):
    return [sample["replies"] for sample in tiny.read_lines(folder / "samples.jsonl")]


@pytest.fixture
def mine(tmp_path):
    """The guide's samplers, in a file that leaves a mark when it is executed."""
    path = tmp_path / "my code" / "mine.py"
    path.parent.mkdir()
    path.write_text(f"open({str(tmp_path / 'executed')!r}, 'w').close()\n{SOURCE}")
    return path


@pytest.mark.parametrize(
    "given",
    ["count=4,order=left to right", '{"count": 4, "order": "left to right"}', ["count=4", "order=left to right"]],
)
def test_arguments_are_pairs_json_or_a_dict(given):
    assert Options(sampler_args=given) == Options(sampler_args={"count": 4, "order": "left to right"})


def test_a_run_names_its_sampler_keeps_a_copy_and_never_reuses_an_edited_ones_answers(mine, tmp_path, capsys):
    output = tmp_path / "run"
    words = ["run", *flags(RUN), "--sampler", f"{mine}:two_at_a_time", "--output", str(output), "--sampler-args"]
    assert main([*words, "count=4"]) == 0
    (settings,) = json.loads((output / "results.json").read_text())["settings"].values()
    assert (settings["sampler"], settings["sampler_args"], settings["exact"]) == (
        "mine.py:two_at_a_time",
        {"count": 4},
        False,
    )
    assert [copy.read_text() for copy in output.rglob("*.py")] == [mine.read_text()]
    assert main([*words, "count=4"]) == 0
    assert "3 of 3 answers are in the journal" in capsys.readouterr().out
    assert main([*words, "count=2"]) == 2

    mine.write_text(mine.read_text().replace("proposals[chosen]", "proposals[chosen] * 0 + 310"))
    assert main([*words, "count=4"]) == 2
    assert "sampler_digest" in capsys.readouterr().err
    assert main([*words, "count=4", "--overwrite"]) == 0
    assert replies(output) == [[" The" * 16]] * 3
    assert [copy.read_text() for copy in output.rglob("*.py")] == [mine.read_text()]


def test_no_reader_of_a_run_executes_its_sampler_and_its_recipe_needs_consent(mine, tmp_path, capsys):
    run, again = str(tmp_path / "run"), str(tmp_path / "again")
    evaluate(**RUN, sampler=f"{mine}:two_at_a_time", sampler_args={"count": 8}, output=run)
    (tmp_path / "executed").unlink()
    mine.unlink()
    for words in (
        ["report", run],
        ["score", run, "--output", str(tmp_path / "scored")],
        ["compare", run, str(tmp_path / "scored")],
    ):
        assert main(words) == 0
    repeat = ["run", "--recipe", f"{run}/recipe.yaml", "--output", again]
    assert main([*repeat, "--allow-code-execution"]) == 2
    copy = re.search(r"--sampler (\S+)", capsys.readouterr().err)[1]
    assert main([*repeat, "--sampler", "off"]) == 0
    assert not (tmp_path / "executed").exists()

    assert main([*repeat, "--sampler", copy, "--overwrite"]) == 0
    (settings,) = json.loads(Path(again, "results.json").read_text())["settings"].values()
    assert (settings["sampler_args"], replies(Path(again))) == ({"count": 8}, replies(Path(run)))


def test_a_module_beside_the_file_is_part_of_the_sampler(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "nowhere")  # Restores the path afterwards.
    (tmp_path / "torch").mkdir()  # A folder of data, with the name of a library.
    (tmp_path / "one.py").write_text(
        "import torch\nfrom my_words import WORD\ndef same(step): return step.tokens * 0 + WORD"
    )
    found = []
    for word in (310, 361):
        (tmp_path / "my_words.py").write_text(f"WORD = {word}")
        sampler = f"{tmp_path / 'one.py'}:same"
        found += [load_sampler(sampler).digest, *generate(**MODEL, prompts=STORY, sampler=sampler)]
    assert found[1::2] == [" The" * 16, " pig" * 16] and found[0] != found[2]


def test_a_function_is_identified_by_what_it_closes_over():
    def making(word):
        return lambda step, shift=0: step.tokens * 0 + word + shift

    functions = (making(310), making(310), making(361), partial(making(310), shift=1))
    first, same, *others = (load_sampler(Options(sampler=function).sampler).digest for function in functions)
    assert first == same and len({first, *others}) == 3


def test_an_exception_names_the_line_and_the_document_and_loses_nothing(mine, tmp_path, capsys):
    second = tiny.read_lines(tiny.TINY / "tasks" / "add.jsonl")[1]["question"]
    mine.write_text(
        f"{SOURCE}\ndef picky(step):\n    assert {second!r} not in step.canvas.decode(step.canvas.prompt[-16:])\n"
        "    return two_at_a_time(step)\n"
    )
    assert (
        main(["run", *flags(RUN), "--batch-size=1", "--sampler", f"{mine}:picky", "--output", str(tmp_path / "run")])
        == 2
    )
    message = capsys.readouterr().err
    assert "document 1 of toy_add" in message and f"{mine}, line {SOURCE.count(chr(10)) + 3}: assert" in message
    assert len(replies(tmp_path / "run")) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": "klas"}, "Did you mean 'klass'"),
        ({"sampler": "absent.py:f"}, "does not exist"),
        ({"sampler": "{}:two_at_a_tim"}, "Did you mean 'two_at_a_time'"),
        ({"sampler": "{}:two_at_a_time", "sampler_args": "cont=1"}, "Did you mean 'count'"),
        ({"sampler": "klass", "sampler_args": "0.9"}, "name=value"),
        ({"sampler_args": "count=1"}, "no sampler"),
    ],
)
def test_mistakes_are_refused_before_the_weights_load(mine, monkeypatch, options, message):
    monkeypatch.delattr(loading.Loader, "load")
    with pytest.raises(UserError, match=message):
        evaluate(**RUN, **{name: value.format(mine) for name, value in options.items()})


@pytest.mark.slow
def test_one_sweep_draws_the_curves_on_a_model_that_loads_once(mine, tmp_path, monkeypatch):
    loads, load = [], loading._load_base
    monkeypatch.setattr(loading, "_load_base", lambda *arguments: loads.append(1) or load(*arguments))
    curves = ["--curve", f"{mine}:two_at_a_time", "count=2,8", "--curve", "entropy_bounded", "--vary", "threshold=0.9"]
    assert main(["sweep", *flags(RUN | {"limit": 2}), *curves, "--output", str(tmp_path / "sweep")]) == 0

    points = json.loads((tmp_path / "sweep" / "sweep.json").read_text())["tasks"]["toy_add"]["points"]
    assert [list(point["values"].values()) for point in points] == [
        [],
        ["0.9"],
        *(["mine.py:two_at_a_time", count] for count in ("2", "8")),
        *(["entropy_bounded", gamma] for gamma in ("0.001", "0.1", "1")),
    ]
    assert points[3]["tokens_per_forward"] == pytest.approx(4 * points[2]["tokens_per_forward"])
    assert len(loads) == 1 and "image/svg+xml" in (tmp_path / "sweep" / "sweep.html").read_text()
    assert "entropy_bounded gamma=0.1" in [row.name for row in build_table(tmp_path / "sweep").rows]


@pytest.mark.slow
def test_a_sweep_draws_the_samplers_that_reach_inside_beside_the_others(mine, tmp_path):
    curves = [["--curve", f"{mine}:most_watched", "count=2,4"], ["--curve", "dkv_cache", "cache_steps=4"]]
    curves += (["--curve", name] for name in ("remix", "dawn", "streaming"))
    options = flags(RUN | {"limit": 1, "max_new_tokens": 8, "output": tmp_path / "sweep", "vary": "threshold=0.9"})
    assert main(["sweep", *options, *(word for curve in curves for word in curve)]) == 0

    points = json.loads((tmp_path / "sweep" / "sweep.json").read_text())["tasks"]["toy_add"]["points"]
    drawn = Counter(point["values"].get("sampler") for point in points if point["passes_per_request"])
    assert drawn == {None: 2, "mine.py:most_watched": 2, "dkv_cache": 1, "remix": 3, "dawn": 3, "streaming": 3}


def test_the_guides_samplers_with_a_cache_and_a_group(mine):
    assert generate(**MODEL, prompts=STORY, sampler=f"{mine}:nearby")[0].startswith(" The pig")
    assert len(set(generate(**MODEL, prompts=[STORY] * 3, sampler=f"{mine}:different_openings"))) == 3


@pytest.mark.slow
def test_vary_takes_a_samplers_argument(mine, tmp_path):
    words = ["--sampler", f"{mine}:two_at_a_time", "--vary", "sampler_args.count=2,4", "--output", str(tmp_path / "s")]
    assert main(["sweep", *flags(RUN | {"limit": 1}), *words]) == 0
    runs = [json.loads(path.read_text()) for path in sorted((tmp_path / "s").glob("*/results.json"))]
    assert [run["settings"]["toy_add"]["sampler_args"] for run in runs] == [{"count": 2}, {"count": 4}]


@pytest.mark.slow
def test_replicas_get_a_function(tmp_path):
    count = 2

    def own(step):
        proposals = step.propose()
        return step.with_proposals(proposals, step.canvas.rank(proposals)[:count])

    for name, device in (("one", "cpu"), ("two", "cpu,cpu")):
        options = RUN | {
            "limit": 40,
            "temperature": 1.5,
            "batch_size": 1,
            "max_new_tokens": 256,
            "logits_eos_inf": True,
        }
        evaluate(**options | {"until": []}, sampler=own, device=device, output=tmp_path / name)
    assert replies(tmp_path / "one") == replies(tmp_path / "two")


def test_lm_evals_model_takes_a_sampler():
    from lm_eval.api.instance import Instance

    model = DiffusionLM(**MODEL, sampler=lambda step, word: step.tokens * 0 + word, sampler_args="word=361")
    assert model.generate_until([Instance("generate_until", {}, (STORY, {}), 0)]) == [" pig" * 16]


def test_generate_gives_the_authors_replies_from_python_and_stdin(monkeypatch, capsys):
    cases = tiny.cases("generation", "llada", False)
    case = next(case for case in cases if case["chat"])
    options = {"model": tiny.model("llada"), "block_length": case["settings"]["max_new_tokens"]} | case["settings"]
    assert generate(prompts=[case["question"]] * 2, apply_chat_template=True, **options) == [case["reply"]] * 2

    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(f"{case['question']}\n".encode())))
    assert main(["generate", "--apply-chat-template", *flags({k: v for k, v in options.items() if v is not True})]) == 0
    assert capsys.readouterr().out == case["reply"] + "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_prompt_piped_from_a_windows_file_is_the_typed_one(encoding, monkeypatch, tmp_path):
    command = ["generate", "--model", str(tiny.model("llada")), "--max-new-tokens", "2", "--html"]
    saved = io.BytesIO("Q: café?\r\nA:\r\n\r\n".encode(encoding))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(saved, newline="\n"))
    assert main([*command, str(tmp_path / "piped.html")]) == 0
    assert main([*command, str(tmp_path / "typed.html"), "Q: café?\nA:"]) == 0
    assert (tmp_path / "piped.html").read_text() == (tmp_path / "typed.html").read_text()


def test_an_empty_pipe_is_no_prompt(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    assert main(["generate", "--model", str(tiny.model("llada"))]) != 0
    assert "Nothing was piped in" in capsys.readouterr().err


def test_generate_fills_a_gap_and_runs_the_guides_lower_level(mine):
    options = MODEL | {"max_new_tokens": 1, "sampler": f"{mine}:left_to_right"}
    assert generate(prompts=[f"{STORY} The<gap> sees the cat.", f"{STORY}<gap> pig sees the cat."], **options) == [
        " pig",
        " The",
    ]


def test_generate_answers_a_document_as_a_run_does_and_writes_the_replay(tmp_path, capsys):
    options = MODEL | {"temperature": 3, "sampler": "remdm"}
    evaluate(**RUN | options, output=tmp_path / "run")
    words = ["--task", RUN["tasks"], "--doc", "2", "--html", str(tmp_path / "replay.html")]
    assert main(["generate", *flags(options), *words]) == 0
    assert [capsys.readouterr().out.removesuffix("\n")] == replies(tmp_path / "run")[2]
    packed = re.search(r'id="data">([^<]+)', (tmp_path / "replay.html").read_text())[1]
    trace = json.loads(gzip.decompress(base64.b64decode(packed)))[0]["trace"]
    assert any(trace["runners_up"]) and trace["taken_back"]
