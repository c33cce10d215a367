"""A user's own lm-eval model class, as --backend FILE.py:CLASS."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from dllm_runner import UserError, evaluate
from dllm_runner.cli.main import main
from tests import tiny

GUIDE = (Path(__file__).parents[3] / "docs" / "baselines.md").read_text()
(SOURCE,) = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
METHOD = """
from transformers import AutoTokenizer
def load(folder): return None, folder and AutoTokenizer.from_pretrained(folder)
def decode(network, tokenizer, prompt, length, steps): return " The dog likes the elk."
"""
RUN = {"tasks": tiny.task("toy_add"), "limit": 2, "until": "elk", "show_progress": False}


@pytest.fixture
def mine(tmp_path):
    """The guide's class, in a file that leaves a mark when it is executed."""
    path = tmp_path / "my code" / "mine.py"
    path.parent.mkdir()
    path.write_text(f"open({str(tmp_path / 'executed')!r}, 'w').close()\n{SOURCE}")
    path.with_name("my_method.py").write_text(METHOD)
    return path


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_its_passes_and_tokens_are_counted_and_nothing_is_marked_exact(mine, has_tokenizer, tmp_path, capsys):
    if not has_tokenizer:  # The one in the model's folder serves instead.
        edit(mine, "self.tokenizer", "self.words")
    words = ["--tasks", RUN["tasks"], "--limit=2", "--until=elk", "--output", str(tmp_path / "run")]
    words += ["--model", tiny.model("bert"), "--backend", f"{mine}:Mine", "--backend-args", "steps=4"]
    assert main(["run", *words]) == 0

    results = json.loads((tmp_path / "run" / "results.json").read_text())
    cost, tokens = (
        results["cost"]["toy_add"],
        len(tiny.load(tiny.model("bert"))[0].tokenizer.encode(" The dog likes the ")),
    )
    assert (cost["forward_passes"], cost["reply_tokens"], cost["tokens_per_forward"]) == (8, 2 * tokens, tokens / 4)
    assert results["settings"]["toy_add"]["exact"] is False and results["model"]["backend"] == "mine.py:Mine"
    assert "approximate" in capsys.readouterr().out


def test_without_any_tokenizer_there_is_no_tokens_per_pass(mine):
    edit(mine, "pretrained,", "pretrained=None,")
    cost = evaluate(backend=f"{mine}:Mine", **RUN)["cost"]["toy_add"]
    assert cost["forward_passes"] == 128 and "tokens_per_forward" not in cost


def test_its_likelihoods_are_not_taken_for_exact(mine):
    edit(mine, "raise NotImplementedError", "return [(-len(request.args[1]), False) for request in requests]")
    results = evaluate(tiny.model("bert"), tiny.task("toy_colour"), backend=f"{mine}:Mine", limit=2)
    (settings,) = results["settings"].values()
    assert results["status"] == "complete" and not settings["exact"] and "exact_likelihood" not in settings


def test_saved_answers_are_tied_to_its_source_its_modules_and_its_weights(mine, tmp_path):
    model = shutil.copytree(tiny.model("bert"), tmp_path / "model")
    options = RUN | {"model": model, "output": tmp_path / "run"}
    evaluate(backend=f"{mine}:Mine", **options)
    moved = shutil.copytree(mine.parent, tmp_path / "moved") / "mine.py"
    assert evaluate(backend=f"{moved}:Mine", **options)["status"] == "complete"

    for file in (mine, mine.with_name("my_method.py"), model / "model.safetensors"):
        content = file.read_bytes()
        file.write_bytes(content + b"\n")
        with pytest.raises(UserError, match="--overwrite"):
            evaluate(backend=f"{mine}:Mine", **options)
        file.write_bytes(content)


def test_it_runs_only_when_the_user_names_it(mine, tmp_path, capsys):
    run, scored = tmp_path / "run", str(tmp_path / "scored")
    evaluate(tiny.model("bert"), backend=f"{mine}:Mine", output=run, **RUN)
    (tmp_path / "executed").unlink()
    mine.write_text(f"{mine.read_text()}\n")  # Otherwise this process would not have to execute it again.
    for words in (["report", str(run)], ["score", str(run), "--output", scored], ["compare", str(run), scored]):
        assert main(words) == 0
    repeat = ["run", "--recipe", str(run / "recipe.yaml"), "--allow-code-execution"]
    assert main([*repeat, "--model", tiny.model("bert"), "--max-new-tokens=4", "--output", str(run)]) == 2

    recipe = yaml.safe_load((run / "recipe.yaml").read_text())
    recipe["options"]["backend"] = f"{mine}:Mine"
    (run / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    capsys.readouterr()
    assert main([*repeat, "--output", str(tmp_path / "again")]) == 2
    assert "backend" in capsys.readouterr().err and not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("name", "change", "options", "message"),
    [
        ("", (), {}, r"mine.py:CLASS"),
        (":Mien", (), {}, "no class 'Mien'. Did you mean 'Mine'"),
        (":Reply", (), {}, "no lm-eval model class"),
        (":Mine", ("import my_method", "import absent"), {}, r"backend's file .*line \d+, does not load"),
        (":Mine", ("loglikelihood_rolling =", "other ="), {}, "lacks loglikelihood_rolling"),
        (":Mine", (), {"backend_args": "stepz=1"}, "Cannot start.*stepz"),
        (":Mine", (), {"steps": 4}, "steps cannot apply"),
        (":Mine", (), {"apply_chat_template": True}, "no apply_chat_template method"),
        (":Mine", ("return replies", "return replies[1:]"), {}, "Return a string for each request"),
        (":Mine", ("forward_passes = self.steps", "forward_passes = 'many'"), {}, "forward_passes='many'"),
    ],
)
def test_mistakes_get_a_message(mine, name, change, options, message):
    if change:
        edit(mine, *change)
    with pytest.raises(UserError, match=message):
        evaluate(tiny.model("bert"), backend=f"{mine}{name}", **RUN, **options)
