"""Hooks, `fed` and `without`: what they compute, and that a reply depends on nothing but its request."""

import random
from dataclasses import replace
from functools import cache, partial
from itertools import cycle

import pytest
import torch

from dllm_runner import UserError, evaluate, generate
from dllm_runner.engine import engine as engine_module
from dllm_runner.engine import memory
from dllm_runner.engine.replicas.coordinator import coordinated
from dllm_runner.engine.replies import ReplyReader
from dllm_runner.engine.requests import Generation
from dllm_runner.engine.task_settings import resolve_sampling
from dllm_runner.models import graphs, loading
from dllm_runner.models.steps import PORTABLE
from dllm_runner.models.transformer import Transformer
from dllm_runner.options import Options
from dllm_runner.results.journal import SavedJournal
from tests import stand_in_card, tiny
from tests.samplers import inside_samplers

FILE = inside_samplers.__file__
FULL_ATTENTION = ["llada", "dream", "llada-moe", "a2d-llama", "a2d-qwen3"]
BLOCK_CAUSAL = ["sdar", "fast-dllm-v2", "nemotron", "llada2.2", "sdar-moe", "bd3lm", "llada2", "stable-diffcoder"]
QUICK = {"llada", "dream", "sdar", "nemotron"}
PROMPTS = [tuple(random.Random(0).choices(range(250, 480), k=length)) for length in (19, 22)]


def families(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]


def named(sampler):
    return f"{FILE}:{sampler}" if hasattr(inside_samplers, sampler) else sampler


@cache
def sampling_for(family, **changes):
    checkpoint, _ = tiny.load(tiny.model(family), None, **tiny.told(family))
    options = Options(**{"max_new_tokens": 16, "block_length": 8, "temperature": 0} | changes)
    return resolve_sampling(options, {}, checkpoint.family)


def request(family, sampler=None, arguments=None, prompt=PROMPTS[0], seed=0, **changes):
    plain = Generation(prompt=prompt, sampling=sampling_for(family, **changes), seed=seed)
    return tiny.with_sampler(plain, named(sampler), **arguments or {}) if sampler else plain


def group(family, sampler, seeds=(1, 2, 3), **changes):
    one = request(family, sampler, **changes)
    return [replace(one, seed=seed, group_seeds=seeds, member=member) for member, seed in enumerate(seeds)]


def outcomes(answers):
    return [(answer.trace.tokens, answer.cost.forward_passes + answer.cost.shared_passes) for answer in answers]


def ask(family, passes, engine=None):
    """What a generator of passes returns, when it runs as a sampler."""
    sampler, results = "running_with_a_cache" if family in FULL_ATTENTION else "running", []
    tiny.answers(engine or tiny.engine(family), [request(family, sampler, {"passes": passes, "results": results})])
    return results[0]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def mixed_requests(family, **sizes):
    """Equal prompts with other seeds, between plain requests that would read any keys that a hook had left behind."""
    sizes = {"max_new_tokens": 8, "block_length": 4 if family != "llada2.2" else 8} | sizes
    warm = sizes | {"temperature": 1.0}
    requests = [request(family, sampler, seed=seed, **warm) for sampler in ("shaken", None) for seed in (0, 1)]
    requests += [request(family, name, prompt=PROMPTS[1], **sizes) for name in ("remix", "dawn")]
    if family in FULL_ATTENTION:
        requests += [request(family, name, prompt=PROMPTS[1], **sizes) for name in ("dkv_cache", "streaming")]
        requests += group(family, "cached_in_turn", (4, 5), **warm)
    return requests + group(family, "diverse", (1, 2), **warm)


def run_out_of_memory_often(engine, monkeypatch):
    """Within the network, after some hooks have run and some keys have been stored. Returns a list of the failures."""
    layer, run, failures = engine.denoiser._layers[-1], engine.denoiser.run, []
    fails = cycle([False, True, False])

    def fail(*_):
        failures.append(1)
        raise torch.OutOfMemoryError

    def run_or_fail(packing, *rest):
        with monkeypatch.context() as patch:
            if len(packing.layout.feeds) > 1 and next(fails):
                patch.setattr(layer, "mlp", fail)
            return run(packing, *rest)

    monkeypatch.setattr(engine.denoiser, "run", run_or_fail)
    return failures


@pytest.mark.parametrize("family", families(FULL_ATTENTION + BLOCK_CAUSAL))
def test_a_reply_depends_neither_on_its_neighbours_nor_on_a_repeated_pass(family, monkeypatch):
    engine, requests = tiny.engine(family), mixed_requests(family)
    alone = outcomes(tiny.answers(engine, [item])[0] for item in requests)
    assert alone[0] != alone[1]  # The hooks' draws follow the seed.

    assert outcomes(tiny.answers(engine, requests, together=True)) == alone
    failures = run_out_of_memory_often(engine, monkeypatch)
    assert outcomes(tiny.answers(engine, requests[::-1], together=True)) == alone[::-1]
    assert failures


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=pytest.mark.slow) for name in FULL_ATTENTION + BLOCK_CAUSAL]
)
def test_nor_does_it_on_a_card(family, monkeypatch):
    requests = mixed_requests(family, max_new_tokens=3)
    monkeypatch.setattr(engine_module, "_FEWEST_TOKENS_TO_OVERLAP", 1)
    with stand_in_card.cards():
        engine = tiny.engine(family, device="cuda")
        alone = outcomes(tiny.answers(engine, [item])[0] for item in requests)
        monkeypatch.setattr(engine.denoiser, "overlaps_passes", True)
        failures = run_out_of_memory_often(engine, monkeypatch)
        assert outcomes(tiny.answers(engine, requests, together=True)) == alone
    assert failures


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_hooks_and_a_cache_work_on_layers_spread_over_two_cards(dtype):
    requests = [request("dream", name, max_new_tokens=4) for name in ("remix", "dawn", "nearby")]
    with stand_in_card.cards(2):
        one, two = (
            outcomes(tiny.answers(tiny.engine("dream", dtype=dtype, **where), requests))
            for where in ({"device": "cuda:0"}, {"device": "cuda", "model_parallel": True})
        )
    assert one == two


@pytest.mark.parametrize("family", families(FULL_ATTENTION + BLOCK_CAUSAL))
def test_hooks_see_the_embeddings_the_last_layers_output_and_the_attention_that_the_layer_used(family, monkeypatch):
    engine, used = tiny.engine(family), {}
    last = engine.denoiser._layers[-1]
    project, attention_out = last.project, last.attention_out
    monkeypatch.setattr(last, "project", lambda normed: used.setdefault("heads", project(normed)))
    monkeypatch.setattr(last, "attention_out", lambda rows: attention_out(used.setdefault("attended", rows)))

    def passes(canvas):
        def top(layer):
            return layer.hidden.clone(), layer.attention(), layer.attention([2, -1]), layer.rows([2, -1]), layer.keys

        asked = range(canvas.whole.start, 4)
        logits = yield canvas.ask_logits(asked, hooks={0: lambda layer: layer, canvas.layers: top})
        first = canvas.seen[0]
        ids = [(canvas.prompt + canvas.tokens)[at + len(canvas.prompt)] for at in first.positions]
        assert first.hidden.equal(canvas.embed(ids))
        return logits, first.positions, *canvas.seen[canvas.layers]

    logits, positions, hidden, attention, some, rows, keys = ask(family, passes, engine)
    assert positions == keys == list(range(-len(PROMPTS[0]), positions[-1] + 1))
    values = used["heads"][2].unflatten(1, (-1, engine.denoiser._shape.head_width))
    values = values.repeat_interleave(len(attention) // values.shape[1], 1)
    assert_close(torch.einsum("hqk,khw->qhw", attention, values).flatten(1), used["attended"])
    assert_close(some, attention[:, rows])
    row = rows[0] - (family in ("dream", "fast-dllm-v2"))
    expected, found = engine.denoiser.logits(engine.denoiser._final_norm(hidden[row])), logits[len(PROMPTS[0]) + 2]
    assert_close(found[found.isfinite()], expected[found.isfinite()])


@pytest.mark.parametrize("family", ["llada", "dream", "sdar"])
def test_a_hook_that_puts_in_other_embeddings_gives_those_tokens_logits_and_is_never_merged(family):
    def passes(canvas):
        def put(token, layer):
            layer.hidden[layer.rows([1])] = canvas.embed(token)
            return token

        swapped = [(canvas.mask_id, token, *canvas.tokens[2:]) for token in (300, 301)]
        hooked = yield [canvas.ask_logits([2, 3], hooks={0: partial(put, token)}) for token in (300, 301)]
        assert canvas.seen == [{0: 300}, {0: 301}]
        expected = yield [canvas.ask_logits([2, 3], tokens=tokens) for tokens in swapped]
        assert canvas.seen == [{}, {}]
        return hooked, expected

    hooked, expected = ask(family, passes)
    assert_close(hooked, expected)
    assert not hooked[0].allclose(hooked[1], atol=1e-2)


@pytest.mark.parametrize("family", ["sdar", "nemotron"])
@pytest.mark.parametrize("most_tokens", [4096, 8])
def test_a_block_causal_hook_sees_from_the_asked_block_on_and_its_keys_are_not_kept(family, most_tokens, monkeypatch):
    monkeypatch.setitem(memory._MOST_TOKENS, "cpu", most_tokens)

    def passes(canvas, is_hooked=True):
        def spoil(layer):
            layer.hidden = layer.hidden.flip(-1)
            return layer.positions

        first, second = canvas.blocks()[:2]
        for position in first:
            canvas.commit(position, 300 + position)
        if is_hooked:
            yield canvas.ask_logits([first[-1], second[1]], hooks={0: spoil})
            assert canvas.seen[0] == list(range(second.start - 8, second.stop))
        return (yield canvas.ask_logits(second[1:]))

    assert_close(ask(family, passes), ask(family, partial(passes, is_hooked=False)))


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_the_rest_keep_their_positions_and_a_cache_that_is_up_to_date_changes_nothing(family):
    def passes(canvas):
        def look(layer):
            return layer.positions, layer.keys, layer.attention([4])

        gap, hooks = [-3, 7, 8], {canvas.layers: look}
        uncached = yield canvas.ask_logits([4, 12], without=gap, hooks=hooks)
        _, keys, attention = canvas.seen[canvas.layers]
        assert keys == [position for position in canvas.whole if position not in gap]
        whole = yield canvas.ask_logits([4, 12], fed=canvas.whole, without=gap)
        yield canvas.ask_logits([4], tokens=[300] * len(canvas))  # It leaves the cache alone.
        part = yield canvas.ask_logits([4, 12], fed=[4, 8, -5], without=gap, hooks=hooks)
        assert canvas.seen[canvas.layers][:2] == ([-5, 3, 4, 11] if family == "dream" else [-5, 4, 12], keys)
        assert_close(canvas.seen[canvas.layers][2], attention)
        assert_close([whole, part], [uncached] * 2)

        no_tail, shorter = yield [
            canvas.ask_logits([4], without=range(10, 16)),
            canvas.ask_logits([4], tokens=canvas.tokens[:10]),
        ]
        assert_close(no_tail, shorter)
        no_middle = yield canvas.ask_logits([4], without=range(6, 12))
        assert not no_middle.allclose(shorter, atol=1e-3)  # The same tokens, at other positions.

    ask(family, passes)


def test_the_dual_cache_as_a_users_sampler_gives_the_built_in_ones_replies_and_costs():
    found, expected = (
        tiny.answers(tiny.engine("llada"), [request("llada", prompt=prompt, **how) for prompt in PROMPTS])
        for how in ({"sampler": "dual"}, {"cache": "dual"})
    )
    assert [(a.trace, a.cost.tokens_fed) for a in found] == [(a.trace, a.cost.tokens_fed) for a in expected]


@pytest.mark.slow
def test_our_attention_kernel_serves_these_passes_and_no_graph_records_them(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(graphs, "Recorder", stand_in_card.Recorder)
    short = {"prompt": PROMPTS[0][:5], "max_new_tokens": 6, "block_length": 3}
    requests = [request("llada", "nearby", **short), request("llada", "dawn", {"tau_low": 0}, **short)]
    with stand_in_card.cards(), stand_in_card.interpreting() as launched:
        checkpoint, portable = tiny.load(tiny.model("llada"), None, device="cuda", **tiny.told("llada"))
        tiled = Transformer(portable.network, checkpoint.architecture, PORTABLE._replace(attends_in_tiles=True))
        tiled.uses_graphs, recorded = True, stand_in_card.Recorder.count
        found = tiny.answers(engine_module.Engine.for_checkpoint(tiled, checkpoint), requests)
    assert outcomes(found) == outcomes(tiny.answers(tiny.engine("llada"), requests))
    assert "_attend" in launched and tiled.graphs and stand_in_card.Recorder.count == recorded


def test_a_hook_that_runs_out_of_memory_is_called_again(monkeypatch):
    requests, calls, randn = [request("llada", "shaken", seed=seed) for seed in range(3)], [], torch.randn
    expected = outcomes(tiny.answers(tiny.engine("llada"), requests))

    def randn_or_fail(*arguments, **keywords):
        calls.append(noise := randn(*arguments, **keywords))
        if len(calls) in (2, 15):
            raise torch.OutOfMemoryError
        return noise

    monkeypatch.setattr(torch, "randn", randn_or_fail)
    assert outcomes(tiny.answers(tiny.engine("llada"), requests)) == expected and len(calls) > 3 * 16


@pytest.mark.parametrize("hooks_at_once", [True, False])
def test_what_hooks_return_limits_the_requests_in_flight(hooks_at_once, monkeypatch):
    engine, requests = (
        tiny.engine("llada"),
        [
            request("llada", "hoarding", {"hooks_at_once": hooks_at_once}, seed=seed, temperature=1, max_new_tokens=6)
            for seed in range(8)
        ],
    )
    expected, encode, hooked = outcomes(tiny.answers(engine, requests)), engine.denoiser.encode, []
    monkeypatch.setitem(memory._MOST_SEEN, "cpu", 3500)
    monkeypatch.setattr(
        engine.denoiser,
        "encode",
        lambda feeds, cache: hooked.append(sum(bool(feed.inside) for feed in feeds)) or encode(feeds, cache),
    )
    in_flight = [len(update.in_flight) for update in engine.run([{str(at): item for at, item in enumerate(requests)}])]
    assert max(hooked) == max(in_flight[2:]) == 3
    assert outcomes(tiny.answers(engine, requests)) == expected


def test_each_sample_of_a_group_counts_its_passes_merged_or_not(monkeypatch):
    monkeypatch.setattr(ReplyReader, "is_settled", lambda *_: False)
    for sampler, kind in (("diverse", "none"), ("diverse", "dual"), ("cached_in_turn", "none")):
        answers = tiny.answers(tiny.engine("llada"), group("llada", sampler, cache=kind), together=True)
        assert [passes for _, passes in outcomes(answers)] == [8] * 3
        assert [max(answer.trace.steps) for answer in answers] == [7] * 3
        merged = (sampler, kind) == ("diverse", "none")  # The first pass shows every sample the same canvas.
        assert [answer.cost.shared_passes for answer in answers] == [0, merged, merged]


@pytest.mark.parametrize(("family", "changes"), [("llada", {"cache": "dual", "cfg_scale": 1}), ("sdar", {})])
def test_samples_in_step_do_not_share_a_cache(family, changes):
    requests = group(family, "in_step", temperature=2, **changes)
    together = outcomes(tiny.answers(tiny.engine(family), requests, together=True))
    apart = [replace(item, group_seeds=(), member=0) for item in requests]
    assert together == outcomes(tiny.answers(tiny.engine(family), apart)) and together[0] != together[1]


def with_hook(hook, depth=0):
    return lambda canvas: [canvas.ask_logits([0], hooks={depth: hook})]


@pytest.mark.parametrize(
    ("asks", "message"),
    [
        (lambda canvas: [canvas.ask_logits([0], fed=[0])], "cache does not hold"),
        (lambda c: [c.ask_logits([0], fed=c.whole), c.ask_logits([0], fed=[0], without=[5])], "cache does not hold"),
        (lambda c: [c.ask_logits([0], fed=c.whole), c.ask_logits([0], tokens=c.tokens[1:], fed=[0])], "does not hold"),
        (lambda canvas: [canvas.ask_logits([0], without=[0])], "`without` leaves that position out"),
        (lambda canvas: [canvas.ask_logits([0], fed=[16])], "names position 16.* from -19 to 15"),
        (lambda canvas: [canvas.ask_logits([-20])], r"positions \[-20\]"),
        (lambda canvas: [canvas.embed([9999])], "id 9999"),
        (lambda canvas: canvas.group, r"declare\(group=True\)"),
        (with_hook(print, 4), "depths from 0 to 3"),
        (with_hook(lambda layer: layer.attention()), "depth of 1 or more"),
        (with_hook(lambda layer: layer.rows([99])), "row of position 99"),
        (with_hook(lambda layer: setattr(layer, "hidden", layer.hidden[0])), r"Leave a tensor of shape \[35, "),
        (with_hook(lambda layer: layer.hidden.fill_(torch.nan)), "hooks leave `layer.hidden` finite"),
        (
            with_hook(inside_samplers.broken_hook),
            r"(?s)failed on a request.*ZeroDivisionError.*inside_samplers.py, line \d+",
        ),
    ],
)
def test_mistakes_get_a_message(asks, message):
    def passes(canvas):
        yield asks(canvas)

    with pytest.raises(UserError, match=message):
        ask("llada", passes)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        *(
            ("bert", {"sampler": name}, "layers are out of reach")
            for name in ("remix", "dawn", "streaming", "late", "shaken")
        ),
        *((family, {"sampler": "dkv_cache"}, "`fed`, which needs full attention") for family in BLOCK_CAUSAL),
        ("sdar", {"sampler": "late"}, "`without`, which needs full attention"),
        ("diffusion-gemma", {"sampler": "remix"}, "models have none"),
        ("llada", {"sampler": "dawn", "cfg_scale": 1}, "rules out guidance. Pass --cfg-scale 0"),
        ("dream", {"sampler": "remix", "cache": "dual"}, "rules out the dual cache. Pass --cache none"),
        ("llada", {"sampler": "streaming", "cache": "prefix"}, "rules out the prefix cache"),
        ("llada", {"sampler": "undeclared"}, r"declare\(cache=True\)"),
        ("llada", {"sampler": "group_of_steps"}, "as a generator"),
    ],
)
def test_what_cannot_run_is_refused_before_the_weights_load(family, options, message, monkeypatch):
    monkeypatch.delattr(loading.Loader, "load")
    options = options | {"sampler": named(options["sampler"])}
    with pytest.raises(UserError, match=message):
        generate(tiny.model(family), "Q: Hi\nA:", max_new_tokens=16, block_length=8, **tiny.told(family), **options)


def test_a_sampler_whose_arguments_turn_its_keyword_off_runs_anywhere():
    options = {"sampler": named("late"), "sampler_args": {"prunes": False}, "max_new_tokens": 16, "block_length": 8}
    assert generate(tiny.model("bert"), "Q: Tell a story about the pig.\nA:", **options)[0]


RUN = {"tasks": tiny.task("toy_add"), "limit": 2, "max_new_tokens": 4, "block_length": 8, "show_progress": False}


def run(family, folder, **options):
    """Each saved answer's key, canvas and passes."""
    options = RUN | {"temperature": 1, "repeats": 3} | tiny.told(family) | options
    sampler = named("everything" if family in FULL_ATTENTION else "shaken_in_turn")
    assert evaluate(tiny.model(family), sampler=sampler, output=folder, **options)["status"] == "complete"
    journal = SavedJournal.read(folder / "journal.jsonl")
    keys = (saved.label.key for saved in journal.answers)
    return sorted(zip(keys, outcomes(map(journal.with_trace, journal.answers)), strict=True))


@pytest.mark.parametrize("family", families(FULL_ATTENTION + BLOCK_CAUSAL))
def test_resuming_gives_the_same_answers_and_journals_only_the_missing_samples(family, tmp_path):
    journal, expected = tmp_path / "journal.jsonl", run(family, tmp_path)
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:-2]))
    assert run(family, tmp_path) == expected and len(expected) == 6


def test_a_group_of_another_size_reuses_no_answer(tmp_path):
    assert len(run("llada", tmp_path, repeats=2)) == 4
    assert len(run("llada", tmp_path, repeats=3)) == 4 + 6


def test_equal_prompts_are_a_group_for_generate():
    prompts = ["Q: Tell a story about the pig.\nA:"] * 3
    assert len(set(generate(tiny.model("llada"), prompts, sampler=f"{FILE}:diverse", max_new_tokens=4))) == 3


@pytest.mark.slow
def test_replicas_give_the_same_answers(tmp_path):
    @coordinated  # The second replica starts once.
    def run_all(device):
        return {name: run(name, tmp_path / f"{name} {device}", device=device) for name in FULL_ATTENTION + BLOCK_CAUSAL}

    assert run_all("cpu,cpu") == run_all("cpu")
