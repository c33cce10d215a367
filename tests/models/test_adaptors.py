"""Adaptors as PEFT saves them, against the logits of the model that was saved."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dllm_runner.errors import UserError
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.options import Options
from tests import tiny

IDS = list(range(280, 310))
KINDS = {
    "rslora": {"use_rslora": True},
    "dora": {"use_dora": True},
    "patterns": {"rank_pattern": {"Wqkv": 2, "q_proj": 2}, "alpha_pattern": {"Wo": 3, "up_proj": 3}},
    "some_layers": {"layers_to_transform": [1]},
    "biases": {"bias": "all"},
    "low_rank_bias": {"lora_bias": True},
    "pissa": {"init_lora_weights": "pissa"},
    "saved_head": {"modules_to_save": ["decoder", "lm_head", "final_norm", "post_attention_layernorm"]},
    "saved_embedding": {"modules_to_save": ["tok_embeddings", "embed_tokens"]},
    "low_rank_ends": {"target_modules": ["tok_embeddings", "decoder", "embed_tokens", "lm_head"]},
    "trainable_tokens": {"trainable_token_indices": [285, 300]},
}


def reference(family, dtype=torch.float32):
    """transformers' own model. Dream has Qwen2's weights, and differs only in its attention mask."""
    if family == "bert":
        return transformers.AutoModelForMaskedLM.from_pretrained(tiny.model("bert"), dtype=dtype)
    config = json.loads((tiny.TINY / "tiny-dream" / "config.json").read_text())
    settings = {key: value for key, value in config.items() if key not in ("model_type", "auto_map", "torch_dtype")}
    return transformers.Qwen2ForCausalLM.from_pretrained(
        tiny.model("dream"), config=transformers.Qwen2Config(**settings), dtype=dtype
    )


def reference_logits(model, family, ids=IDS):
    see_all = None if family == "bert" else torch.zeros(1, 1, len(ids), len(ids), dtype=model.dtype)
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([ids]), attention_mask=see_all).logits[0].float()


def trained(model, size=0.05, **settings):
    settings = {"r": 4, "lora_alpha": 8, "target_modules": ["Wqkv", "Wo", "q_proj", "up_proj"]} | settings
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += size * torch.randn_like(weight)
    return model


def edited(family, folder, weights=None, **config):
    shutil.copytree(tiny.adaptor(family), folder, dirs_exist_ok=True)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if weights:
        save_file(weights(load_file(folder / "adapter_model.safetensors")), folder / "adapter_model.safetensors")
    return str(folder)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["bert", "dream"])
@pytest.mark.parametrize("kind", KINDS)
def test_what_trainers_save(tmp_path, family, kind):
    if not all(hasattr(peft.LoraConfig(), key) for key in KINDS[kind]):
        pytest.skip("needs a newer PEFT to save it")
    model = trained(reference(family), **KINDS[kind])
    model.save_pretrained(tmp_path, save_embedding_layers=kind == "low_rank_ends")

    _, denoiser = tiny.load.__wrapped__(tiny.model(family), str(tmp_path))
    expected = reference_logits(model, family)
    assert (expected - reference_logits(reference(family), family)).abs().max() > 0.1
    torch.testing.assert_close(tiny.logits(denoiser, IDS), expected, atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["bert", "dream"])
@pytest.mark.parametrize("kind", [None, "saved_embedding", "low_rank_ends"])
def test_resized_embeddings(tmp_path, family, kind):
    base = reference(family)
    base.resize_token_embeddings(520, mean_resizing=False)
    model = trained(base, **KINDS.get(kind, {}))
    model.save_pretrained(tmp_path, save_embedding_layers=True)

    _, denoiser = tiny.load.__wrapped__(tiny.model(family), str(tmp_path))
    ids = [*IDS, 515]
    torch.testing.assert_close(tiny.logits(denoiser, ids), reference_logits(model, family, ids), atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("size", [505, 520])
@pytest.mark.parametrize(
    "settings",
    [{"target_modules": ["embed_tokens"]}, {"target_modules": ["lm_head"]}, {"modules_to_save": ["embed_tokens"]}],
)
def test_a_resize_that_was_not_saved_is_named(tmp_path, size, settings):
    base = reference("dream")
    base.resize_token_embeddings(size, mean_resizing=False)
    trained(base, **settings).save_pretrained(tmp_path, save_embedding_layers=False)

    with pytest.raises(UserError, match=r"resized.*save_embedding_layers"):
        tiny.load(tiny.model("dream"), str(tmp_path))


def test_trained_tokens_past_the_bases_vocabulary_are_named(tmp_path):
    rows = {"base_model.model.model.transformer.wte.token_adapter.trainable_tokens_delta": torch.ones(1, 96)}
    adaptor = edited("llada", tmp_path, lambda weights: weights | rows, trainable_token_indices=[512])
    with pytest.raises(UserError, match=r"token 512.*resized"):
        tiny.load(tiny.model("llada"), adaptor)


@pytest.mark.parametrize(
    ("plain", "wrapped"),
    [
        ("base_model.", "_orig_mod.base_model."),
        ("base_model.", "_orig_mod.module.base_model."),
        ("base_model.", "module._orig_mod.base_model."),
        ("base_model.model.", "base_model.model._orig_mod."),
        ("blocks.1.", "blocks.1._orig_mod._checkpoint_wrapped_module."),
    ],
)
def test_an_adaptor_saved_under_compile_or_another_wrapper_is_the_same_adaptor(tmp_path, plain, wrapped):
    def rename(weights):
        assert any(plain in name for name in weights)
        return {name.replace(plain, wrapped): tensor for name, tensor in weights.items()}

    _, found = tiny.load.__wrapped__(tiny.model("llada"), edited("llada", tmp_path, rename))
    _, expected = tiny.load(tiny.model("llada"), tiny.adaptor("llada"))
    assert torch.equal(tiny.logits(found, IDS), tiny.logits(expected, IDS))


@pytest.mark.parametrize(("zeroed", "warnings"), [("lora_B", 1), ("blocks.0.q_proj.lora_B", 0)])
def test_an_adaptor_that_changes_nothing_gets_a_warning(tmp_path, zeroed, warnings):
    adaptor = edited("llada", tmp_path, lambda saved: {name: saved[name] * (zeroed not in name) for name in saved})
    checkpoint = open_checkpoint(Options(model=tiny.model("llada"), adaptor=adaptor))
    assert ["changes nothing" in warning for warning in checkpoint.warnings] == [True] * warnings


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pissa_on_a_tied_head_is_refused(tmp_path):
    trained(reference("bert"), init_lora_weights="pissa", target_modules=["decoder"]).save_pretrained(tmp_path)

    with pytest.raises(UserError, match="tied weight decoder"):
        tiny.load(tiny.model("bert"), str(tmp_path))


def test_small_updates_survive_sixteen_bits_as_well_as_in_peft(tmp_path):
    model = trained(reference("bert", torch.bfloat16), size=1e-3)
    model.save_pretrained(tmp_path)
    pefts = reference_logits(model, "bert")
    exact, ours, base = (
        tiny.logits(tiny.load.__wrapped__(tiny.model("bert"), adaptor, dtype=dtype)[1], IDS)
        for adaptor, dtype in ((str(tmp_path), "float32"), (str(tmp_path), "bfloat16"), (None, "bfloat16"))
    )
    assert (ours - exact).norm() <= 1.5 * (pefts - exact).norm()
    assert not ours.equal(base) and not ours.equal(reference_logits(model.merge_and_unload(), "bert"))


def test_ff_out_names_both_the_head_and_the_down_projections(tmp_path):
    plain = tiny.logits(tiny.load(tiny.model("llada"), tiny.adaptor("llada"))[1], IDS)
    blocks_only = edited("llada", tmp_path / "blocks", target_modules=["ff_out", "q_proj"])
    assert torch.equal(tiny.logits(tiny.load(tiny.model("llada"), blocks_only)[1], IDS), plain)

    up = torch.zeros(512, 4).index_fill(0, torch.tensor([7]), 1)
    head = {"lora_A.weight": torch.ones(4, 96), "lora_B.weight": up}
    head = {f"base_model.model.model.transformer.ff_out.{name}": tensor for name, tensor in head.items()}
    with_head = edited("llada", tmp_path / "head", lambda weights: weights | head)
    changed = (tiny.logits(tiny.load(tiny.model("llada"), with_head)[1], IDS) != plain).any(0)
    assert changed.nonzero().flatten().tolist() == [7]


@pytest.mark.parametrize(
    ("weights", "config", "message"),
    [
        (None, {"peft_type": "IA3"}, "peft_type to 'IA3'"),
        (None, {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        (None, {"init_lora_weights": "loftq"}, "loftq"),
        (None, {"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*randomised SVD"),
        (None, {"r": 8}, r"calls for \[8, 96\]"),
        (None, {"use_dora": True}, "has nothing for .*magnitude"),
        (lambda weights: dict(list(weights.items())[1:]), {}, "has nothing for .*lora_A"),
        (lambda weights: weights | {"base_model.model.extra.weight": torch.ones(1)}, {}, "no layer extra"),
        (lambda weights: {key: torch.ones(0) for key in weights}, {}, "does not fit"),
        (lambda weights: weights | {"base_model.model.model.transformer.wte.weight": torch.ones(600, 96)}, {}, "both"),
    ],
)
def test_an_adaptor_is_applied_whole_or_refused(tmp_path, weights, config, message):
    with pytest.raises(UserError, match=message):
        tiny.load(tiny.model("llada"), edited("llada", tmp_path, weights, **config))


@pytest.mark.parametrize(("family", "other"), [("llada", "dream"), ("dream", "bert"), ("bert", "llada")])
def test_an_adaptor_of_another_base_is_refused(family, other):
    with pytest.raises(UserError, match=f"does not fit.*trained on .tiny-{other}"):
        tiny.load(tiny.model(family), tiny.adaptor(other))


@pytest.mark.parametrize("option", ["model", "adaptor"])
def test_an_adaptor_alone_finds_its_base(option):
    checkpoint = open_checkpoint(Options(**{option: tiny.adaptor("dream")}))

    assert (checkpoint.source.folder.name, checkpoint.adaptor.source.folder.name) == ("tiny-dream", "tiny-dream-lora")
    assert checkpoint.warnings == []


def test_another_recorded_base_is_a_warning_for_a_folder_and_an_error_for_a_hub_id(tmp_path):
    adaptor = edited("bert", tmp_path, base_model_name_or_path="answerdotai/ModernBERT-large")

    assert "trained on answerdotai" in open_checkpoint(Options(model=tiny.model("bert"), adaptor=adaptor)).warnings[0]
    with pytest.raises(UserError, match="trained on answerdotai/ModernBERT-large"):
        open_checkpoint(Options(model="answerdotai/ModernBERT-base", adaptor=adaptor))


def test_the_adaptors_tokenizer_and_template_win(tmp_path):
    adaptor = edited("llada", tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny.TINY / "tiny-llada" / name, tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}<{{ messages[0].content }}>")

    checkpoint = open_checkpoint(Options(model=tiny.model("llada"), adaptor=adaptor))
    assert checkpoint.origins == {"tokenizer": "adaptor", "chat_template": "adaptor"}
    assert checkpoint.tokenizer.render_chat([{"role": "user", "content": "Hi"}]) == "<|startoftext|><Hi>"


def test_a_folder_with_both_a_model_and_an_adaptor_has_to_say_which_it_means(tmp_path):
    folder = edited("bert", tmp_path)
    shutil.copytree(tiny.model("bert"), tmp_path, dirs_exist_ok=True)

    with pytest.raises(UserError, match="both a whole model and an adaptor"):
        tiny.load(folder)
    once = tiny.logits(tiny.load(tiny.model("bert"), tiny.adaptor("bert"))[1], IDS)
    assert torch.equal(tiny.logits(tiny.load(folder, folder)[1], IDS), once)
