import json
import os
import subprocess
import sys

import pytest

from dllm_runner import evaluate
from dllm_runner.cli.main import main
from tests import tiny

TASKS = tiny.TINY / "tasks"
FLAGS = ["--include_path", str(TASKS), "--tasks", "toy_add,toy_colour", "--limit", "5", "--device", "cpu"]
LLADA = f"model_path={tiny.model('llada')},gen_length=16,steps=8,block_length=8,cfg=0.5,is_check_greedy=False,mc_num=4"
AS_OPTIONS = {"max_new_tokens": 16, "steps": 8, "block_length": 8, "cfg_scale": 0.5, "mc_num": 4, "limit": 5}


@pytest.fixture(autouse=True)
def as_in_a_process_of_its_own(monkeypatch):
    monkeypatch.chdir(TASKS)  # lm-eval reads data paths from the working folder.
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setattr("dllm_runner.integrations.lm_eval_cli.setup_logging", lambda: None)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It runs pip, for some seconds.


def harness(output, *words):
    assert main(["harness", *words, "--output_path", str(output), "--log_samples"]) == 0
    (file,) = output.rglob("results_*.json")
    return json.loads(file.read_text())


def logged(output, task):
    (file,) = output.rglob(f"samples_{task}_*.jsonl")
    return [[repeats[0] for repeats in sample["resps"]] for sample in tiny.read_lines(file)]


@pytest.fixture(scope="module")
def check_against_run(run_samples):
    replies = [sample["replies"] for sample in run_samples("llada", "toy_add", **AS_OPTIONS)]
    likelihoods = [value for sample in run_samples("llada", "toy_colour", **AS_OPTIONS) for value in sample["replies"]]

    def check(output):
        assert logged(output, "toy_add") == replies
        found = [float(value) for choices in logged(output, "toy_colour") for value, _ in choices]
        assert found == pytest.approx(likelihoods, abs=1e-3)

    return check


def test_lladas_command_gives_the_answers_of_a_run(tmp_path, check_against_run):
    results = harness(tmp_path, *FLAGS, "--model", "llada_dist", "--batch_size", "8", "--model_args", LLADA)
    check_against_run(tmp_path)
    assert (results["config"]["model"], results["config"]["dllm_options"]["cfg_scale"]) == ("llada_dist", 0.5)
    assert results["model_name"] == tiny.model("llada")


@pytest.mark.parametrize("decoding", [{}, {"threshold": 0.9, "cache": "dual"}])
def test_passes_and_rates_are_reported_as_by_a_run(tmp_path, capsys, decoding):
    arguments = ",".join(f"{name}={value}" for name, value in {"model": tiny.model("llada"), **decoding}.items())
    results = harness(tmp_path, "--tasks", tiny.task("toy_add"), "--limit", "3", "--model_args", arguments)
    expected = evaluate(tiny.model("llada"), tiny.task("toy_add"), limit=3, show_progress=False, **decoding)["cost"]

    cost = results["config"]["dllm_cost"]["toy_add"]
    assert cost["exact"] == (not decoding)
    assert cost["tokens_per_second"] > 0
    for name in ("forward_passes", "reply_tokens", "tokens_per_forward"):
        assert cost[name] == expected["toy_add"][name]
    assert f"tokens per second, {'approximate' if decoding else 'exact'}" in capsys.readouterr().err


@pytest.mark.slow
def test_two_ranks_give_them_too(tmp_path, check_against_run, port):
    launch = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "PYTHONPATH": str(TASKS.parents[2]),
    }
    words = [*FLAGS, "--model", "llada_dist", "--model_args", LLADA]
    command = [sys.executable, "-m", "dllm_runner", "harness", *words, "--output_path", tmp_path / "second"]
    second = subprocess.Popen(command, env=os.environ | launch | {"RANK": "1", "LOCAL_RANK": "1"})
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (launch | {"RANK": "0", "LOCAL_RANK": "0"}).items():
                patch.setenv(name, value)
            patch.setattr("dllm_runner.engine.replicas.coordinator._launches", iter([0]))  # As in a new process.
            harness(tmp_path / "first", *words)
        assert second.wait(120) == 0
    finally:
        second.kill()
    check_against_run(tmp_path / "first")
    assert not (tmp_path / "second").exists()


def test_a_config_file_and_the_chat_template(tmp_path, run_samples):
    config = {"model": "dream", "model_args": f"pretrained={tiny.model('dream')},max_new_tokens=32,add_bos_token=False"}
    config |= {"tasks": [tiny.task("toy_add_chat")], "limit": 3, "device": "cpu", "apply_chat_template": True}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    harness(tmp_path, "--config", str(tmp_path / "config.yaml"))
    samples = run_samples("dream", "toy_add_chat", limit=3, apply_chat_template=True, steps=128, top_p=1)
    assert logged(tmp_path, "toy_add_chat") == [sample["replies"] for sample in samples]


def test_the_cache_serves_only_the_model_that_filled_it(tmp_path, monkeypatch):
    def accuracy(name, arguments):
        flags = ["--tasks", tiny.task("toy_colour"), "--limit", "2", "--use_cache", str(tmp_path / "cache")]
        results = harness(tmp_path / name, *flags, "--device", "cpu", "--model_args", arguments)
        return results["results"]["toy_colour"]["acc,none"]

    base = f"model={tiny.model('llada')}"
    assert accuracy("base", base) == 1
    assert accuracy("adaptor", f"{base},peft={tiny.adaptor('llada')}") == 0
    monkeypatch.delattr("dllm_runner.models.loading.Loader.load")
    assert accuracy("again", base) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--tasks", "no_such_task"], "Tasks not found: no_such_task"),
        (["--config", "absent.yaml"], "Check --config"),
        (["--tasks", "gsm8k_bert", "--model", "bert"], "No model was named"),
    ],
)
def test_a_mistake_gets_one_line(words, message, capsys):
    assert main(["harness", *words]) == 2
    assert message in capsys.readouterr().err


def test_other_models_are_left_to_lm_eval(tmp_path):
    assert harness(tmp_path, *FLAGS, "--model", "dummy")["config"]["model"] == "dummy"
    assert logged(tmp_path, "toy_add")[0] == ["lol"]
