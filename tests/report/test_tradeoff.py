import base64
import json
import re

import pytest

from dllm_runner.cli.main import main
from dllm_runner.report.layout import Plot, to_markdown
from dllm_runner.report.sweep_views import sweep_elements
from dllm_runner.report.tradeoff import Setting, aup, label, places, tradeoffs


@pytest.fixture
def setting(make_run):
    """A run of 100 replies of 12 tokens. Half of its passes are shared."""

    def make(values, right, tpf, unanswered=0, **results):
        cost = {"forward_passes": 600 / tpf, "shared_passes": 600 / tpf, "reply_tokens": 1200, "seconds": 12 / tpf}
        results["cost"] = {"quiz": cost | {"tokens_per_forward": tpf, "tokens_fed": 9000}}
        quiz = [1] * right + [0] * (100 - right) + [None] * unanswered
        return Setting(values, make_run(f"{right}-{tpf}", {"quiz": quiz}, **results))

    return make


def test_the_fastest_setting_within_noise_is_named_and_a_collapsed_one_is_left_out_of_aup(setting):
    rows = [("off", 57, 1), ("0.9", 56, 3), ("0.7", 52, 6), ("0.5", 30, 12)]
    settings = [setting({"threshold": threshold}, *row) for threshold, *row in rows]
    found = tradeoffs([*settings, setting({"threshold": "0.1"}, 99, 20, 1, status="stopped")], y_max=None)["quiz"]
    assert [point["verdict"] for point in found["points"]] == ["best", "within noise", "within noise", "worse"]
    assert [point["passes_per_request"] for point in found["points"]] == [12, 4, 2, 1]
    assert (found["best"], found["fastest_within_noise"], found["y_max"]) == ("threshold=off", "threshold=0.7", 57)
    expected = aup([(1, 57), (3, 56), (6, 52)], 57)
    assert found["aup"] == {"all": {"value": pytest.approx(expected), "left_out": ["threshold=0.5"]}}


def test_samplers_are_drawn_beside_the_references_and_their_aup_starts_from_plain_decoding(setting):
    settings = [
        setting({}, 57, 1),
        setting({"threshold": "0.9"}, 56, 3),
        setting({"sampler": "klass", "sampler_args.conf_threshold": "0.9"}, 55, 2),
        setting({"sampler": "klass", "sampler_args.conf_threshold": "0.6"}, 54, 4),
        setting({"sampler": "_mine.py:$rash$"}, 30, 12),
    ]
    tasks = tradeoffs(settings, y_max=None)
    assert {curve: area["value"] for curve, area in tasks["quiz"]["aup"].items()} == {
        "plain": 57,
        "threshold": pytest.approx(aup([(1, 57), (3, 56)], 57)),
        "sampler=klass": pytest.approx(aup([(1, 57), (2, 55), (4, 54)], 57)),
        "sampler=_mine.py:$rash$": 57,
    }
    figure = next(block for block in sweep_elements({"runs": [], "tasks": tasks}, plot=True) if isinstance(block, Plot))
    texts = set(re.findall(r">([^<>]+)</text>", base64.b64decode(figure.url.partition(",")[2]).decode()))
    assert texts >= {"Forward passes per request", "plain", "threshold", "klass by conf_threshold", "0.6", "5"}
    assert [text for text in texts if "$" in text] == ["_mine.py:$rash$"]


def test_a_sampler_that_the_whole_sweep_uses_is_not_plain_decoding(setting):
    mine = {"quiz": {"sampler": "mine.py:f", "exact": False}}
    (point,) = tradeoffs([setting({"steps": "off"}, 50, 1, settings=mine)], y_max=None)["quiz"]["points"]
    assert (point["plain"], point["marks"]) == (False, ["approximate", "sampler mine.py:f"])


@pytest.mark.parametrize(
    "curves",
    [
        {"all": ["temperature=0", "temperature=1"]},
        {"adaptor=a": ["adaptor=a seed=1", "adaptor=a seed=2"], "adaptor=b": ["adaptor=b seed=1"]},
        {"cache=dual": ["cache=dual threshold=off", "cache=dual threshold=0.9"]},
        {"all": ["sampler_args.n=1", "sampler_args.n=2"]},
        {"plain": [""], "sampler_args.n": ["sampler_args.n=1", "sampler_args.n=2"]},
        {"plain cache=dual": ["cache=dual"], "threshold cache=dual": ["threshold=0.9 cache=dual"]},
        {"sampler=a": ["sampler=a"], "sampler=b": ["sampler=b"]},
        {"sampler_args.k=1": ["sampler_args.k=1 sampler_args.n=1", "sampler_args.k=1 sampler_args.n=2"]},
    ],
)
def test_settings_fall_into_curves(curves):
    settings = [dict(word.split("=") for word in text.split()) for texts in curves.values() for text in texts]
    assert [place.curve for place in places(settings)] == [name for name, texts in curves.items() for _ in texts]


def test_a_sweep_of_seeds_has_a_mean_and_a_deviation_and_no_best(setting):
    tasks = tradeoffs([setting({"seed": str(seed)}, right, 1) for seed, right in enumerate((40, 50, 60))], y_max=None)
    found = tasks["quiz"]
    assert (found["best"], found["fastest_within_noise"], found["aup"]) == (None, None, {})
    assert [(point["score"], point["verdict"]) for point in found["points"]] == [
        (s, "not ranked") for s in (0.4, 0.5, 0.6)
    ]
    text = to_markdown(sweep_elements({"runs": [], "tasks": tasks}, plot=True))
    assert "50.0% ± 10.0 over 3 seeds" in text and "best" not in text


def test_settings_are_ranked_by_their_mean_over_seeds_and_not_by_a_lucky_one(setting):
    rights = {"off": (60, 61, 62), "0.9": (70, 50, 45), "0.5": (20, 21, 22)}
    settings = [
        setting({"threshold": threshold, "seed": str(seed)}, right, tpf)
        for tpf, threshold in enumerate(rights, start=1)
        for seed, right in enumerate(rights[threshold])
    ]
    tasks = tradeoffs(settings, y_max=None)
    assert (tasks["quiz"]["best"], tasks["quiz"]["fastest_within_noise"]) == ("threshold=off", "threshold=0.9")
    assert [point["verdict"] for point in tasks["quiz"]["over_seeds"]] == ["best", "within noise", "worse"]
    figure = next(block for block in sweep_elements({"runs": [], "tasks": tasks}, plot=True) if isinstance(block, Plot))
    assert [figure.data[0][key] for key in ("low", "value", "high")] == pytest.approx([0.6, 0.61, 0.62])


@pytest.mark.slow
def test_report_draws_a_stored_sweep_again_for_print(setting, tmp_path):
    settings = [setting({"threshold": "0.9"}, 56, 3), setting({"threshold": "0.5"}, 30, 12)]
    runs = [{"setting": label(own.values), "folder": own.folder.name, "status": "complete"} for own in settings]
    points = [{"setting": label(own.values), "values": own.values} for own in settings]
    stored = {"format_version": 1, "runs": runs, "tasks": {"quiz": {"points": points, "y_max": 80}}}
    (tmp_path / "sweep.json").write_text(json.dumps(stored))
    assert main(["report", str(tmp_path), "--plots", "pdf"]) == 0
    assert "y_max 80" in (tmp_path / "sweep.html").read_text()
    assert len(list(tmp_path.glob("plots/*.pdf"))) == 3
    assert "by threshold,0.5,12.0,0.3," in (tmp_path / "plots/quiz-tokens_per_forward.csv").read_text()


def test_each_model_is_ranked_on_its_own_and_gets_a_panel(setting):
    rows = [("big", "off", 80, 1), ("big", "0.5", 50, 4), ("small", "off", 30, 2), ("small", "0.5", 29, 8)]
    tasks = tradeoffs([setting({"model": model, "threshold": value}, *row) for model, value, *row in rows], y_max=None)
    advice = {model: (own["fastest_within_noise"], own["y_max"]) for model, own in tasks["quiz"]["by_model"].items()}
    assert advice == {"big": ("threshold=off", 80), "small": ("threshold=0.5", 80)}
    plot = next(each for each in sweep_elements({"runs": [], "tasks": tasks}, plot=True) if isinstance(each, Plot))
    assert [axes.get_title() for axes in plot.figure.axes] == ["big", "small"]
    assert [row["model"] for row in plot.data] == ["big", "big", "small", "small"]
