"""Starts main.py as each generation of Transformer Lab does, on the real SDK and a workspace of its own."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from tests import tiny

ROOT = Path(__file__).parents[2]
PATIENCE = 180  # Seconds. Only a hung job takes this long.

CREATE_JOB = """
import asyncio, json, sys
from lab import Experiment

async def create():
    experiment = await Experiment.create_or_get("alpha", create_new=True)
    job = await experiment.create_job()
    for key, value in json.loads(sys.argv[1]).items():
        await job.update_job_data_field(key, value)
    print(await job.get_dir())

asyncio.run(create())
"""

# The classic app names the team in a context variable, imports the plugin from the end of the path, and calls it.
CLASSIC_HARNESS = """
import sys
from lab.dirs import set_organization_id

set_organization_id("team")
sys.path.append(sys.argv[2])
import main

main.main()
"""


def sdk_folder(version):
    folder = Path(sys.prefix, "transformerlab", version)
    if not folder.is_dir():
        raise FileNotFoundError(
            f"Run `make test`, or: pip install --no-deps --target {folder} transformerlab=={version}"
        )
    return folder


class Job:
    def __init__(self, app, folder, process):
        self.app, self.folder, self.process, self.id = app, folder, process, folder.name

    @property
    def record(self):
        while not (text := (self.folder / "index.json").read_text()):  # The SDK rewrites it in place.
            time.sleep(0.01)
        return json.loads(text)

    @property
    def status(self):
        return self.record["status"]

    @property
    def data(self):
        return self.record["job_data"]

    @property
    def log(self):
        file = self.folder / f"output_{self.id}.txt"
        return file.read_text() if file.exists() else ""

    @property
    def scores(self):
        return self.app.read_scores(self.data["score"])

    @property
    def results(self):
        return json.loads((self.folder / "artifacts" / "results.json").read_text())

    @property
    def tables(self):
        """The chart's scores, the details and the scores, read as the app's viewers read them."""
        return [list(csv.DictReader(Path(path).read_text().splitlines())) for path in self.data["eval_results"]]

    def wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.process.poll() is None, self.log
            assert time.monotonic() < deadline, self.log
            time.sleep(0.05)

    def wait(self):
        self.process.wait(PATIENCE)
        return self

    def stop(self):
        self.app.stop(self)
        return self.wait()


class App:
    def __init__(self, home):
        self.home, self.workspace, self.jobs = home, home / "orgs" / "team" / "workspace", []
        self.workspace.mkdir(parents=True)
        inherited = {name: value for name, value in os.environ.items() if "TFL_" not in name}
        search_path = os.pathsep.join(map(str, (sdk_folder(self.sdk), ROOT)))
        self.environment = inherited | {"PYTHONPATH": search_path, "TFL_HOME_DIR": str(home), "HF_HUB_OFFLINE": "1"}

    def add_model(self, family, name=None):
        return Path(shutil.copytree(tiny.model(family), self.workspace / "models" / (name or f"tiny-{family}")))

    def add_adaptor(self, family, parent, name):
        return Path(shutil.copytree(tiny.adaptor(family), self.workspace / "adaptors" / parent / name))

    def create_job(self, **job_data):
        environment = self.environment | {"TFL_WORKSPACE_DIR": str(self.workspace)}
        command = [sys.executable, "-c", CREATE_JOB, json.dumps(job_data)]
        return Path(subprocess.check_output(command, env=environment, text=True).splitlines()[-1])

    def run(self, **fields):
        return self.start(**fields).wait()

    def close(self):
        for job in self.jobs:
            if job.process.poll() is None:
                job.stop()

    def _launch(self, folder, arguments, output, **variables):
        with output.open("w") as file:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self.home,
                env=self.environment | variables,
                stdout=file,
            )
        self.jobs.append(Job(self, folder, process))
        return self.jobs[-1]


class Classic(App):
    sdk = "0.0.83"
    JOBS_INDEX = '{"index": {}, "cached_jobs": {}}'

    def start(self, model, adaptor="", template=None, foundation=None, **fields):
        """`template` replaces what our form saves when nothing is touched."""
        schema = json.loads((ROOT / "index.json").read_text())["parameters"]
        template = template or {name: field["default"] for name, field in schema.items() if "default" in field}
        config = {"template_name": "Mink", "model_name": str(model), "model_adapter": adaptor, **template, **fields}
        experiment = {"config": foundation or {"foundation": str(model), "adaptor": adaptor}}
        folder = self.create_job()
        input_file = self.workspace / "plugin_input.json"
        input_file.write_text(json.dumps({"experiment": experiment, "config": config}))
        flags = config | {"experiment_name": "alpha", "input_file": input_file, "model_path": "", "job_id": folder.name}
        words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
        output = folder / f"output_{folder.name}.txt"
        (self.workspace / "experiments" / "alpha" / "jobs.json").write_text(self.JOBS_INDEX)
        return self._launch(folder, ["-c", CLASSIC_HARNESS, "--plugin_dir", str(ROOT), *words], output)

    def stop(self, job):
        record = job.record
        record["job_data"]["stop"] = True
        (job.folder / "stop.json").write_text(json.dumps(record))
        (job.folder / "stop.json").replace(job.folder / "index.json")

    def read_scores(self, score):
        return {entry["type"]: entry["score"] for entry in json.loads(score)}


class Current(App):
    sdk = "0.1.46"

    def start(self, **fields):
        folder, variables = self._queue(fields)
        command = yaml.safe_load((ROOT / "task.yaml").read_text())["run"]
        shutil.copy(ROOT / "main.py", self.home)
        variables["PATH"] = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
        return self._launch(folder, ["-m", "lab.remote_trap", "--", command], folder / "stdout.log", **variables)

    def run_here(self, **fields):
        """In this process, which has torch loaded already."""
        from dllm_runner.plugin.job_run import run_job
        from dllm_runner.plugin.jobs import CurrentJob

        folder, variables = self._queue(fields)
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            run_job(CurrentJob())
        signal.signal(signal.SIGTERM, handler)
        return Job(self, folder, None)

    def _queue(self, fields):
        """A field that is not given arrives as its declaration, as it does from the app's API."""
        declared = yaml.safe_load((ROOT / "task.yaml").read_text())["parameters"]
        values = {name: str(value) if isinstance(value, Path) else value for name, value in fields.items()}
        folder = self.create_job(task_name="Mink", parameters=declared | values)
        return folder, {"_TFL_JOB_ID": folder.name, "_TFL_EXPERIMENT_ID": "alpha", "TFL_WORKSPACE_DIR": self.workspace}

    def stop(self, job):
        wrapper = psutil.Process(job.process.pid)
        for process in (*wrapper.children(recursive=True), wrapper):
            with suppress(psutil.NoSuchProcess):
                process.terminate()

    def read_scores(self, score):
        return {label: value for label, value in score.items() if label != "discard"}
