"""What the commands print, and what happens when nobody reads it."""

import os
import re
import sys

import pytest

from dllm_runner.cli.main import main
from dllm_runner.options.recipes.reading import recipe_names
from tests import tiny

NAME = "a\x1b[2J\x9b\x07b"


@pytest.mark.parametrize(
    "command",
    [
        "report {run} --plots png",
        "report {run}/missing",
        "compare {run} {run}",
        "compare {run} {run} --markdown",
        *(f"table {{run}} --format {form}" for form in ("text", "markdown", "csv")),
    ],
)
def test_a_control_character_in_a_folders_name_is_spelled_out(make_run, capsys, command):
    run = make_run(NAME, {"quiz": [1, 0]})
    main([word.format(run=run) for word in command.split()])
    printed = "".join(capsys.readouterr())
    assert "x1b" in printed
    assert printed.replace("\n", "").isprintable()


def test_without_progress_the_scores_are_still_printed(tmp_path, capsys):
    (tmp_path / "replies.jsonl").write_text('{"doc_id": 0, "reply": "The answer is 5"}')
    words = ["score", "--task", tiny.task("toy_add"), "--replies", str(tmp_path / "replies.jsonl")]
    assert main([*words, "--output", str(tmp_path / NAME), "--no-show-progress"]) == 0
    out, error = capsys.readouterr()
    scores, closing = out.splitlines()
    assert re.fullmatch(r"toy_add  exact_match,number  \d\.0000 \(partial\)", scores)
    assert closing.startswith("Complete") and closing.isprintable()
    assert "documents have no reply" in error


def test_every_recipes_name_stands_apart_from_its_description(capsys):
    assert main(["recipes"]) == 0
    lines = capsys.readouterr().out.splitlines()[1 : 1 + len(recipe_names())]
    assert [line.split()[0] for line in lines] == recipe_names()
    assert len({re.match(r"  \S+  +", line).end() for line in lines}) == 1


@pytest.mark.parametrize("command", ["recipes", "compare {run} {run}", "table {run}"])
def test_a_pipe_that_nobody_reads_is_no_error(make_run, monkeypatch, command):
    run = make_run("run", {"quiz": [1, 0]})
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main([word.format(run=run) for word in command.split()]) == 0
