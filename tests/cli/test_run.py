import json
import os
import pty
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from dllm_runner import cli
from dllm_runner.cli.flags import flag_of, given_options
from dllm_runner.cli.main import commands, main, parser_for
from dllm_runner.errors import Stopped
from dllm_runner.models.loading import Loader
from dllm_runner.options import SPECS, Options
from dllm_runner.results.journal import Journal
from tests import tiny

RUN = ["run", "--model", tiny.model("llada"), "--tasks", tiny.task("toy_add"), "--limit", "2"]


def test_a_pipe_gets_plain_lines(tmp_path, capsys):
    flags = ["--max_new_tokens=16", "--until", ".", "--no-apply-chat-template", "--tasks", tiny.task("toy_colour")]
    assert main([*RUN, *flags, "--output", str(tmp_path)]) == 0

    out = capsys.readouterr().out
    (line,) = (line for line in out.splitlines() if "toy_add #0" in line)
    assert all(part in line for part in ("/4]", "running 1.0000", "left", "' The answer is 5'"))
    assert "\x1b" not in out
    assert json.loads((tmp_path / "results.json").read_text())["settings"]["toy_add"]["max_new_tokens"] == 16


def test_a_terminal_gets_a_bar_and_a_table(tmp_path, monkeypatch):
    reader, writer = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with subprocess.Popen(["cat"], stdin=reader, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as screen:
        with os.fdopen(writer, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", terminal)
            assert main([*RUN, "--output", str(tmp_path)]) == 0
        os.close(reader)
        shown = screen.stdout.read().decode()
    assert all(part in shown for part in ("100%", "2/2 documents", "Std. error", "───", "Complete"))


def test_runs_that_start_in_one_second_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dllm_runner.cli.run.time", SimpleNamespace(strftime=lambda _: "2030-01-01-120000"))
    assert main([*RUN, "--seed", "1"]) == main([*RUN, "--seed", "2"]) == 0
    assert len(list(tmp_path.glob("runs/2030-01-01-120000*/results.json"))) == 2


@pytest.mark.slow
def test_demo(tmp_path, capsys):
    assert main(["demo", "--output", str(tmp_path), "--limit", "4", "--no-show-progress"]) == 0

    results = json.loads((tmp_path / "results.json").read_text())
    assert results["results"]["quiz_choice"]["acc,none"] >= 0.75
    assert results["results"]["quiz_short_answer"]["exact_match,first_word"] == 1
    assert "quiz_choice  acc" in capsys.readouterr().out


def test_tasks(capsys):
    assert main(["tasks", "mmlu_anatomy"]) == main(["tasks", "mmlu_ste?"]) == 0
    assert {"mmlu_anatomy", "mmlu_stem  (group)"} <= set(capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stpes", "4"], "Did you mean '--steps'"),
        (["--tasks", "arc_eazy"], "Did you mean 'arc_easy'"),
        (["--tasks", "missing.yaml"], "missing.yaml: No such file"),
        (["--tasks", "niah_single_1"], "sizes its prompts with a tokenizer"),
        (["--until", '["unclosed'], "a string or a list of strings"),
        (["--steps", "0"], "steps must be from 1 to"),
        (["--steps", "many"], "steps must be a whole number"),
        (["--top-p", "1.5"], "top_p must be from 0 to 1"),
        (["--temperature", "nan"], "must be a number"),
        (["--limit", "0"], "limit must be above 0"),
        (["--limit", "2.5"], "fraction up to 1.0"),
        (["--remasking", "entopy"], "Did you mean 'entropy'"),
        (["--model", "./nowhere"], "does not exist"),
        (["--model", str(tiny.TINY)], "no config.json"),
        (["--model-type", "dream"], "is a llada model"),
        (["--adaptor", tiny.adaptor("dream")], "does not fit"),
        (["--adaptor", tiny.model("llada")], "not an adaptor"),
        (["--model", "distilbert/distilgpt2", "--steps", "4"], "cannot apply to the backend hf"),
        (["--model", tiny.model("bert"), "--cache", "dual"], "--cache none"),
        (["--max-new-tokens", "5000"], "leaves no room"),
        (["--primary-metric", "exact_mach"], "Did you mean 'exact_match'"),
        (["--data-dir", "nowhere"], "not a folder"),
        (["--device", "gpu"], "device must be"),
        (["--device", "cuda:99"], "no cuda:99" if torch.cuda.is_available() else "no CUDA GPU"),
    ],
)
def test_bad_input_gets_one_message_before_any_weight_loads(flags, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Loader, "load", lambda *_: pytest.fail("weights were loaded"))

    assert main([*RUN, "--output", str(tmp_path / "run"), *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("typed", "stops"),
    [
        (r"\n\n", ("\n\n",)),
        (r'[ "\n", "Q:" ]', ("\n", "Q:")),
        (r"['\n', 'Q:']", ("\n", "Q:")),
        (r'["\\nabla"]', (r"\nabla",)),
        ("[DONE]", ("[DONE]",)),
        ("[]", ()),
    ],
)
def test_stop_strings_as_people_type_them(typed, stops):
    assert Options.parse(given_options(parser_for("run").parse(["--until", typed]))).until == stops


def help_of(capsys, *words):
    with pytest.raises(SystemExit, match="0"):
        main(list(words))
    return capsys.readouterr().out


@pytest.mark.parametrize("command", ["run", "sweep", "demo"])
def test_the_help_is_one_screen_with_an_example_and_help_all_has_everything(command, capsys):
    lines = help_of(capsys, command, "--help").splitlines()
    assert len(lines) <= 28
    assert max(map(len, lines)) <= 100
    assert 12 <= sum(line.startswith("  --") for line in lines) <= 20
    (example,) = (shlex.split(line) for line in lines if line.startswith(f"  dllm-eval {command} "))
    assert Options.parse(given_options(parser_for(command).parse(example[2:]))).output
    assert set(map(flag_of, SPECS)) <= set(re.findall(r"--[\w-]+", help_of(capsys, command, "--help-all")))


def test_a_module_is_all_that_a_command_needs(tmp_path, monkeypatch, capsys):
    (tmp_path / "say_hello.py").write_text(
        '"""Greet someone."""\n'
        "def add_arguments(parser): parser.add_argument('name')\n"
        "def run(arguments): print('Hello', arguments.name)\n"
    )
    monkeypatch.setattr(cli, "__path__", [*cli.__path__, str(tmp_path)])
    assert main(["--help"]) == main(["say-hello", "Ada"]) == 0
    assert re.search("say-hello +Greet someone.*Hello Ada", capsys.readouterr().out, re.DOTALL)


def test_help_and_mistakes_import_nothing_slow():
    script = f"""
import contextlib, sys
from dllm_runner.cli.main import main
assert main(["--help"]) == 0 and main(["rnu"]) == main(["run", "--stpes"]) == main(["run", "--steps", "0"]) == 2
for command in {[command for command in commands() if command != "harness"]}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert not sys.modules.keys() & {{"torch", "lm_eval", "numpy", "transformers"}}
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize("flags", [[], ["--output", "my run", "--overwrite"]])
def test_a_stopped_run_prints_the_command_that_resumes_it(tmp_path, monkeypatch, capsys, flags):
    monkeypatch.chdir(tmp_path)
    append = Journal.append

    def save_and_stop(*arguments):
        append(*arguments)
        raise Stopped

    words = ["run", "--model", tiny.model("bert"), "--tasks", tiny.task("toy_add"), "--limit", "2", *flags]
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", save_and_stop)
        assert main(words) == 130
    program, *words = shlex.split(re.search("To resume: (.*)", capsys.readouterr().err)[1])
    assert (program, main(words)) == ("dllm-eval", 0)
    assert "Resuming: 1 of 2" in capsys.readouterr().out
