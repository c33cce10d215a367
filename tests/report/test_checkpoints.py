import csv

import pytest

from dllm_runner.report.checkpoints import checkpoint_curve
from dllm_runner.report.curve_views import curve_lines, write_curve_page


@pytest.fixture
def curve(make_run):
    rights = {1000: 60, 0: 20, 200: 60, 50: 57}
    runs = {step: make_run(f"at-{step}", {"a/quiz": [1] * n + [0] * (100 - n)}) for step, n in rights.items()}
    return checkpoint_curve(runs | {2000: make_run("cut", {"a/quiz": [1] + [None] * 99}, status="stopped")})


def test_the_earliest_best_checkpoint_is_named_with_those_within_its_noise(curve):
    found = curve["tasks"]["a/quiz"]
    assert [point["step"] for point in found["points"]] == [0, 50, 200, 1000]
    assert (found["best"], found["within_noise"]) == (200, [50, 1000])
    lines = curve_lines(curve)
    assert "Warning: The run of step 2000: stopped." in lines
    assert "The best is step 200, with 60.0%. Within its noise: step 50, step 1000." in lines
    assert "test set flatters" in lines[1]


def test_the_lowest_is_best_where_the_task_says_so(make_run):
    lower = {"metric": "loss,none", "higher_is_better": {"t": {"loss": False}}}
    runs = {step: make_run(str(step), {"t": [loss, loss + 1]}, **lower) for step, loss in {0: 5, 10: 2, 20: 3}.items()}
    assert checkpoint_curve(runs)["tasks"]["t"]["best"] == 10


@pytest.mark.parametrize(("extension", "start"), [("pdf", b"%PDF"), ("png", b"\x89PNG")])
def test_a_plot_is_saved_for_print_beside_its_data(curve, tmp_path, extension, start):
    write_curve_page(curve, tmp_path / "curve.html", extension)
    image = (tmp_path / f"plots/a_quiz-step.{extension}").read_bytes()
    assert image.startswith(start) and b"/Type3" not in image
    rows = list(csv.DictReader((tmp_path / "plots/a_quiz-step.csv").read_text().splitlines()))
    assert [(row["step"], row["value"]) for row in rows] == [
        ("0", "0.2"),
        ("50", "0.57"),
        ("200", "0.6"),
        ("1000", "0.6"),
    ]
    assert [float(rows[0][end]) for end in ("low", "high")] == pytest.approx([0.1334, 0.2888], abs=1e-4)
