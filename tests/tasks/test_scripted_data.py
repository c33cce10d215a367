"""A data set that the Hub holds as a loading script is read from its data file."""

import json
import re

import pytest

from dllm_runner.options import Options
from dllm_runner.tasks import data
from dllm_runner.tasks.catalog.selection import select
from dllm_runner.tasks.loading import load_task

ROW = {
    "task_id": "SingleLineInfilling/HumanEval/0/L0",
    "entry_point": "double",
    "prompt": "def double(x):\n",
    "suffix": "    return y\n",
    "canonical_solution": "    y = 2 * x\n",
    "test": "def check(f):\n    assert f(1) == 2",
}


@pytest.mark.parametrize("name", ["humaneval_fim", "humaneval_single_line_infilling"])
@pytest.mark.parametrize("downloaded", [True, False])
def test_infilling_reads_its_json_lines_at_a_pinned_revision(tmp_path, monkeypatch, name, downloaded):
    (folder := tmp_path / "loubnabnl/humaneval_infilling/data").mkdir(parents=True)
    (folder.parent / "humaneval_infilling.py").write_text("raise SystemExit")
    (folder / "HumanEval-SingleLineInfilling.jsonl").write_text(json.dumps(ROW) + "\n")

    def download(repository, file, repo_type, revision):
        assert not downloaded and repo_type == "dataset" and re.fullmatch("[0-9a-f]{40}", revision)
        return tmp_path / repository / file

    monkeypatch.setattr(data, "hf_hub_download", download)
    options = Options(allow_code_execution=True, sandbox="subprocess", data_dir=str(tmp_path) if downloaded else None)
    assert list(load_task(select([name], ()).tasks[name], options, print).eval_docs) == [ROW]
