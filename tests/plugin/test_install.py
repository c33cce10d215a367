"""`dllm-eval install-plugin`, and setup.sh."""

import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from dllm_runner.cli.main import main
from tests.plugin.apps import ROOT

COMMON = {"main.py", "setup.sh", "info.md", "pyproject.toml", "dllm_runner"}


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("store", ["src/transformerlab/plugins", "api/transformerlab/plugins"])
def test_the_builtin_plugin_is_replaced_by_a_clean_copy(tmp_path, monkeypatch, store):
    plugin = tmp_path / store / "dllm_evaluator"
    plugin.mkdir(parents=True)
    (plugin / "index.json").write_text(json.dumps({"uniqueId": "dllm_evaluator", "version": "0.0.5"}))
    monkeypatch.setenv("TFL_HOME_DIR", str(tmp_path))

    assert main(["install-plugin"]) == 0
    (plugin / "dllm_runner" / "from_an_older_release.py").touch()
    assert main(["install-plugin", "--app", str(tmp_path)]) == 0

    assert names_in(plugin) == COMMON | {"index.json"}
    assert names_in(plugin.parent) == {"dllm_evaluator"}
    assert (plugin / "index.json").read_text() == (ROOT / "index.json").read_text()
    assert not [*plugin.rglob("__pycache__"), *plugin.rglob("from_an_older_release.py")]


def test_a_task_folder_has_no_index_json(tmp_path):
    assert main(["install-plugin", "--task", str(tmp_path / "task")]) == 0

    assert names_in(tmp_path / "task") == COMMON | {"task.yaml"}
    assert not list(tmp_path.rglob("index.json"))


@pytest.mark.parametrize("theirs", ["notes.txt", "main.py"])
def test_other_peoples_files_are_never_replaced(tmp_path, capsys, theirs):
    (tmp_path / theirs).write_text("mine")

    assert main(["install-plugin", "--task", str(tmp_path)]) == 2
    assert "would be lost" in capsys.readouterr().err
    assert (tmp_path / theirs).read_text() == "mine"


def test_no_app_is_a_clear_error(tmp_path, capsys):
    assert main(["install-plugin", "--app", str(tmp_path)]) == 2
    assert "--task DIR" in capsys.readouterr().err


def run_setup(tmp_path, uv_script):
    """With this environment's Python, and a uv that installs nothing."""
    (tmp_path / "uv").write_text(f"#!/bin/bash\n{uv_script}\n")
    (tmp_path / "uv").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), f"{sys.prefix}/bin", os.defpath])
    return subprocess.run(["bash", ROOT / "setup.sh"], cwd=tmp_path, env={"PATH": path}, capture_output=True, text=True)


def test_setup_asks_for_the_dependencies_and_holds_torch_where_it_is(tmp_path):
    done = run_setup(tmp_path, 'cat "${@: -1}"')

    assert done.returncode == 0, done.stderr
    assert {f"torch=={version('torch')}", "lm_eval[ifeval,math]==0.4.13"} <= set(done.stdout.splitlines())


def test_a_failed_setup_says_what_to_do(tmp_path):
    done = run_setup(tmp_path, "exit 1")

    assert done.returncode == 1
    assert "setup failed" in done.stderr
    assert "Check the network" in done.stderr
