"""Several replicas, in real processes, against one."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from dllm_runner import UserError, evaluate, events
from dllm_runner.engine.replicas.dispatch import Dispatcher, Handle, Pool
from dllm_runner.engine.replicas.replica import ModelToLoad, Replica, code_digest, identity_of
from tests import tiny

TASKS = [tiny.task("toy_add"), tiny.task("toy_colour")]
OPTIONS = {"temperature": 1.0, "max_new_tokens": 8, "num_fewshot": 1, "mc_num": 4, "limit": 12, "show_progress": False}


def assert_same_samples(folder, expected):
    found = tiny.read_lines(folder / "samples.jsonl")
    assert [(sample["prompt"], sample["keys"]) for sample in found] == [(s["prompt"], s["keys"]) for s in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours["replies"] == pytest.approx(theirs["replies"], abs=1e-3)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    evaluate(tiny.model("llada"), TASKS, folder, device="cpu", **OPTIONS)
    return tiny.read_lines(folder / "samples.jsonl")


def hold_back_first_rank(monkeypatch, until=lambda: False):
    """Rank 0 would finish these tiny tasks before another process had started."""
    begin = Replica.begin

    def late(replica, *arguments):
        while not (replica.halt.wait(0.01) or until()):
            pass
        return begin(replica, *arguments)

    monkeypatch.setattr(Replica, "begin", late)


@pytest.mark.slow
def test_a_spawned_replica_gives_the_same_answers_and_opens_no_port(alone, tmp_path, monkeypatch):
    def ports():
        family = (psutil.Process(), *psutil.Process().children())
        return {link.laddr for process in family for link in process.net_connections() if link.status == "LISTEN"}

    def look(event):
        if isinstance(event, events.Scored) and not during:
            during.append(ports())

    hold_back_first_rank(monkeypatch)
    before, during = ports(), []
    results = evaluate(tiny.model("llada"), TASKS, tmp_path, device="cpu,cpu", listeners=[look], **OPTIONS)
    assert_same_samples(tmp_path, alone)
    assert (results["environment"]["replicas"], during[0] - before) == (2, set())
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_a_dead_replicas_requests_go_to_the_others(tmp_path, monkeypatch):
    """The sampler also reads a file beside itself, which a spawned replica must find."""
    (tmp_path / "home.txt").write_text(str(os.getpid()))
    (tmp_path / "dies.py").write_text(
        "import os, pathlib\n"
        "HERE = pathlib.Path(__file__).parent\n"
        "HOME = int((HERE / 'home.txt').read_text())\n"
        "def dies(step):\n"
        "    if os.getpid() != HOME:\n"
        "        (HERE / 'died').touch()\n"
        "        os._exit(1)\n"
        "    proposals = step.propose()\n"
        "    return step.with_proposals(proposals, step.canvas.rank(proposals)[:1])"
    )
    run = OPTIONS | {"model": tiny.model("llada"), "tasks": TASKS[0], "sampler": f"{tmp_path}/dies.py:dies"}
    evaluate(output=tmp_path / "alone", device="cpu", **run)
    hold_back_first_rank(monkeypatch, until=(tmp_path / "died").exists)

    results = evaluate(output=tmp_path / "two", device="cpu,cpu", **run)

    assert_same_samples(tmp_path / "two", tiny.read_lines(tmp_path / "alone" / "samples.jsonl"))
    assert "Rank 1 has died" in " ".join(results["warnings"])


def llada_with(**options):
    checkpoint, _ = tiny.load(tiny.model("llada"))
    return ModelToLoad(
        {"model": tiny.model("llada"), "device": "cpu", **options}, identity_of(checkpoint), code_digest(), False
    )


def test_a_replica_with_other_weights_or_code_is_refused():
    other_weights, other_code = llada_with(adaptor=tiny.adaptor("llada")), llada_with()._replace(code_digest="other")
    assert "Give every machine the same files" in Replica().begin(other_weights, []).error
    assert "Install one version" in Replica().begin(other_code, []).error


def test_what_finished_before_a_replicas_error_is_kept():
    def broken(step):
        raise KeyError("oops")

    replica, case, finished = Replica(), tiny.cases("generation", "llada", False)[0], {}
    good = tiny.generation(case)
    with ThreadPoolExecutor(1) as thread, pytest.raises(UserError, match=r"(?s)Rank 1: .*oops"):
        handle = Handle(
            "Rank 1", lambda name, *rest: thread.submit(getattr(replica, name), *rest), takes_samplers=False
        )
        groups = [{"good": good, "bad": tiny.with_sampler(good, broken)}]
        for update in Dispatcher(Pool([handle]), llada_with(batch_size=1)).run(groups):
            finished |= update.finished
    replica.close()
    assert {key: answer.text for key, answer in finished.items()} == {"good": case["reply"]}


# Neither rank finishes a pass until the other has begun one, so both surely take part.
NODE = """
import os, pathlib, sys, time
from dllm_runner.cli.main import main
from dllm_runner.engine import engine

def start_pass(*arguments, real=engine.Pass):
    pathlib.Path(f"worked-{os.environ['RANK']}").touch()
    while not all(pathlib.Path(f"worked-{rank}").exists() for rank in (0, 1)):
        time.sleep(0.05)
    return real(*arguments)

engine.Pass = start_pass
sys.exit(main())
"""


@pytest.mark.slow
def test_two_torchrun_nodes_equal_one_process(alone, tmp_path, port):
    (tmp_path / "node.py").write_text(NODE)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    flags = [f"--{name}={value}" for name, value in OPTIONS.items() if name != "show_progress"]
    command = ["node.py", "run", f"--model={tiny.model('llada')}", f"--tasks={','.join(TASKS)}", *flags]
    command += ["--output=run", "--device=cpu", "--batch-size=2"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}

    nodes = [
        subprocess.Popen(
            [*launcher, f"--master-port={port}", f"--node-rank={rank}", *command], cwd=tmp_path, env=environment
        )
        for rank in (0, 1)
    ]
    try:
        assert [node.wait(timeout=600) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_same_samples(tmp_path / "run", alone)
