import math

import pytest
import torch
from scipy import stats

from dllm_runner.diffusion.queries import Propose
from dllm_runner.diffusion.readout import DRAW_LEVELS, _outside_nucleus, draw, read

PLAIN = {
    "cfg_scale": 0, "banned_ids": (), "delayed_ids": (), "temperature": 0, "top_p": 1, "top_k": 0,
    "confidence_after_filters": False, "remasking": "low_confidence",
}  # fmt: skip


def propose(probabilities, rows=1, **settings):
    logits = torch.as_tensor(probabilities).log().clamp(min=-50).repeat(rows, 1)
    uniforms = torch.rand(rows, DRAW_LEVELS, generator=torch.manual_seed(0)).double()
    return read(logits, Propose(**PLAIN | settings), uniforms if settings.get("temperature") else None).T.tolist()


def test_draws_follow_the_weights():
    columns, weights = torch.tensor([0, 31, 32, 700, 1029]), torch.tensor([0.1, 0.2, 0.05, 0.4, 0.25])
    table = torch.zeros(1030).index_put((columns,), weights).expand(4000, -1)

    drawn = draw(table, torch.rand(4000, DRAW_LEVELS, generator=torch.manual_seed(0)).double())
    counts = (drawn[:, None] == columns).sum(0)
    assert counts.sum() == 4000
    assert stats.chisquare(counts, 4000 * weights.double() / weights.double().sum()).pvalue > 0.01


def test_temperature_sharpens_the_draw():
    tokens, _, _ = propose([0.75, 0.25], rows=4000, temperature=0.5)
    assert tokens.count(0) / 4000 == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("limit", [{"top_p": 0.7}, {"top_k": 2}])
def test_filters_limit_the_draw_and_change_only_dreams_confidence(limit):
    for after_filters, confidences in [(False, {0.5, 0.3}), (True, {0.625, 0.375})]:
        tokens, found, _ = propose([0.5, 0.3, 0.2], 100, temperature=1, confidence_after_filters=after_filters, **limit)
        assert set(tokens) == {0, 1}
        assert {round(value, 4) for value in found} == confidences


@pytest.mark.parametrize("top_p", [0, 0.3, 0.95, 0.999])
@pytest.mark.parametrize("spread", [0.001, 1, 10, 1000])
def test_the_nucleus_is_that_of_a_whole_sort(top_p, spread):
    logits = spread * torch.randn(16, 5000, generator=torch.manual_seed(0))
    logits[:, :9] = -math.inf
    probabilities = logits.softmax(-1)
    ordered = probabilities.sort(descending=True).values
    floor = ordered.gather(1, (ordered.double().cumsum(-1) <= top_p).sum(-1, keepdim=True))

    assert torch.equal(_outside_nucleus(probabilities, top_p), probabilities < floor)


def test_a_wide_nucleus_gives_dreams_confidence():
    probabilities = torch.linspace(2, 1, 2000).double()
    probabilities /= probabilities.sum()
    kept = probabilities[: int((probabilities.cumsum(0) <= 0.9).sum()) + 1]

    _, (confidence,), _ = propose(probabilities.float(), top_p=0.9, confidence_after_filters=True)
    assert confidence == pytest.approx(float(kept[0] / kept.sum()), rel=1e-4)


def test_rankings():
    assert propose([0.5, 0.3, 0.2], remasking="topk_margin")[2] == pytest.approx([0.2])
    assert propose([0.5, 0.5, 0.0], remasking="entropy")[2] == pytest.approx([-math.log(2)])


@pytest.mark.parametrize("temperature", [0, 0.01, 1])
@pytest.mark.parametrize("after_filters", [False, True])
def test_banned_tokens_never_come_and_delayed_ones_come_last(temperature, after_filters):
    settings = {"temperature": temperature, "confidence_after_filters": after_filters, "top_p": 0.5}
    assert set(propose([0.9, 0.08, 0.02], 50, banned_ids=(0,), **settings)[0]) == {1}
    assert propose([0.9, 0.08, 0.02], delayed_ids=(0,), **settings) == [[0], [0], [-math.inf]]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_row_that_is_not_finite_reads_as_nan(bad):
    readings = read(torch.tensor([[0.0, 1.0], [0.0, bad]]), Propose(**PLAIN), None)
    assert readings.isnan().all(-1).tolist() == [False, True]
