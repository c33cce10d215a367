import json
import shutil
from itertools import combinations, pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from dllm_runner.engine.engine import Engine
from dllm_runner.engine.replies import ReplyReader
from dllm_runner.errors import UserError
from dllm_runner.families import FAMILIES
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.denoiser import Feed
from dllm_runner.models.kernels import PackedLinear, pack_linear_layers
from dllm_runner.models.loading import Loader
from dllm_runner.models.network import TransformerLayer, build_skeleton
from dllm_runner.models.padded import cheapest_batches
from dllm_runner.models.placement import choose_placements, spread_layers
from dllm_runner.options import Options
from dllm_runner.run.model import algorithm_versions
from tests import tiny

HUB_FILES = ["LLaDA-8B-Instruct", "Dream-v0-Instruct-7B"]


def expected_logits(family):
    return load_file(tiny.TINY / "expected" / f"logits-{family}.safetensors")


def skeleton(folder):
    config = json.loads((folder / "config.json").read_text())
    return build_skeleton(FAMILIES[config["model_type"].lower()].read_architecture(config))


def copy_with_config(family, folder, **changes):
    shutil.copytree(tiny.model(family), folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return str(folder)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("key", ["logits", "logits_with_adaptor"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_logits_are_the_authors(family, key, device):
    expected = expected_logits(family)
    _, denoiser = tiny.load(tiny.model(family), tiny.adaptor(family) if "adaptor" in key else None, device=device)

    found = tiny.logits(denoiser, expected["input_ids"].flatten().tolist())
    torch.testing.assert_close(found, expected[key].squeeze(0), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_no_sequence_sees_its_neighbours_or_their_padding(family):
    _, denoiser = tiny.load(tiny.model(family))
    sequences = [tuple(range(start, start + length)) for start, length in [(0, 100), (50, 99), (7, 100), (300, 3)]]

    with torch.inference_mode():
        together = denoiser.logits(denoiser.encode([Feed(ids, [0, len(ids) - 1]) for ids in sequences]))
    alone = torch.cat([tiny.logits(denoiser, ids)[[0, -1]] for ids in sequences])
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)


def test_berts_head_ignores_the_attention_implementation():
    _, denoiser = tiny.load.__wrapped__(tiny.model("bert"))
    hidden = torch.randn(4, 96)
    expected = denoiser.logits(hidden)

    denoiser.network.config._attn_implementation_internal = "flash_attention_2"
    assert torch.equal(denoiser.logits(hidden), expected)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=7), st.sampled_from([0, 5, 30, 1000]))
@settings(derandomize=True, deadline=None, max_examples=100)
def test_no_way_to_batch_costs_less_than_the_chosen_one(lengths, call_tokens):
    lengths.sort(reverse=True)

    def cost(bounds):
        return sum(call_tokens + lengths[start] * (stop - start) for start, stop in pairwise(bounds))

    chosen, inner = cheapest_batches(lengths, call_tokens), range(1, len(lengths))
    every = ([0, *cuts, len(lengths)] for count in range(len(lengths)) for cuts in combinations(inner, count))
    assert [index for batch in chosen for index in batch] == list(range(len(lengths)))
    assert cost([0, *(batch.stop for batch in chosen)]) == min(map(cost, every))


def test_prompts_of_many_lengths_take_few_calls_and_little_padding():
    _, denoiser = tiny.load(tiny.model("bert"))
    feeds = [Feed((1,) * length, [0]) for length in range(20, 220, 3)]

    batches = [[len(feeds[index].tokens) for index in batch] for batch in denoiser._similar_lengths(feeds)]
    assert len(batches) <= 7
    assert sum(max(batch) * len(batch) for batch in batches) <= 1.15 * sum(map(sum, batches))


@pytest.mark.parametrize("name", ["answerdotai/ModernBERT-base", "google-bert/bert-base-cased", "roberta"])
@pytest.mark.slow
def test_hub_models_give_the_logits_of_transformers(name):
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    name = tiny.named(name)
    checkpoint, denoiser = tiny.load.__wrapped__(name)
    text = "The capital of France is"
    ids = AutoTokenizer.from_pretrained(name)(text)["input_ids"]
    with torch.no_grad():
        expected = AutoModelForMaskedLM.from_pretrained(name)(torch.tensor([ids])).logits[0]

    assert [*checkpoint.special("cls"), *checkpoint.tokenizer.encode(text), *checkpoint.special("sep")] == ids
    assert checkpoint.max_length == (8192 if "Modern" in name else 512)
    assert checkpoint.source.revision or name == tiny.roberta()
    torch.testing.assert_close(tiny.logits(denoiser, ids), expected, atol=1e-3, rtol=0)


def test_modern_bert_gives_each_sequence_of_a_pass_what_transformers_gives_it_alone():
    """Some are longer than the window of its local attention, and two are of one length."""
    _, denoiser = tiny.load(tiny.model("bert"), tiny.adaptor("bert"))
    lengths = (40, 3, 17, 90, 18, 40)
    feeds = [Feed(tuple(range(9 * at, 9 * at + size)), [size - 1, 0]) for at, size in enumerate(lengths)]
    with torch.no_grad():
        expected = [denoiser.network(torch.tensor([feed.tokens])).logits[0, feed.rows] for feed in feeds]
        torch.testing.assert_close(denoiser.logits(denoiser.encode(feeds)), torch.cat(expected), atol=1e-4, rtol=0)


def test_packed_layers_compute_the_same():
    network = torch.nn.Sequential(torch.nn.Linear(256, 300), torch.nn.Linear(300, 256, bias=False))
    inputs, weight = torch.randn(256, 7).T[None], network[0].weight.detach()
    with torch.no_grad():
        expected = network(inputs)
        pack_linear_layers(network)
        if not isinstance(network[0], PackedLinear):
            pytest.skip("needs oneDNN on x86")
        torch.testing.assert_close(network(inputs), expected)
    assert torch.equal(network[0].weight, weight)


@pytest.mark.parametrize("operator", ["_reorder_linear_weight", "_linear_pointwise"])
@pytest.mark.parametrize("fault", ["missing", "other arguments", "other result"])
def test_a_torch_without_the_private_operators_is_only_slower(monkeypatch, operator, fault):
    operators = {
        name: getattr(torch.ops.mkldnn, name, None) for name in ("_reorder_linear_weight", "_linear_pointwise")
    }
    del operators[operator]
    if fault != "missing":
        operators[operator] = (lambda: None) if fault == "other arguments" else (lambda *_: torch.zeros(16))
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(**operators))
    network, inputs = torch.nn.Sequential(torch.nn.Linear(256, 300)), torch.randn(7, 256)
    expected = network(inputs)

    pack_linear_layers(network)
    assert torch.equal(network(inputs), expected)


@pytest.mark.parametrize("name", HUB_FILES)
def test_published_configs_give_the_published_weights(shared, name):
    folder = shared / "hub-files" / name
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    network = skeleton(folder)

    assert dict(network.named_parameters()).keys() == index["weight_map"].keys()
    assert sum(weight.numel() for weight in network.parameters()) == index["metadata"]["total_size"] // 2


@pytest.mark.parametrize("name", HUB_FILES)
@pytest.mark.parametrize("free", [[1, 1], [1, 1, 1, 1], [1, 3]])
def test_a_published_model_spreads_in_proportion_to_free_memory(shared, name, free):
    network = skeleton(shared / "hub-files" / name)

    homes = spread_layers(network, TransformerLayer, free)
    sizes = [0] * len(free)
    for path, home in homes.items():
        sizes[home] += sum(weight.numel() for weight in network.get_submodule(path).parameters())
    assert sum(sizes) == sum(weight.numel() for weight in network.parameters())
    assert [size / sum(sizes) for size in sizes] == pytest.approx([room / sum(free) for room in free], abs=0.07)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llada", {"num_experts": 64}, "lacks 'num_experts_per_tok'"),
        ("llada", {"alibi": True}, "alibi"),
        ("llada", {"rope": False}, "rope to False"),
        ("llada", {"n_layers": 2}, "blocks.2.attn_norm"),
        ("dream", {"rope_scaling": {"type": "yarn"}}, "rope_scaling to 'yarn'"),
        ("dream", {"intermediate_size": 64}, "calls for"),
        ("dream", {"model_type": "qwen2"}, "autoregressive"),
        ("dream", {"model_type": "llada2_moe"}, "--model-type llada2.0 or llada2.1"),
        ("bert", {"intermediate_size": 64}, "no usable"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, family, changes, message):
    with pytest.raises(UserError, match=message):
        tiny.load(copy_with_config(family, tmp_path, **changes))


def test_the_configs_eos_ends_a_reply_beside_the_tokenizers(tmp_path):
    checkpoint = open_checkpoint(Options(model=copy_with_config("llada", tmp_path, eos_token_id=[7, 9])))
    assert set(checkpoint.conventions(512).eos_ids) == {7, 9, *checkpoint.special("eos")}


def test_diffucoders_padding_ends_a_reply_and_outdates_only_its_own_answers(tmp_path):
    folder = copy_with_config("dream", tmp_path)
    plain = open_checkpoint(Options(model=folder))
    pad = max(plain.tokenizer.known_ids) + 1
    (tmp_path / "added_tokens.json").write_text(
        json.dumps(plain.source.read_json("added_tokens.json") | {"<|dlm_pad|>": pad})
    )
    padded = open_checkpoint(Options(model=folder))

    reader = ReplyReader(padded.tokenizer, padded.conventions(pad + 1).end_ids, padded.family.end_of_turn, ())
    assert reader.read([*padded.tokenizer.encode("12"), pad, *padded.tokenizer.encode("34")]) == ("12", "end")
    assert algorithm_versions(padded) == algorithm_versions(plain) | {
        "generation": algorithm_versions(plain)["generation"] + 1
    }


def with_large_activations(dtype, scale):
    checkpoint, denoiser = tiny.load.__wrapped__(tiny.model("dream"), dtype=dtype)
    for name in ("up_proj", "down_proj"):
        denoiser.network.get_parameter(f"model.layers.0.mlp.{name}.weight").mul_(scale)
    return checkpoint, denoiser


def test_float16_survives_activations_whose_squares_overflow():
    half, full = (tiny.logits(with_large_activations(dtype, 50)[1], range(20)) for dtype in ("float16", "float32"))
    torch.testing.assert_close(half, full, atol=0.2, rtol=0)


def test_an_overflow_inside_a_float16_network_is_refused():
    checkpoint, denoiser = with_large_activations("float16", 5000)
    request = tiny.likelihood(tiny.cases("likelihood", "dream", False)[0], mc_num=4)
    with pytest.raises(UserError, match=r"in float16.*float32"):
        tiny.answers(Engine.for_checkpoint(denoiser, checkpoint, None), [request])


def test_a_saved_head_is_used_though_the_config_ties_it(tmp_path):
    _, denoiser = tiny.load(copy_with_config("llada", tmp_path, weight_tying=True))
    assert torch.equal(tiny.logits(denoiser, range(20)), tiny.logits(tiny.load(tiny.model("llada"))[1], range(20)))


def test_the_rotary_base_is_read_where_transformers_5_saves_it(tmp_path):
    folder = copy_with_config("dream", tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 123})
    assert open_checkpoint(Options(model=folder)).architecture.rope_theta == 123


def test_a_missing_or_short_shard_is_named(tmp_path):
    folder = copy_with_config("llada", tmp_path)
    shard = tmp_path / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"00002\.safetensors.*cut short"):
        tiny.load(folder)
    shard.unlink()
    with pytest.raises(UserError, match="lacks model-00002"):
        tiny.load(folder)


def test_a_fused_head_that_left_its_embedding_is_used(tmp_path):
    folder = copy_with_config("bert", tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    weights["decoder.weight"] = torch.zeros_like(weights["model.embeddings.tok_embeddings.weight"])
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})

    _, denoiser = tiny.load(folder)
    assert torch.equal(tiny.logits(denoiser, [1, 2, 3]), weights["decoder.bias"].float().expand(3, -1))
    assert denoiser.network.get_input_embeddings().weight.any()


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("load_in_4bit", [False, True])
def test_a_kept_base_is_not_changed_by_an_adaptor(family, load_in_4bit):
    loader, found = Loader(keep_base=True), []
    for adaptor in (None, tiny.adaptor(family), None):
        options = Options(model=tiny.model(family), adaptor=adaptor, device="cpu", load_in_4bit=load_in_4bit)
        found.append(tiny.logits(loader.load(open_checkpoint(options), choose_placements(options)[0]), range(20)))

    assert torch.equal(found[0], found[2])
    assert not torch.allclose(found[0], found[1], atol=0.1)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_four_bits_are_nf4_weights_under_an_unmerged_adaptor(family, device):
    from bitsandbytes import functional, nn

    _, ours = tiny.load.__wrapped__(tiny.model(family), tiny.adaptor(family), device=device, load_in_4bit=True)
    quantised = [name for name, layer in ours.network.named_modules() if isinstance(layer, nn.Linear4bit)]
    checkpoint, plain = tiny.load.__wrapped__(tiny.model(family), device=device)
    for name in quantised:
        weight = plain.network.get_submodule(name.removesuffix(".base_layer")).weight
        packed = functional.quantize_4bit(weight.data, quant_type="nf4", compress_statistics=True, blocksize=64)
        weight.data = functional.dequantize_4bit(*packed)
    open_checkpoint(Options(adaptor=tiny.adaptor(family))).adaptor.apply(plain.network, merge=True)

    assert len(quantised) == (13 if checkpoint.family.name == "bert" else 21)
    assert all(name.endswith("base_layer") for name in quantised)
    ids = expected_logits(family)["input_ids"].flatten().tolist()
    torch.testing.assert_close(tiny.logits(ours, ids), tiny.logits(plain, ids), atol=1e-3, rtol=0)
