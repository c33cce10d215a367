"""Whole runs of samplers that import modules and read files while they decode."""

import json

import pytest
import torch

from dllm_runner import UserError, evaluate
from dllm_runner.cli.main import main
from tests import tiny

RUN = {"model": tiny.model("llada"), "tasks": tiny.task("toy_add"), "limit": 2, "max_new_tokens": 16}
FILL = """
def fill(step):
    import settings

    return step.with_proposals(step.propose(), range(min(settings.COUNT, len(step.masks))))
"""


@pytest.mark.slow
def test_two_samplers_in_one_sweep_each_import_their_own_module(tmp_path):
    for name, count in (("slow", 1), ("fast", 8)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine.py").write_text(FILL)
        (tmp_path / name / "settings.py").write_text(f"COUNT = {count}")
    vary = f"sampler={tmp_path}/slow/mine.py:fill,{tmp_path}/fast/mine.py:fill"
    flags = [f"--{name}={value}" for name, value in RUN.items()]
    assert main(["sweep", *flags, "--vary", vary, "--output", str(tmp_path / "out")]) == 0
    points = json.loads((tmp_path / "out" / "sweep.json").read_text())["tasks"]["toy_add"]["points"]
    assert [point["passes_per_request"] for point in points] == [16, 2]


def test_answers_are_not_reused_once_the_samplers_head_is_retrained(tmp_path):
    (tmp_path / "mine.py").write_text("import torch\ndef same(step, head): return step.tokens * 0 + torch.load(head)")
    options = {"sampler": f"{tmp_path}/mine.py:same", "sampler_args": {"head": str(tmp_path / "head.pt")}}

    def run(**more):
        evaluate(**RUN, **options, output=tmp_path / "run", show_progress=False, **more)
        return tiny.read_lines(tmp_path / "run" / "samples.jsonl")[0]["replies"]

    torch.save(torch.tensor(310), tmp_path / "head.pt")
    assert run() == run() == [" The" * 16]
    torch.save(torch.tensor(361), tmp_path / "head.pt")
    with pytest.raises(UserError, match=r"read .*head\.pt, and that file has changed"):
        run()
    assert run(overwrite=True) == [" pig" * 16]
