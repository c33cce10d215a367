"""Experts as people save them: in one tensor for a layer, and with LoRA made by `target_parameters`."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dllm_runner import UserError, generate
from dllm_runner.diffusion.queries import BlockGrid
from dllm_runner.models.encoder_decoder import Noisy
from dllm_runner.models.stacked_experts import take_stacked_lora
from tests import stand_in_card, tiny
from tests.models.test_experts import needs_gemma

IDS, GRID = list(range(260, 276)), BlockGrid(8, 0)
FORMS = {
    "dInfer": {"w1": ("gate", "up"), "w2": ("down",)},
    "transformers": {"experts.gate_up_proj": ("gate", "up"), "experts.down_proj": ("down",)},
    "dFactory": {f"experts.{part}_proj": (part,) for part in ("gate", "up", "down")},
}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
needs_stacks = pytest.mark.skipif(transformers.__version__ < "5", reason="needs a transformers that stacks experts")


def weights_of(family):
    paths = Path(tiny.model(family)).glob("*.safetensors")
    return {name: weight.float() for path in paths for name, weight in load_file(path).items()}


def saved(family, folder, weights, **config):
    tiny.copy_of(family, folder, **config)
    for path in folder.glob("model*"):
        path.unlink()
    save_file({name: weight.clone() for name, weight in weights.items()}, folder / "model.safetensors")
    return str(folder)


def stacked(weights, form):
    result = {name: weight for name, weight in weights.items() if ".experts." not in name}
    for mlp in {name.partition(".experts.")[0] for name in weights.keys() - result.keys()}:
        for stack, parts in FORMS[form].items():
            experts = range(len(weights[f"{mlp}.gate.weight"]))
            rows = [torch.cat([weights[f"{mlp}.experts.{n}.{part}_proj.weight"] for part in parts]) for n in experts]
            result[f"{mlp}.{stack}"] = torch.stack(rows)
    return result


def logits(model, adaptor=None, **options):
    return tiny.logits(tiny.load.__wrapped__(str(model), adaptor and str(adaptor), **options)[1], IDS, GRID)


@pytest.mark.parametrize(
    ("family", "form", "config"),
    [
        ("llada-moe", "dInfer", {}),
        ("sdar-moe", "transformers", {}),
        ("llada2.2", "dFactory", {"model_type": "llada2_moe_veomni"}),
    ],
)
def test_stacked_experts_give_the_plain_checkpoints_logits(family, form, config, tmp_path):
    folder = saved(family, tmp_path / "model", stacked(weights_of(family), form), **config)
    assert logits(folder).equal(logits(tiny.model(family)))


def test_a_stack_of_the_wrong_shape_is_refused(tmp_path):
    weights = stacked(weights_of("sdar-moe"), "dInfer")
    weights["model.layers.1.mlp.w2"] = weights["model.layers.1.mlp.w2"].mT.contiguous()
    with pytest.raises(UserError, match=r"has \[24, 96\] for model.layers.1.mlp.experts.0.down_proj"):
        logits(saved("sdar-moe", tmp_path / "model", weights))


def test_experts_that_are_all_sdars_own_mlp_give_sdars_replies(tmp_path):
    weights = {}
    for name, weight in weights_of("sdar").items():
        weights |= {name.replace(".mlp.", f".mlp.experts.{number}."): weight for number in range(4)}
        if "up_proj" in name:
            weights[name.replace("up_proj", "gate")] = weight[:4]
    routing = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192, "norm_topk_prob": True}
    folder = saved("sdar", tmp_path / "model", weights, model_type="sdar_moe", **routing)
    ask = {"prompts": ["What is 2 + 3?", "Tell a story about the bee."], "max_new_tokens": 16, "device": "cpu"}
    assert generate(folder, **ask) == generate(tiny.model("sdar"), **ask)


@pytest.fixture(scope="module")
def qwen_lora(tmp_path_factory):
    """An adaptor that PEFT made on transformers' class for SDAR's weights, and the logits that PEFT gives with it."""
    folder = tmp_path_factory.mktemp("lora")
    config = json.loads(Path(tiny.model("sdar-moe"), "config.json").read_text()) | {"model_type": "qwen3_moe"}
    network = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config)).float()
    network.load_state_dict(stacked(weights_of("sdar-moe"), "transformers"))
    torch.manual_seed(0)
    patterns = {"rank_pattern": {"gate_up_proj": 3}, "alpha_pattern": {"gate_up_proj": 2, "gate.weight": 1}}
    targets = {"target_modules": ["q_proj"], "target_parameters": [*STACKS, "mlp.gate.weight"]}
    settings = peft.LoraConfig(r=2, lora_alpha=3, use_rslora=True, init_lora_weights=False, **patterns, **targets)
    adapted = peft.get_peft_model(network, settings).eval()
    for name, factor in adapted.named_parameters():
        factor.data *= 0.5 if "lora_B" in name else 1  # A larger update makes the model chaotic in fewer bits.
    adapted.save_pretrained(folder)
    blocks = torch.arange(len(IDS)) // GRID.length
    mask = torch.where(blocks <= blocks[:, None], 0, -torch.inf)[None, None]
    with torch.no_grad():
        return folder, adapted(torch.tensor([IDS]), attention_mask=mask).logits[0]


@needs_stacks
def test_lora_on_stacks_gives_pefts_logits(qwen_lora):
    folder, expected = qwen_lora
    torch.testing.assert_close(logits(tiny.model("sdar-moe"), folder), expected, atol=1e-3, rtol=0)


@needs_stacks
def test_lora_on_stacks_acts_in_16_bits_on_a_card(qwen_lora):
    folder, expected = qwen_lora
    with stand_in_card.cards():
        found, base = (logits(tiny.model("sdar-moe"), lora, dtype="bfloat16", device="cuda") for lora in (folder, None))
    assert (found - expected).norm() < (base - expected).norm() / 5


def save_lora(family, form, folder, is_before_0_19=False):
    """Returns the weights with the adaptor merged in. PEFT 0.19 swapped the roles of the two factors."""
    weights, generator, factors = stacked(weights_of(family), form), torch.Generator().manual_seed(0), {}
    for depth, stack in enumerate(reversed(FORMS[form])):
        name = f"model.layers.1.mlp.{stack}"
        experts, *sides = weights[name].shape
        rows, columns = reversed(sides) if is_before_0_19 else sides
        a, b = (torch.randn(size, generator=generator) / 4 for size in ((experts, 2, columns), (rows, 2, experts)))
        update = 1.5 * torch.einsum("ore,eri->eoi", b, a)
        weights[name] = weights[name] + (update.mT if is_before_0_19 else update)
        wrapper = f"base_model.model.{name.rpartition('.')[0]}{'.base_layer' * depth}"
        factors |= {f"{wrapper}.lora_A.weight": a.flatten(0, 1), f"{wrapper}.lora_B.weight": b.flatten(1)}
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_parameters": sorted(FORMS[form])}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return weights


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_before_0_19", [True, False])
def test_lora_on_each_form_equals_the_merged_weights(form, is_before_0_19, tmp_path):
    expected = logits(saved("sdar-moe", tmp_path / "merged", save_lora("sdar-moe", form, tmp_path, is_before_0_19)))
    torch.testing.assert_close(logits(tiny.model("sdar-moe"), tmp_path), expected, atol=1e-3, rtol=0)
    assert (expected - logits(tiny.model("sdar-moe"))).abs().max() > 0.1


@pytest.mark.slow
def test_lora_on_stacks_acts_on_a_4_bit_base(tmp_path):
    expected = logits(saved("llada2.2", tmp_path / "merged", save_lora("llada2.2", "dFactory", tmp_path)))
    found, base = (logits(tiny.model("llada2.2"), lora, load_in_4bit=True) for lora in (tmp_path, None))
    changes = (found - base).flatten(), (expected - logits(tiny.model("llada2.2"))).flatten()
    assert torch.cosine_similarity(*changes, dim=0) > 0.5  # In so small a model, 4 bits alone change much.


@pytest.mark.parametrize(("peft_version", "is_transposed"), [(None, True), ("0.18.1", True), ("0.19.0", False)])
def test_pefts_version_decides_which_way_round_a_square_stacks_factors_are(peft_version, is_transposed):
    network = torch.nn.ModuleDict({"experts": torch.nn.ParameterDict({"both": torch.zeros(1, 3, 3)})})
    a, b = torch.tensor([[1.0, 2, 3]]), torch.tensor([[1.0], [0], [0]])
    tensors = {"base_model.model.experts.lora_A.weight": a, "base_model.model.experts.lora_B.weight": b}
    config = {"r": 1, "lora_alpha": 1, "rank_pattern": {}, "alpha_pattern": {}, "target_parameters": ["both"]}
    (lora,) = take_stacked_lora(tensors, config | {"peft_version": peft_version}, network).values()
    assert (lora.up @ lora.down)[0].equal((b @ a).T if is_transposed else b @ a)


@needs_stacks
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"r": 4}, "factors of ([16, 24], [96, 16]) for model.layers.0.mlp.experts.down_proj"),
        ({"target_parameters": STACKS[:1]}, "not those that its target_parameters calls for"),
        ({"target_parameters": None}, "model.layers.0.mlp.experts is not a layer that LoRA applies to"),
    ],
)
def test_an_adaptor_whose_config_is_not_that_of_its_stacks_is_refused(qwen_lora, change, message, tmp_path):
    path = shutil.copytree(qwen_lora[0], tmp_path / "lora") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=re.escape(message)):
        logits(tiny.model("sdar-moe"), path.parent)


@needs_gemma
@torch.no_grad()
def test_lora_on_diffusion_gemmas_experts_gives_pefts_logits(tmp_path):
    """Its two modes share their experts, and PEFT gives each mode its own update."""
    torch.manual_seed(0)
    network = transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(
        tiny.model("diffusion-gemma"), dtype=torch.float32
    )
    settings = peft.LoraConfig(r=2, lora_alpha=16, target_modules=[], target_parameters=STACKS, init_lora_weights=False)
    adapted, canvas = peft.get_peft_model(network, settings), torch.tensor(IDS)
    adapted.save_pretrained(tmp_path)
    expected = adapted(input_ids=torch.tensor([[2, 350, 270]]), decoder_input_ids=canvas[None]).logits

    def ours(folder):
        denoiser = tiny.load(folder)[1]
        return denoiser.logits(denoiser.denoise([Noisy(denoiser.read((2, 350, 270)), canvas, None)]))

    torch.testing.assert_close(ours(str(tmp_path)), expected, atol=1e-3, rtol=0)
    assert (ours(tiny.model("diffusion-gemma")) - expected).abs().max() > 0.1
