import pytest

from dllm_runner.analysis.aup import aup
from dllm_runner.analysis.tradeoff import Setting, tradeoffs


def test_the_fastest_setting_within_noise_is_named_and_a_collapsed_one_is_left_out_of_aup(make_run):
    def setting(threshold, right, tpf, **results):
        cost = {"forward_passes": 100, "shared_passes": 0, "reply_tokens": 100 * tpf, "seconds": 12 / tpf}
        cost = {"quiz": cost | {"tokens_per_forward": tpf}}
        folder = make_run(threshold, {"quiz": [1] * right + [0] * (100 - right)}, cost=cost, **results)
        return Setting({"threshold": threshold}, folder)

    settings = [setting("off", 57, 1), setting("0.9", 56, 3), setting("0.7", 52, 6), setting("0.5", 30, 12)]
    found = tradeoffs([*settings, setting("0.1", 99, 20, status="stopped")], y_max=None)["quiz"]
    assert [point["verdict"] for point in found["points"]] == ["best", "within noise", "within noise", "worse"]
    assert (found["best"], found["fastest_within_noise"], found["y_max"]) == ("threshold=off", "threshold=0.7", 57)
    expected = aup([(1, 57), (3, 56), (6, 52)], 57)
    assert found["aup"] == {"all": {"value": pytest.approx(expected), "left_out": ["threshold=0.5"]}}


def test_sharing_passes_raises_no_tpf(make_run):
    cost = {"forward_passes": 10, "shared_passes": 30, "reply_tokens": 80, "seconds": 1, "tokens_per_forward": 2}
    setting = Setting({"steps": "8"}, make_run("run", {"quiz": [1]}, cost={"quiz": cost}))
    assert tradeoffs([setting], y_max=None)["quiz"]["points"][0]["tokens_per_forward"] == 2
