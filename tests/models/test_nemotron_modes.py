"""What a run makes of Nemotron's `mode`, and of the other settings that the newest families restrict."""

import pytest

from dllm_runner import UserError, evaluate, generate
from dllm_runner.cli.main import main
from tests import tiny
from tests.scoring.small_sets import read_run

NEMOTRON, MODES = tiny.model("nemotron"), ("diffusion", "autoregressive", "self_speculation")


@pytest.mark.slow
def test_a_sweep_compares_the_modes_and_says_which_likelihoods_are_exact(tmp_path):
    metrics = [{"metric": "byte_perplexity"}]
    changes = {"output_type": "loglikelihood_rolling", "doc_to_target": "{{question}}", "metric_list": metrics}
    prose = tiny.changed_task(tmp_path, "toy_add", task="prose", generation_kwargs=None, filter_list=None, **changes)
    flags = {"model": NEMOTRON, "adaptor": tiny.DRAFT_ADAPTOR, "tasks": f"{tiny.task('toy_add_chat')},{prose}"}
    flags |= {
        "limit": 2,
        "threshold": 0.9,
        "mc-num": 8,
        "vary": f"mode={','.join(MODES)}",
        "output": tmp_path / "sweep",
    }
    assert main(["sweep", *(f"--{name}={value}" for name, value in flags.items())]) == 0

    (diffusion, _), (causal, replies), (drafted, drafted_replies) = (
        read_run(tmp_path / "sweep" / f"mode={mode}") for mode in MODES
    )
    for mode, results in zip(MODES, (diffusion, causal, drafted), strict=True):
        writing, scoring = results["settings"]["toy_add_chat"], results["settings"]["prose"]
        assert (writing["mode"], scoring["mode"], writing["enable_thinking"]) == (mode, mode, False)
        assert writing["exact"] == scoring.get("exact_likelihood", False) == (mode != "diffusion")
        assert bool(results["bounds"]) == (mode == "diffusion")
        assert any("Setting threshold" in warning for warning in results["warnings"]) == (mode != "diffusion")
    assert [sample["replies"] for sample in replies] == [sample["replies"] for sample in drafted_replies]
    assert causal["results"]["prose"] != diffusion["results"]["prose"]


def test_a_run_resumes_only_in_its_own_mode(tmp_path):
    run = {"model": NEMOTRON, "tasks": tiny.task("toy_colour"), "limit": 2, "output": tmp_path, "show_progress": False}
    results = evaluate(**run, mode="autoregressive", apply_chat_template=False, cfg_scale=1)
    assert results["results"]["toy_colour"]["acc,none"] == 1
    assert any("cfg_scale has no effect" in warning for warning in results["warnings"])
    with pytest.raises(UserError, match="mode was 'autoregressive' and is now 'diffusion'"):
        evaluate(**run, apply_chat_template=False)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("sdar", {"mode": "autoregressive"}, "sdar models decode only by diffusion"),
        ("nemotron", {"mode": "self_speculation", "sampler": "klass"}, "Leave out --sampler or --mode"),
        ("llada2.2", {"block_length": 12}, "must be a multiple of 8, and not 12"),
    ],
)
def test_what_a_family_cannot_do_is_refused(family, options, message):
    with pytest.raises(UserError, match=message):
        generate(tiny.model(family), "What is 2 + 3?", **options)
    with pytest.raises(UserError, match=message):
        evaluate(tiny.model(family), tiny.task("toy_colour"), **options)
