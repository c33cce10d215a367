"""On a GPU, each wait of the host leaves the card idle. So a pass has one, for its readings."""

from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from benchmarks.random_llada import random_engine, random_requests
from tests import tiny
from tests.stand_in_card import Operations

SAMPLING = {"temperature": 0.7, "top_p": 0.95, "top_k": 50, "remasking": "entropy", "confidence_eos_eot_inf": True}


class Downloads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, _, arguments=(), named=None):
        self.count += function in (torch.Tensor.cpu, torch.Tensor.tolist)
        return function(*arguments, **named or {})


def assert_one_wait_a_pass(engine, requests):
    tiny.answers(engine, requests[:1])  # Constants are made the first time.
    with Operations() as operations, Downloads() as downloads:
        passes = len(list(engine.run([{str(index): request for index, request in enumerate(requests)}])))
    assert (operations.waits, downloads.count) == ([], passes)


@pytest.mark.parametrize("family", ["llada", "dream", "sdar"])
@pytest.mark.parametrize("settings", [{}, SAMPLING, {"cache": "dual", "threshold": 0.9, "cfg_scale": 1}])
def test_decoding(family, settings):
    settings = settings | {"cache": "none"} if family == "sdar" else settings
    cases = tiny.cases("generation", "llada", False)[:3]
    sizes = {"max_new_tokens": 8, "steps": 8, "block_length": 4}
    assert_one_wait_a_pass(tiny.engine(family), [tiny.generation(case, **sizes, **settings) for case in cases])


@pytest.mark.parametrize(("family", "first"), [("nemotron", -4), ("llada2.2", -2)])
@pytest.mark.parametrize("settings", [{}, SAMPLING])
def test_drafts_and_edits(family, first, settings):
    requests = [tiny.generation(case, **settings) for case in tiny.cases("generation", family, False)[first:]]
    tiny.answers(tiny.engine(family), requests)
    assert_one_wait_a_pass(tiny.engine(family), requests)


def test_a_nucleus_of_thousands():
    requests = random_requests(2, 5, 9, 4)
    requests = [replace(item, sampling=replace(item.sampling, temperature=1, top_p=0.95)) for item in requests]
    assert_one_wait_a_pass(random_engine("toy-wide", torch.device("cpu"), torch.float32)[0], requests)


def test_likelihoods():
    cases = tiny.cases("likelihood", "dream", False)[:3]
    assert_one_wait_a_pass(tiny.engine("dream"), [tiny.likelihood(case, mc_num=4, check_greedy=True) for case in cases])


def test_a_wait_would_be_noticed():
    with Operations() as operations:
        values = torch.arange(4)
        int(values[values > 1].sum())
    assert operations.waits == ["index", "_local_scalar_dense"]
