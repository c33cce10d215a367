"""main.py in a process of its own, as each app starts it. A job costs ten seconds, so each one serves many checks."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

from tests import tiny
from tests.plugin.apps import PATIENCE, ROOT, Classic

# As the built-in plugin's form saved it, with only the task picked.
BUILTIN_TEMPLATE = {
    "model_type": "llada", "tasks": [tiny.task("toy_colour")], "limit": 1, "steps": 128, "max_new_tokens": 128,
    "block_length": 32, "cfg_scale": 0, "temperature": 0, "top_p": 0.95, "mc_num": 1, "num_fewshot": 0,
    "apply_chat_template": False,
}  # fmt: skip


def write_task(folder, name, rows, **changes):
    """A variant of toy_add."""
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = yaml.safe_load(Path(tiny.task("toy_add")).read_text())
    config |= {"task": name, "dataset_kwargs": {"data_files": {"test": f"{name}.jsonl"}}} | changes
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return str(folder / f"{name}.yaml")


@pytest.mark.slow
def test_a_job_leaves_its_log_scores_tables_and_provenance(app):
    model = app.add_model("llada")
    earlier = {"model_name": "tiny-llada", "dataset": "kept", "evaluations": [{"job_id": "0"}]}
    (model / "_tlab_provenance.json").write_text(json.dumps(earlier))
    empty = dict.fromkeys(("adaptor", "num_fewshot", "steps", "temperature", "mc_num", "batch_size", "until"), "")

    job = app.run(model=model, tasks=tiny.task("toy_colour"), limit=1, apply_chat_template="False", **empty)

    assert (job.status, job.record["progress"], job.process.returncode) == ("COMPLETE", 100, 0), job.log
    row = "tiny-llada, no adaptor: toy_colour 100.0%. Settings: apply_chat_template=off."
    assert job.data["completion_details"] == row
    assert list(job.scores.values()) == [1.0]
    settings = job.results["settings"]["toy_colour"]
    assert (settings["apply_chat_template"], settings["mc_num"], job.results["partial"]) == (False, 128, False)
    documents = len(tiny.read_lines(tiny.TINY / "tasks" / "colour.jsonl"))
    assert job.log.count("] toy_colour #") == documents
    assert job.log.count("(llada, float32)") == 1
    assert "Warning" not in job.log

    chart, details, scores = job.tables
    names = [Path(path).name for path in job.data["eval_results"]]
    assert names == ["scores of tiny-llada, no adaptor.csv", "details.csv", "metrics.csv"]
    assert chart == [{"metric": "toy_colour/acc", "score": "1.0", "stderr": "0.0"}]
    assert scores == [chart[0] | {"marks": ""}]
    assert list(details[0].values())[:3] == ["toy_colour/0", "toy_colour/acc", "1.0"]
    assert len({row["test_case_id"] for row in details}) == documents
    assert job.data["additional_output_path"] == job.data["eval_results"][1]
    assert {row["model"] for row in details} == {"tiny-llada, no adaptor"}
    if isinstance(app, Classic):
        assert Path(job.data["plot_data_path"]).is_file()
        assert job.data["evaluator"] == "Mink: tiny-llada, no adaptor"
        assert job.data["plugin"] == "toy_colour, with apply_chat_template=off"
        assert f"/experiment/alpha/jobs/{job.id}/artifact/report.html" in job.log
        # The SDK rebuilds it in a thread that may outlive the interpreter.
        assert (app.workspace / "experiments" / "alpha" / "jobs.json").read_text() == app.JOBS_INDEX
    else:
        assert job.data["task_name"] == "Mink: tiny-llada, no adaptor on toy_colour, with apply_chat_template=off"
    artifacts = {Path(path).name for path in job.data["artifacts"]}
    assert artifacts >= {"results.json", "samples.jsonl", "journal.jsonl", "scores.csv", "samples.csv"}

    provenance = json.loads((model / "_tlab_provenance.json").read_text())
    added = provenance["evaluations"].pop(0)
    assert provenance == earlier
    assert (added["job_id"], added["metrics_summary"]) == (job.id, {"toy_colour/acc": 1.0})
    assert not any((app.workspace / "dllm_evaluator").iterdir())


# The job's own replica would finish the task before another process had started.
# Here it waits until the run is over, so that the spawned replica must answer everything.
IDLE_FIRST_RANK = """
import pathlib
from concurrent.futures import ThreadPoolExecutor

def start(pool, *arguments, real=ThreadPoolExecutor.__init__, **keywords):
    if "dllm-replica" in arguments:
        from dllm_runner.engine.replicas.replica import Replica

        Replica.begin = lambda replica, *model, begin=Replica.begin: replica.halt.wait() and begin(replica, *model)
        pathlib.Path("idled").touch()
    real(pool, *arguments, **keywords)

ThreadPoolExecutor.__init__ = start
"""


@pytest.mark.slow
def test_a_job_starts_a_replica_on_each_device(app, tmp_path):
    model = app.add_model("llada")
    app.add_adaptor("llada", "tiny-llada", "swap")
    (tmp_path / "sitecustomize.py").write_text(IDLE_FIRST_RANK)
    app.environment["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"

    job = app.run(model=model, adaptor="swap", tasks=tiny.task("toy_colour"), device="cpu,cpu")

    assert (job.status, *job.scores.values()) == ("COMPLETE", 0.0), job.log
    assert job.results["environment"]["replicas"] == 2
    assert (app.home / "idled").exists()


@pytest.mark.slow
def test_stop_keeps_the_adaptors_answers_and_the_next_job_resumes(app, tmp_path):
    model = app.add_model("llada")
    app.add_adaptor("llada", "tiny-llada", "swap")
    quick = [{"question": "What is 2 + 3?", "answer": "5"}]
    endless = [{"question": f"What is {number} + 3?", "answer": "?"} for number in range(10, 400)]
    tasks = f"{tiny.task('toy_colour')},{write_task(tmp_path, 'sums', quick + endless)}"

    stopped = app.start(model=model, adaptor="swap", tasks=tasks)
    stopped.wait_for(lambda: "] toy_colour #" in stopped.log and stopped.record["progress"] > 0)
    stopped.stop()

    assert (stopped.status, stopped.results["status"]) == ("STOPPED", "stopped"), stopped.log
    assert stopped.record["progress"] < 100
    assert "score" not in stopped.data
    assert all("stopped run" in row["metric"] for row in stopped.tables[0])
    assert stopped.tables[1]
    assert not (model / "_tlab_provenance.json").exists()

    write_task(tmp_path, "sums", quick)
    if isinstance(app, Classic):
        resumed = app.run(model=model, adaptor="swap", tasks=tasks, batch_size=4)
    else:
        assert stopped.data["task_name"] == "Mink: tiny-llada + swap on toy_colour, sums"
        resumed = app.run(more_options=f"{re.search('resume=[^ ]+', stopped.data['description'])[0]} batch_size=4")

    assert resumed.status == "COMPLETE", resumed.log
    assert "Resuming: " in resumed.log
    assert list(resumed.scores.values()) == [0.0, 1.0]
    [evaluation] = json.loads((model / "_tlab_provenance.json").read_text())["evaluations"]
    assert evaluation["metrics_summary"]["toy_colour/acc with swap"] == 0.0
    assert evaluation["parameters"]["adaptor"].endswith("tiny-llada/swap")


@pytest.mark.slow
def test_a_builtin_template_keeps_its_meaning(tmp_path):
    app = Classic(tmp_path / "app")
    rows = [{"question": f"What is {number} + 3?", "answer": str(number + 3)} for number in range(3)]
    task = write_task(tmp_path, "sums", rows, num_fewshot=2)
    template = BUILTIN_TEMPLATE | {"tasks": [task], "cfg_scale": 2, "block_length": 8, "top_p": 0.5}
    foundation = {"foundation": "org/other", "adaptor": "newer"}

    job = app.run(model=app.add_model("dream"), template=template, foundation=foundation)

    assert job.status == "COMPLETE", job.log
    assert job.results["model"]["family"] == "dream"
    kept = {"num_fewshot": 2, "steps": 128, "max_new_tokens": 128, "block_length": 128, "cfg_scale": 0, "top_p": 0.5}
    assert {name: job.results["settings"]["sums"][name] for name in kept} == kept
    assert not job.results["partial"]
    ignored = [line.split()[2] for line in job.log.splitlines() if line.startswith("Old template:")]
    assert ignored == ["model_type", "num_fewshot", "block_length", "cfg_scale"]
    assert "Foundation now has other + newer, which this task does NOT score" in job.data["completion_details"]


@pytest.mark.slow
def test_a_missing_adaptor_fails_the_job(app):
    model = app.add_model("llada")
    app.add_adaptor("llada", "tiny-llada", "swap")

    job = app.run(model=model, adaptor="swop", tasks=tiny.task("toy_colour"))

    assert (job.status, job.data["completion_status"]) == ("FAILED", "failed")
    assert "The adaptor 'swop' is not in" in job.log
    assert "Did you mean 'swap'?" in job.data["plugin" if isinstance(app, Classic) else "error_msg"]
    assert "score" not in job.data
    assert "Traceback" not in job.log


def test_a_failed_row_has_its_cause_first_and_no_long_path(current, tmp_path):
    missing = tmp_path / "a" / "deep" / "folder" / "tasks" / "lost.yaml"

    job = current.run_here(model=current.add_model("llada"), tasks=missing)

    cause, title = job.data["error_msg"].splitlines()
    assert ("…/tasks/lost.yaml" in cause, str(tmp_path) in cause) == (True, False)
    assert title == "tiny-llada, no adaptor on lost"
    assert str(missing) in job.log


@pytest.mark.slow
def test_a_stopped_job_has_its_tables_and_files_before_the_slow_page_is_made(current, monkeypatch):
    """0.40 kills a job three seconds after Stop."""
    from dllm_runner.run import finish

    def write_report_after_stop(_):
        os.kill(os.getpid(), signal.SIGTERM)
        [folder] = current.workspace.glob("experiments/alpha/jobs/*/")
        deadline = time.monotonic() + PATIENCE
        while not (folder / "artifacts" / "scores.csv").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        seen.extend(path.name for path in folder.glob("*/*"))

    seen = []
    monkeypatch.setattr(finish, "write_report", write_report_after_stop)

    job = current.run_here(model=current.add_model("llada"), tasks=tiny.task("toy_colour"), limit=0.2)

    assert {"details.csv", "metrics.csv", "results.json", "journal.jsonl", "samples.jsonl"} <= set(seen)
    assert len(job.data["eval_results"]) == 3


def test_a_dry_run_shows_the_prompt_and_the_cost_and_scores_nothing(current, monkeypatch):
    from dllm_runner.run import dry_run

    monkeypatch.setattr(dry_run, "_estimate_lines", lambda *_: ["Time: about 1 hour."])  # Timing takes seconds.

    job = current.run_here(model=current.add_model("llada"), tasks=tiny.task("toy_add"), more_options="dry_run=on")

    assert (job.status, job.scores) == ("COMPLETE", {}), job.log
    assert job.data["completion_details"].endswith("a dry run of toy_add, with no score. Time: about 1 hour.")
    assert "Q: What is 2 + 3?" in job.log
    assert "Loading the weights" not in job.log


def start_and_find_evaluator(app):
    job = app.start(model=app.add_model("llada"), tasks=tiny.task("toy_colour"))
    job.wait_for(lambda: "Starting the evaluator" in job.log)
    processes = psutil.Process(job.process.pid).children(recursive=True)
    [evaluator] = [process for process in processes if "dllm_runner.plugin.job_run" in process.cmdline()]
    return job, evaluator


@pytest.mark.slow
def test_a_crash_of_the_whole_process_fails_the_job(app):
    job, evaluator = start_and_find_evaluator(app)
    evaluator.kill()

    assert job.wait().status == "FAILED"
    assert "killed, most likely for lack of memory" in job.log
    assert "score" not in job.data


@pytest.mark.slow
def test_stop_works_while_the_libraries_load(app):
    job, evaluator = start_and_find_evaluator(app)

    assert job.stop().status == "STOPPED"
    assert not evaluator.is_running()
    assert "Loading the weights" not in job.log


@pytest.mark.slow
def test_a_broken_installation_fails_the_job(app, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libtorch is missing')")
    app.environment["PYTHONPATH"] += f":{tmp_path}"

    job = app.run(model=app.add_model("llada"), tasks=tiny.task("toy_colour"))

    assert job.status == "FAILED"
    assert "Traceback" in job.log
    assert job.data["completion_details"] == "ImportError: libtorch is missing"


@pytest.mark.parametrize("fail_on_error", [False, True])
@pytest.mark.slow
def test_a_failed_task_leaves_no_score_and_keeps_the_rest(current, tmp_path, fail_on_error):
    rows = [{"question": "What is 2 + 3?", "answer": "5"}]
    task = Path(write_task(tmp_path, "sums", rows))
    task.write_text(task.read_text() + "process_results: !function broken.score\n")
    (tmp_path / "broken.py").write_text("def score(doc, results):\n    return 1 / 0\n")
    tasks = f"{tiny.task('toy_colour')},{task}"

    job = current.run_here(model=current.add_model("llada"), tasks=tasks, fail_on_error=fail_on_error)

    assert (job.status, job.results["status"]) == ("FAILED", "failed")
    assert "ZeroDivisionError" in job.data["completion_details"]
    assert "score" not in job.data
    assert fail_on_error or [row["metric"] for row in job.tables[0]] == ["toy_colour/acc (failed run)"]


@pytest.mark.slow
def test_a_retrained_adaptor_never_gets_the_old_answers(current, tmp_path):
    from safetensors.torch import load_file, save_file

    model, adaptor = current.add_model("llada"), current.add_adaptor("llada", "tiny-llada", "swap")
    rows = [{"question": "What is 2 + 3?", "answer": "5"}]
    task = write_task(tmp_path, "sums", rows)
    (tmp_path / "sums.jsonl").unlink()
    form = {"model": model, "adaptor": "swap", "tasks": f"{tiny.task('toy_colour')},{task}"}
    failed = current.run_here(**form)
    assert (failed.status, failed.results["results"]["toy_colour"]["acc,none"]) == ("FAILED", 0.0)

    write_task(tmp_path, "sums", rows)
    weights = adaptor / "adapter_model.safetensors"
    save_file({name: 0 * tensor for name, tensor in load_file(weights).items()}, weights)
    job = current.run_here(**form)

    assert job.scores["toy_colour/acc"] == 1.0
    assert "starts afresh" in job.log


def test_outside_the_app_main_says_so(current):
    done = subprocess.run([sys.executable, ROOT / "main.py"], env=current.environment, capture_output=True, text=True)

    assert done.returncode == 2
    assert "use `dllm-eval run`" in done.stderr
