"""The commands of the walkthrough and of the README print what those pages show."""

import re
import shlex
from pathlib import Path
from string import Template

import pytest

from dllm_runner.cli.main import main

ROOT = Path(__file__).parents[2]
# A duration, a rate, or the last three cells of a table's row: its rate, latency and speed-up.
TIME = re.compile(r"\d+:\d\d:\d\d|[\d.,]+ tokens per second|[\d.]+ +[\d.]+ +[\d.]+×")


def steps(page):
    """Each command in the page's console blocks, with the lines that are shown under it."""
    for block in re.findall(r"^```console\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL):
        for step in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
            command, *shown = step.splitlines()
            yield command, shown


def substance(text):
    """The words and numbers, without times, table rules or line breaks."""
    return " ".join(re.sub("[\u2500-\u257f]", " ", TIME.sub("TIME", text)).split())


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """One for all the pages, so that the README's runs resume from the walkthrough's."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("tests", "examples"):
        (folder / name).symlink_to(ROOT / name)
    return folder


@pytest.mark.parametrize("page", ["docs/walkthrough.md", "README.md", "docs/prompts.md"])
@pytest.mark.slow
def test_each_command_prints_what_is_shown(page, checkout, monkeypatch, capsys):
    monkeypatch.chdir(checkout)
    variables, checked = {}, 0
    for command, shown in steps(ROOT / page):
        program, *words = shlex.split(Template(command).substitute(variables))
        if program != "dllm-eval":
            variables.update([program.split("=")])
            continue
        assert main(words) == 0, command
        printed = capsys.readouterr().out
        for line in (line for line in shown if substance(line) not in ("", "...")):
            assert f" {substance(line)} " in f" {substance(printed)} ", f"`{command}` prints:\n{printed}"
            checked += 1
    assert checked
