"""LLaDA-MoE, LLaDA2 and DiffusionGemma: their authors' outputs, their real files, and adaptors."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dllm_runner import UserError, evaluate
from dllm_runner.diffusion.queries import BlockGrid
from dllm_runner.engine.model import RequestOrigin
from dllm_runner.families import FAMILIES
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.encoder_decoder import Noisy
from dllm_runner.models.experts import _Expert
from dllm_runner.models.loading import Loader
from dllm_runner.models.network import TransformerLayer, build_skeleton
from dllm_runner.models.placement import choose_placements, spread_layers
from dllm_runner.options import Options
from dllm_runner.tasks.prompts.encoding import Encoder
from dllm_runner.tasks.prompts.prompt_guard import guarded_renderer
from tests import tiny

EXPECTED = tiny.TINY / "expected"
HAS_GEMMA = hasattr(transformers, "DiffusionGemmaForBlockDiffusion")
needs_gemma = pytest.mark.skipif(not HAS_GEMMA, reason="needs a transformers that has DiffusionGemma")
each_placement = pytest.mark.parametrize(
    ("batch_size", "device"),
    [pytest.param(1, "cpu", marks=pytest.mark.slow), (None, "cpu"), pytest.param(None, "cuda", marks=pytest.mark.cuda)],
)


def request_for(case, checkpoint):
    """From the case's text and options, as a run would make it."""
    options = Options(**case["settings"], enable_thinking=case.get("thinking"))
    chat = [{"role": "user", "content": case["question"]}]
    prompt = guarded_renderer(checkpoint, options)(chat) if case["chat"] else case["prompt"]
    encoder = Encoder(checkpoint, options)
    request, _ = encoder.encode(
        "generate_until", (prompt, {}), RequestOrigin("", 0, 0), chat=case["chat"], greedy=False
    )
    assert request.prompt == tuple(case["prompt_ids"])
    return replace(request, seed=options.seed or 0)


def test_logits():
    moe, llada2 = (load_file(EXPECTED / f"logits-{name}.safetensors") for name in ("llada-moe", "llada2"))
    for family, saved, key, grid in [
        ("llada-moe", moe, "logits", None),
        ("llada2", llada2, "logits", BlockGrid(16, 0)),
        ("llada2", llada2, "logits_block_4", BlockGrid(4, 0)),
    ]:
        found = tiny.logits(tiny.engine(family).denoiser, saved["input_ids"].flatten().tolist(), grid)
        torch.testing.assert_close(found, saved[key].reshape(found.shape), atol=1e-3, rtol=0)


@needs_gemma
@torch.no_grad()
def test_diffusion_gemmas_logits_beside_a_shorter_prefix():
    saved, denoiser = (
        load_file(EXPECTED / "logits-diffusion-gemma.safetensors"),
        tiny.engine("diffusion-gemma").denoiser,
    )
    first, second = (saved[key].reshape(16, -1) for key in ("logits", "logits_self_conditioned"))
    prefix, canvas = saved["input_ids"].flatten().tolist(), saved["canvas_ids"].flatten()
    batch = [
        Noisy(denoiser.read(ids), canvas, last) for ids, last in ((prefix, None), (prefix, first / 0.8), ([2], None))
    ]
    found = denoiser.logits(denoiser.denoise(batch))
    torch.testing.assert_close(found[:2], torch.stack([first, second]), atol=1e-3, rtol=0)
    torch.testing.assert_close(found[2:], denoiser.logits(denoiser.denoise(batch[2:])), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "version"),
    [
        ("llada-moe", None),
        ("llada2", "2.0"),
        ("llada2", "2.1"),
        pytest.param("diffusion-gemma", None, marks=needs_gemma),
    ],
)
@each_placement
def test_generation(family, version, batch_size, device):
    from dllm_runner.engine.engine import Engine

    cases = [
        case for case in tiny.read_lines(EXPECTED / f"generation-{family}.jsonl") if case.get("version") == version
    ]
    if family == "diffusion-gemma" and device == "cuda":  # A GPU's random stream is another.
        cases = [case | {"canvas": [], "reference_passes": 144} for case in cases if case["any_seed"]]
    checkpoint, denoiser = tiny.load(tiny.model(family), device=device, model_type=version and f"llada{version}")
    requests = [request_for(case, checkpoint) for case in cases]
    answers = tiny.answers(Engine.for_checkpoint(denoiser, checkpoint, batch_size), requests)

    assert len(cases) >= 7
    for case, request, answer in zip(cases, requests, answers, strict=True):
        assert answer.text == case["reply"], case
        tokens = case["canvas"][: len(answer.trace.tokens)]
        assert all(
            ours in (theirs, None) or theirs == 0 for ours, theirs in zip(answer.trace.tokens, tokens, strict=False)
        )
        passes = answer.cost.forward_passes + answer.cost.shared_passes
        assert passes <= min(case.get("reference_passes", passes), request.most_passes), case


def test_routed_experts_are_never_called_one_by_one():
    denoiser, called = tiny.engine("llada-moe").denoiser, []
    hooks = [
        layer.register_forward_hook(lambda *_: called.append(1))
        for layer in denoiser.network.modules()
        if isinstance(layer, _Expert)
    ]
    tiny.logits(denoiser, range(20))
    for hook in hooks:
        hook.remove()
    assert (len(hooks), called) == (48, [])


@pytest.mark.slow
def test_the_real_llada2_config_builds_exactly_the_weights_of_its_index_and_spreads_by_layer(shared):
    folder = shared / "hub-files" / "LLaDA2.1-mini"
    config, index = (
        json.loads((folder / name).read_text()) for name in ("config.json", "model.safetensors.index.json")
    )
    skeleton = build_skeleton(FAMILIES["llada2.1"].read_architecture(config))
    weights = dict(skeleton.named_parameters())
    assert weights.keys() == index["weight_map"].keys()
    assert sum(weight.numel() for weight in weights.values()) == 16_255_643_392


def test_model_parallel_keeps_a_layers_experts_together():
    shape = open_checkpoint(Options(model=tiny.model("llada2"), model_type="llada2.0")).architecture
    skeleton = build_skeleton(shape)
    homes = spread_layers(skeleton, TransformerLayer, [1, 1])
    assert set(homes.values()) == {0, 1} and max(name.count(".") for name in homes) == 2


@needs_gemma
def test_the_real_diffusion_gemma_config_has_its_parameters(shared):
    config = transformers.AutoConfig.from_pretrained(shared / "hub-files" / "diffusiongemma-26B-A4B-it")
    with torch.device("meta"):
        skeleton = getattr(transformers, FAMILIES["diffusion_gemma"].transformers_class)(config)
    assert sum(weight.numel() for weight in skeleton.parameters()) == 25_823_778_864


@pytest.mark.parametrize("family", ["llada-moe", "llada2", "llada2.2"])
@pytest.mark.slow
def test_lora_on_every_linear_layer_equals_the_merged_weights_and_leaves_the_base(family, tmp_path):
    weights = {
        name: tensor.float()
        for path in (tiny.TINY / f"tiny-{family}").glob("*.safetensors")
        for name, tensor in load_file(path).items()
    }
    generator, low_rank = torch.Generator().manual_seed(0), {}
    for name, weight in weights.items():
        if "layers" in name and weight.ndim == 2:
            a, b = (torch.randn(size, generator=generator) / 12 for size in ((2, weight.shape[1]), (len(weight), 2)))
            low_rank |= {
                f"base_model.model.{name[:-7]}.lora_{part}.weight": factor for part, factor in (("A", a), ("B", b))
            }
            weight += b @ a
    merged = shutil.copytree(tiny.model(family), tmp_path / "merged", ignore=shutil.ignore_patterns("model*"))
    save_file(weights, merged / "model.safetensors")
    save_file(low_rank, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))

    def logits(loader, model, **options):
        options = Options(model=model, device="cpu", **options, **tiny.told(family))
        return tiny.logits(loader.load(open_checkpoint(options), choose_placements(options)[0]), range(20))

    loader, expected = Loader(keep_base=True), logits(Loader(), merged)
    base = logits(loader, tiny.model(family))
    torch.testing.assert_close(logits(loader, tiny.model(family), adaptor=tmp_path), expected, atol=1e-3, rtol=0)
    assert logits(loader, tiny.model(family)).equal(base)
    unmerged = logits(loader, tiny.model(family), adaptor=tmp_path, dtype="bfloat16")
    assert (unmerged - expected).norm() < (base - expected).norm() / 3


@needs_gemma
def test_lora_on_diffusion_gemma_gives_pefts_logits(tmp_path):
    import peft

    torch.manual_seed(0)
    network = transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(
        tiny.model("diffusion-gemma"), dtype=torch.float32
    )
    adapted = peft.get_peft_model(
        network, peft.LoraConfig(target_modules=r".*decoder.*\.[qo]_proj", init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path)
    denoiser, canvas = tiny.load(str(tmp_path))[1], torch.arange(300, 316)
    with torch.no_grad():
        expected = adapted(input_ids=torch.tensor([[2, 350, 270]]), decoder_input_ids=canvas[None]).logits
        found = denoiser.logits(denoiser.denoise([Noisy(denoiser.read((2, 350, 270)), canvas, None)]))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("LLaDA2.0-mini", "llada2.0"),
        ("LLaDA2.1-flash", "llada2.1"),
        ("mine", "llada2.0 or llada2.1"),
        ("LLaDA2.2-mini", "llada2.0 or llada2.1"),  # Its config is not that of 2.2.
    ],
)
def test_llada2_goes_by_its_name(tmp_path, name, expected):
    options = Options(model=shutil.copytree(tiny.model("llada2"), tmp_path / name))
    if expected in FAMILIES:
        assert open_checkpoint(options).family.name == expected
    else:
        with pytest.raises(UserError, match=re.escape(expected)):
            open_checkpoint(options)


def test_diffusion_gemma_runs_written_tasks_or_names_the_transformers_that_it_needs():
    run = {"model": tiny.model("diffusion-gemma"), "limit": 4, "max_new_tokens": 16, "show_progress": False}
    if not HAS_GEMMA:
        with pytest.raises(UserError, match=r"needs transformers 5\.27"):
            evaluate(**run, tasks=tiny.task("toy_add"))
        return
    results = evaluate(**run, tasks=tiny.task("toy_add"), temperature=0.5, apply_chat_template=False)
    assert results["results"]["toy_add"][results["primary_metrics"]["toy_add"]] >= 0.5
    assert (results["settings"]["toy_add"]["steps"], results["settings"]["toy_add"]["t_max"]) == (48, 0.8)
    assert any("temperature has no effect on diffusion_gemma" in warning for warning in results["warnings"])
    with pytest.raises(UserError, match="mmlu_letter"):
        evaluate(**run, tasks=tiny.task("toy_colour"))
