"""The schedule, with made-up readings in place of a model."""

import math
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dllm_runner.diffusion import schedule
from dllm_runner.diffusion.canvas import Canvas
from dllm_runner.diffusion.decoding import Decoding
from dllm_runner.diffusion.queries import Conventions, Reading
from dllm_runner.diffusion.sampling import Sampling
from dllm_runner.samplers.plain import plain


def denoise(like_dream=False, **sampling):
    """The step that committed each position, when all proposals tie."""
    conventions = Conventions(
        mask_id=0, vocabulary=10, shift=int(like_dream), schedule="timed" if like_dream else "even"
    )
    canvas = Canvas(
        (5, 6), (7,), Sampling(**sampling), conventions, 0, SimpleNamespace(encode=0, decode=0), lambda *_: False
    )
    steps, passes = Decoding([canvas], plain(canvas)).steps(), 0
    try:
        (query,) = next(steps)
        while True:
            passes += 1
            assert all(row in (query.window or range(len(query.tokens))) for row in query.rows)
            rows = len(query.rows)
            (query,) = steps.send([Reading([9] * rows, [0.5] * rows, [0.5] * rows)])
    except StopIteration:
        pass
    order = [canvas.commits[position].step for position in range(len(canvas))]
    assert set(order) == set(range(passes)), "a pass committed nothing"
    return order


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    canvas=st.integers(1, 70),
    steps=st.integers(1, 90),
    block=st.integers(1, 40),
    like_dream=st.booleans(),
    cache=st.sampled_from(["none", "prefix", "dual"]),
    remasking=st.sampled_from(["low_confidence", "random"]),
)
def test_any_schedule_fills_each_block_in_turn_within_its_steps(canvas, steps, block, like_dream, cache, remasking):
    order = denoise(
        like_dream, max_new_tokens=canvas, steps=steps, block_length=block, cache=cache, remasking=remasking
    )

    blocks = [order[start : start + block] for start in range(0, canvas, block)]
    allowed = max(math.ceil(steps / len(blocks)), 2 if like_dream and cache != "none" else 1)
    assert all(len(set(part)) <= allowed for part in blocks)
    assert [sorted(part) for part in blocks] == [sorted(order)[at : at + block] for at in range(0, canvas, block)]
    if remasking != "random":
        assert order == sorted(order), "ties go to the leftmost"


def test_llada_splits_masks_evenly_with_the_extras_first():
    assert list(Counter(denoise(max_new_tokens=11, steps=5, block_length=8)).values()) == [3, 3, 2, 1, 1, 1]


def test_dream_skips_its_empty_first_step_and_ends_with_two():
    assert list(Counter(denoise(True, max_new_tokens=8, steps=8, block_length=8)).values()) == [1] * 6 + [2]


def test_random_remasking_is_not_left_to_right():
    order = denoise(max_new_tokens=16, steps=16, block_length=16, remasking="random")
    assert order != sorted(order)


@pytest.mark.parametrize(
    ("probabilities", "count"), [([0.6, 0.99, 0.7, 0.9], 2), ([0.99, 0.9, 0.8, 0.1], 3), ([0.1], 1)]
)
def test_factor(probabilities, count):
    assert schedule.factor_quota(probabilities, 1) == count


@pytest.mark.parametrize(("rule", "passes"), [({"threshold": 0.5}, 2), ({"threshold": 0.6}, 16), ({"factor": 2.5}, 4)])
def test_confidence_rules_ignore_steps(rule, passes):
    assert len(set(denoise(max_new_tokens=16, steps=1, block_length=8, **rule))) == passes
