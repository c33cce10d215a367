"""A form that was saved with a release keeps its meaning, whichever fields today's form shows."""

import json
import shutil
from pathlib import Path

import pytest

from tests.plugin import conftest as _  # noqa: F401  Puts Transformer Lab's SDK on the path.
from tests.plugin.apps import Classic, Current
from tests.releases.checks import assert_only_added_to, assert_same_run, read_json


def open_app(kind, stored):
    app = kind(stored)
    shutil.copytree(stored / "workspace", app.workspace, dirs_exist_ok=True)
    shutil.copytree(stored / "finished", app.workspace / "jobs" / "7" / "artifacts")
    app.add_model("llada")
    app.add_adaptor("llada", "tiny-llada", "colours")
    return app


@pytest.mark.parametrize("version", ["0.30", "0.40"])
@pytest.mark.parametrize("name", ["every-field", "sweep", "job"])
def test_each_value_takes_effect(stored, monkeypatch, name, version):
    from dllm_runner.plugin.job_input import read_input
    from dllm_runner.plugin.workspace import Workspace

    workspace = open_app(Current, stored).workspace
    monkeypatch.setenv("TFL_WORKSPACE_DIR", str(workspace))
    text = Path("templates", f"{name}.json").read_text().replace(str(stored / "workspace"), str(workspace))
    template = json.loads(text)
    form = template[version]
    if version == "0.30":  # That app saves these two under its own names.
        form |= {"model": form["model_name"], "adaptor": form["model_adapter"]}

    job = read_input(form, Workspace(), "alpha", print)

    if form.get("dataset_name"):  # Its test.csv is now scored as a copy that has the data set's name.
        *others, original = template["meaning"]["options"]["tasks"]
        copy = job.folder / "data" / f"{form['dataset_name']}.csv"
        assert copy.read_bytes() == Path(original).read_bytes()
        template["meaning"]["options"]["tasks"] = [*others, str(copy)]
    # Among the options is the run folder, where a job that is queued again finds the answers of the last.
    assert template["meaning"] == {
        "options": json.loads(json.dumps(job.options.given())),
        "compare_with": list(job.baselines),
        "vary": job.vary,
        "y_max": job.y_max,
    }


@pytest.mark.parametrize("version", [pytest.param("0.30", marks=pytest.mark.slow), "0.40"])
@pytest.mark.slow
def test_a_stopped_job_resumes_when_its_template_is_queued_again(stored, version):
    form = read_json("templates/job.json")[version]
    [before] = (path.read_bytes() for path in stored.glob("workspace/*/*/journal.jsonl"))
    if version == "0.30":
        job = open_app(Classic, stored).run(model=form["model_name"], adaptor=form["model_adapter"], template=form)
    else:
        job = open_app(Current, stored).run_here(**form)

    assert job.status == "COMPLETE", job.log
    assert_only_added_to(job.folder / "artifacts" / "journal.jsonl", before)
    assert_same_run(job.folder / "artifacts", stored / "from-job")
