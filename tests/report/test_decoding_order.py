import csv

import pytest

from dllm_runner import evaluate
from dllm_runner.cli.main import main
from dllm_runner.report.decoding_order import DecodingOrder
from tests import tiny


@pytest.mark.parametrize(
    ("steps", "in_order", "distance"),
    [([0, 1, 2, 3], 1, 0), ([0, 0, 1, 1], 1, 0), ([3, 2, 1, 0], 0.25, 2), ([1, 0, 2, 3], 0.75, 0.5)],
)
def test_the_figures_say_how_far_an_order_is_from_left_to_right(steps, in_order, distance):
    order = DecodingOrder.of("t", [steps])
    assert (order.in_order, order.distance) == (in_order, distance)
    assert order.picture.shares.argmax(axis=0).tolist() == steps


def test_long_replies_are_binned_and_each_position_adds_up_to_one():
    shares, positions, steps = DecodingOrder.of("t", [list(range(1000)), [5, 4]]).picture
    assert max(shares.shape) <= 48 and min(positions, steps) >= 1000
    assert shares.sum(axis=0) == pytest.approx(1)


def test_blocks_of_one_token_are_the_diagonal_on_the_page_and_in_print(tmp_path):
    options = {"limit": 2, "max_new_tokens": 8, "block_length": 1, "show_progress": False}
    evaluate(tiny.model("llada"), tiny.task("toy_add"), tmp_path, **options)
    page = (tmp_path / "report.html").read_text()
    assert "Order of decoding" in page and ">0.00 tokens" in page

    assert main(["report", str(tmp_path), "--plots", "png"]) == 0
    rows = list(csv.DictReader((tmp_path / "plots/decoding-order.csv").read_text().splitlines()))
    assert rows and all(row["position"] == row["step"] for row in rows)
