import json
import re
import shutil
import threading

import pytest

from dllm_runner import evaluate
from dllm_runner.options import Options
from dllm_runner.run import estimate
from dllm_runner.run.dry_run import dry_run
from dllm_runner.run.log import RunLog
from dllm_runner.run.plan import make_plan
from tests import stand_in_card, tiny
from tests.models.test_experts import needs_gemma


def printed(**options):
    lines = []
    assert dry_run(Options(**{"device": "cpu", "limit": 2} | options), lines.append)
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("family", "task", "options"),
    [
        ("llada", "toy_add", {"cfg_scale": 1}),
        ("dream", "toy_add", {"cache": "prefix", "block_length": 4}),
        ("sdar", "toy_add", {}),
        ("llada", "toy_colour", {"cfg_scale": 1}),
        ("sdar", "toy_colour_word", {}),
        ("nemotron", "toy_add", {"mode": "autoregressive"}),
        ("nemotron", "toy_colour_word", {}),
        ("bert", "toy_colour_word", {"mc_num": 4}),
    ],
)
def test_the_count_from_some_documents_is_near_the_tokens_that_the_whole_run_feeds(monkeypatch, family, task, options):
    monkeypatch.setattr(estimate, "_DOCUMENTS_COUNTED", 5)
    options |= {"model": tiny.model(family), "tasks": tiny.task(task), "limit": 10, "max_new_tokens": 4}
    plan = make_plan(Options(**options), RunLog([], fail_on_error=True), threading.Event())
    network = estimate.RandomNetwork(plan.model.checkpoint, plan.model.placements[0])
    counted = estimate.count_passes(plan.tasks, plan.model.checkpoint.conventions(network.vocabulary))
    fed = evaluate(**options, show_progress=False)["cost"][task]["tokens_fed"]
    assert sum(passes.number * passes.tokens for passes in counted) == pytest.approx(fed, rel=0.2)
    whole = tiny.load(tiny.model(family))[1].network
    assert network.weight_bytes(plan.model.placements[0].dtype, False) == sum(p.nbytes for p in whole.parameters())


@pytest.mark.parametrize(
    ("family", "options"),
    [("llada", {"cache": "dual"}), ("llada2", {"model_type": "llada2.1"}), ("llada2.2", {}), ("bert", {})],
)
def test_it_needs_no_weights_and_gives_a_range_where_replies_may_end(tmp_path, family, options):
    model = shutil.copytree(tiny.model(family), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    text = printed(model=model, tasks=[tiny.task("toy_add"), tiny.task("toy_colour")], max_new_tokens=8, **options)
    assert re.search(r"\ntoy_add: from .* to about .*\ntoy_colour: about .*\nTime: from ", text)
    assert "Peak memory: about" in text
    assert "To cut the memory:\n  --dtype bfloat16" in text
    assert "--cache dual" not in text  # It is on already, or of no use to the family.


@pytest.mark.parametrize(("family", "options"), [("llada", {"cache": "dual"}), ("sdar", {}), ("bert", {})])
def test_it_times_its_layers_on_a_card(family, options):
    with stand_in_card.cards(1, stand_in_card.H100):
        text = printed(model=tiny.model(family), tasks=tiny.task("toy_add"), device="cuda", **options)
    assert re.search(r"on cuda:0, in bfloat16\nTime: from ", text)


def test_a_model_that_is_far_too_large_gets_its_size_and_no_time(tmp_path):
    model = shutil.copytree(tiny.model("llada"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {"d_model": 2**20}
    (model / "config.json").write_text(json.dumps(config))
    text = printed(model=model, tasks=tiny.task("toy_add"))
    assert "Time cannot be estimated" in text
    assert re.search(r"Memory: [\d,.]+ GB for the weights alone", text)


@needs_gemma
def test_a_family_that_cannot_be_timed_says_so():
    text = printed(model=tiny.model("diffusion-gemma"), tasks=tiny.task("toy_add"))
    assert "Time and memory cannot be estimated" in text
