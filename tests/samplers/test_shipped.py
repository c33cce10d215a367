"""The published samplers, against their authors' outputs and their properties."""

from dataclasses import replace

import pytest

from dllm_runner.cli.main import main
from dllm_runner.engine.replies import ReplyReader
from dllm_runner.errors import UserError
from dllm_runner.samplers.shipped.remdm import remdm
from tests import tiny

CASES = tiny.read_lines(tiny.TINY / "expected" / "generation-samplers.jsonl")
INSIDE_CASES = tiny.read_lines(tiny.TINY / "expected" / "generation-inside.jsonl")
OUT_OF_REACH = dict.fromkeys(("early_threshold", "mid_threshold", "late_threshold"), 1e9)


def request(family="llada", number=0, **changes):
    case = tiny.cases("generation", family, False)[number]
    settings = {"max_new_tokens": 20, "steps": 20, "block_length": 8} | changes
    return tiny.generation(case | {"settings": settings})


def passes(answer):
    return answer.cost.forward_passes + answer.cost.shared_passes


def reference_sequences(case):
    """The cases count a guided pass once, and we count both of its sequences."""
    return case["reference_passes"] * (2 if case["settings"].get("cfg_scale") else 1)


@pytest.mark.parametrize(
    ("batch_size", "device"),
    [pytest.param(1, "cpu", marks=pytest.mark.slow), (None, "cpu"), pytest.param(None, "cuda", marks=pytest.mark.cuda)],
)
def test_every_case_matches(batch_size, device):
    cases = CASES + INSIDE_CASES
    answers = tiny.answers(tiny.engine("llada", False, batch_size, device=device), map(tiny.generation, cases))

    assert len(cases) == 72
    for case, answer in zip(cases, answers, strict=True):
        assert answer.text == case["reply"], case
        assert all(ours in (theirs, None) for ours, theirs in zip(answer.trace.tokens, case["canvas"], strict=True))
        assert passes(answer) <= reference_sequences(case), case


@pytest.mark.slow
def test_without_early_stopping_the_passes_are_the_authors(monkeypatch):
    monkeypatch.setattr(ReplyReader, "is_settled", lambda *_: False)
    cases = [case for case in CASES if 502 not in case["canvas"]]  # ReMDM's authors stop early too.
    answers = tiny.answers(tiny.engine("llada"), map(tiny.generation, cases))

    assert len(cases) > 30
    assert [(passes(answer), answer.trace.tokens) for answer in answers] == [
        (reference_sequences(case), case["canvas"]) for case in cases
    ]


def test_without_early_stopping_the_samplers_that_reach_inside_feed_the_authors_tokens(monkeypatch):
    monkeypatch.setattr(ReplyReader, "is_settled", lambda *_: False)
    answers = tiny.answers(tiny.engine("llada"), map(tiny.generation, INSIDE_CASES))

    assert [(passes(answer), answer.cost.tokens_fed, answer.trace.tokens) for answer in answers] == [
        (case["reference_passes"], case["reference_tokens_fed"], case["canvas"]) for case in INSIDE_CASES
    ]


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_dkv_cache_that_feeds_everything_in_every_pass_is_plain_decoding(family):
    plain = [request(family, number, steps=9) for number in (0, 7)]
    cached = [tiny.with_sampler(item, "dkv_cache", cache_steps=1) for item in plain]
    traces = [(answer.trace.tokens, answer.trace.steps) for answer in tiny.answers(tiny.engine(family), plain + cached)]
    assert traces[:2] == traces[2:]


@pytest.mark.parametrize("family", ["llada", "bert"])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("entropy_bounded", {"gamma": 0}),
        ("early_commit", {"answer_start": 3, **OUT_OF_REACH}),
        ("klass", {"conf_threshold": 1}),
        ("remdm", {"remdm_number": 0}),
    ],
)
def test_each_has_arguments_that_make_it_plain(family, name, arguments):
    plain = [request(family, number, max_new_tokens=16, steps=16) for number in (0, 7)]
    answers = tiny.answers(tiny.engine(family), plain + [tiny.with_sampler(item, name, **arguments) for item in plain])
    assert [answer.text for answer in answers[:2]] == [answer.text for answer in answers[2:]]


def test_the_boldest_arguments_take_the_fewest_passes(monkeypatch):
    monkeypatch.setattr(ReplyReader, "is_settled", lambda *_: False)
    requests = [
        tiny.with_sampler(request(), "entropy_bounded", gamma=1e9),
        tiny.with_sampler(request(), "early_commit", answer_start=0, **dict.fromkeys(OUT_OF_REACH, 0)),
        request(steps=1, block_length=20),
    ]
    by_block, at_once, one_step = tiny.answers(tiny.engine("llada"), requests)
    assert (passes(by_block), passes(at_once), at_once.trace.tokens) == (3, 1, one_step.trace.tokens)


def test_remdm_revises_the_least_confident_tokens_and_no_others(monkeypatch):
    monkeypatch.setattr(ReplyReader, "is_settled", lambda *_: False)
    counts = []

    def watched(step):
        counts.append(len(step.masks))
        tokens = remdm(step, remdm_number=2)
        if step.block.start == 0 and 6 <= step.number < 14:
            kept = step.state["confidences"]
            undone = [at for at in range(8) if step.tokens[at] != step.mask_id == tokens[at]]
            assert all(step.canvas.commits[at].confidence <= min(kept.values()) + 1e-6 for at in undone)
        return tokens

    (answer,) = tiny.answers(tiny.engine("llada"), [tiny.with_sampler(request(temperature=1.0), watched)])
    assert counts[:16] == counts[16:32] == [8, 7, 6, 5, 4, 3, 2, *[3] * 8, 1]
    assert counts[32:] == [4, 3, 2, *[3] * 4, 1]  # The short block.
    assert None not in answer.trace.tokens
    assert answer.trace.taken_back and all(committed < undone for _, _, committed, undone in answer.trace.taken_back)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.slow
def test_replies_follow_the_seed_and_not_the_batch_under_guidance_and_caches(family):
    samplers = {"entropy_bounded": {}, "klass": {}, "remdm": {}, "early_commit": {"constraints_text": "5:the"}}
    caches = ["none"] * 4 if family == "bert" else ["dual", "prefix", "dual", "dual"]
    requests = [
        tiny.with_sampler(replace(request(family, temperature=2.0, cfg_scale=0.5, cache=cache), seed=seed), name, **own)
        for (name, own), cache in zip(samplers.items(), caches, strict=True)
        for seed in (0, 1)
    ]
    together, alone = ([a.text for a in tiny.answers(tiny.engine(family, batch_size=n), requests)] for n in (None, 2))
    assert together == alone
    assert together[::2] != together[1::2]


@pytest.mark.parametrize(
    ("name", "arguments", "changes", "message"),
    [
        ("remdm", {}, {"steps": 10}, "--steps"),
        ("remdm", {"remdm_number": 8}, {}, "drafts 7"),
        ("early_commit", {}, {}, "answer_start or constraints_text"),
        ("early_commit", {"constraints_text": "The answer"}, {}, "must be like"),
        ("early_commit", {"constraints_text": "200:The"}, {}, "past the canvas"),
        ("klass", {"unmask_strategy": "random"}, {}, "max_conf"),
        ("entropy_bounded", {"gamma": "big"}, {}, "gamma must be a number"),
        ("dkv_cache", {"cache_steps": 0}, {}, "cache_steps must be a whole number from 1"),
        ("dawn", {"layers": 0}, {}, "layers must be a whole number from 1"),
        ("entropy_bounded", {"gama": 1}, {}, "Did you mean 'gamma'"),
    ],
)
def test_bad_arguments_are_refused_before_any_pass(name, arguments, changes, message):
    with pytest.raises(UserError, match=message):
        tiny.with_sampler(request(**changes), name, **arguments)


def test_the_command_lists_them_with_papers_and_arguments(capsys):
    assert main(["samplers"]) == 0
    text = capsys.readouterr().out
    assert text.count("arXiv:") == 8
    assert all(word in text for word in ("gamma=0.1", "answer_length=5", "kl_threshold=0.01", "remdm_number=1"))
