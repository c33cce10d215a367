"""SDAR, MDLM, BD3LM, Fast-dLLM v2 and iLLaDA: their authors' outputs, their real files, and telling them apart."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from dllm_runner import UserError, evaluate, generate
from dllm_runner.diffusion.queries import BlockGrid
from dllm_runner.engine.model import RequestOrigin
from dllm_runner.families import FAMILIES
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.network import build_skeleton
from dllm_runner.options import Options
from dllm_runner.tasks.prompts.encoding import Encoder
from dllm_runner.tasks.prompts.prompt_guard import guarded_renderer
from tests import tiny
from tests.tiny import copy_of

EXPECTED = tiny.TINY / "expected"
GENERATING = ("sdar", "a2d-qwen3", "bd3lm", "fast-dllm-v2")
each_placement = pytest.mark.parametrize(
    ("batch_size", "device"),
    [pytest.param(1, "cpu", marks=pytest.mark.slow), (None, "cpu"), pytest.param(None, "cuda", marks=pytest.mark.cuda)],
)


def cases(family):
    return tiny.read_lines(EXPECTED / f"generation-{family}.jsonl")


@pytest.mark.parametrize("family", [*GENERATING, "a2d-llama"])
def test_logits(family):
    saved = load_file(EXPECTED / f"logits-{family}.safetensors")
    ids, grid = saved["input_ids"].flatten().tolist(), None
    if "blocks" in saved:
        sizes = saved["blocks"].flatten().unique(return_counts=True)[1].tolist()
        grid = BlockGrid(max(sizes), sizes[0] % max(sizes))
    found = tiny.logits(tiny.engine(family).denoiser, ids, grid)
    torch.testing.assert_close(found, saved["logits"].reshape(found.shape), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", GENERATING)
@each_placement
def test_generation(family, batch_size, device):
    answers = tiny.answers(tiny.engine(family, False, batch_size, device=device), map(tiny.generation, cases(family)))

    assert len(answers) == 24
    for case, answer in zip(cases(family), answers, strict=True):
        assert answer.text == case["reply"], case
        assert all(ours in (theirs, None) for ours, theirs in zip(answer.trace.tokens, case["canvas"], strict=False))
        assert answer.cost.forward_passes + answer.cost.shared_passes <= case["reference_passes"], case


@pytest.mark.parametrize("family", GENERATING)
def test_options_and_text_give_the_cases_requests(family):
    checkpoint = tiny.load(tiny.model(family), **tiny.told(family))[0]
    for case in cases(family):
        options = Options(**case["settings"])
        chat = [{"role": "user", "content": case["question"]}]
        prompt = guarded_renderer(checkpoint, options)(chat) if case["chat"] else case["prompt"]
        request, _ = Encoder(checkpoint, options).encode(
            "generate_until", (prompt, {}), RequestOrigin("", 0, 0), chat=case["chat"], greedy=False
        )
        assert (request.prompt, request.sampling) == (tuple(case["prompt_ids"]), tiny.generation(case).sampling)


def test_enable_thinking_reaches_the_template():
    def ends_in_an_empty_thought(family, **options):
        checkpoint = tiny.load(tiny.model(family), **tiny.told(family))[0]
        return guarded_renderer(checkpoint, Options(**options))([{"role": "user", "content": "x"}]).endswith(
            "</think>\n\n"
        )

    assert ends_in_an_empty_thought("bd3lm") and ends_in_an_empty_thought("sdar", enable_thinking=False)
    assert not ends_in_an_empty_thought("sdar") and not ends_in_an_empty_thought("bd3lm", enable_thinking=True)


@pytest.mark.parametrize(
    ("folder", "family"),
    [
        ("SDAR-4B-Chat", "sdar"),
        ("SDAR-8B-Chat", "sdar"),
        pytest.param("SDAR-30B-A3B-Chat", "sdar_moe", marks=pytest.mark.slow),
        ("Fast_dLLM_v2_7B", "fast_dllm_v2"),
    ],
)
def test_a_real_config_builds_exactly_the_weights_of_its_index(shared, folder, family):
    config, index = (
        json.loads((shared / "hub-files" / folder / name).read_text())
        for name in ("config.json", "model.safetensors.index.json")
    )
    weights = dict(build_skeleton(FAMILIES[family].read_architecture(config)).named_parameters())
    assert weights.keys() == index["weight_map"].keys()
    assert 2 * sum(weight.numel() for weight in weights.values()) == index["metadata"]["total_size"]


@pytest.mark.parametrize(
    ("name", "training", "expected"),
    [
        ("Qwen3-diffusion-mdlm-v0.1", None, ("mdlm", 32, 0)),
        ("BD3LM/alpaca/checkpoint-final", None, ("bd3lm", 32, 0)),
        ("mdlm", {"right_shift_logits": False, "seed": 1, "block_size": 16}, ("bd3lm", 16, 0)),
        ("mine", {"seed": 1, "right_shift_logits": True}, ("mdlm", 32, 1)),
        ("mine", {"seed": 1}, None),
        ("mdlm-or-bd3lm", None, None),
    ],
)
def test_auto_goes_by_the_trainers_record_then_the_name_and_never_guesses(tmp_path, name, training, expected):
    folder = copy_of("bd3lm", tmp_path / name)
    if training:
        torch.save(SimpleNamespace(**training), folder / "training_args.bin")
    if not expected:
        with pytest.raises(UserError, match="--model-type mdlm or bd3lm"):
            open_checkpoint(Options(model=folder))
        return
    checkpoint = open_checkpoint(Options(model=folder))
    assert (checkpoint.family.name, checkpoint.family.block_length, checkpoint.family.shift) == expected
    assert f"model_type is {expected[0]}, going by" in checkpoint.notes[0]


def test_a_run_is_exact_and_resumes_only_as_the_same_family_and_blocks(tmp_path):
    run = {"model": tiny.model("bd3lm"), "tasks": [tiny.task("toy_add"), tiny.task("toy_colour")], "limit": 3}
    run |= {"output": tmp_path, "max_new_tokens": 16, "show_progress": False}
    results = evaluate(**run, cache="prefix")
    assert (results["model"]["family"], results["results"]["toy_colour"]["acc,none"]) == ("bd3lm", 1)
    assert all(settings["exact"] for settings in results["settings"].values())
    with pytest.raises(UserError, match="family was"):
        evaluate(**run, model_type="mdlm")
    with pytest.raises(UserError, match="block_length was"):
        evaluate(**run | {"tasks": tiny.task("toy_colour")}, block_length=4)


def test_an_adaptor_on_a_plain_qwen_gives_pefts_logits_once_its_training_is_named(tmp_path):
    import peft
    import transformers

    base = copy_of("bd3lm", tmp_path / "base", model_type="qwen3", architectures=["Qwen3ForCausalLM"], auto_map={})
    for name in ("added_tokens.json", "special_tokens_map.json", "tokenizer_config.json", "tokenizer.json"):
        content = json.loads((base / name).read_text())  # A plain base has no mask token.
        content = {key: value for key, value in content.items() if key not in ("<|mask|>", "mask_token")}
        content.get("added_tokens_decoder", {}).pop("505", None)
        content.get("added_tokens", [None]).pop()
        (base / name).write_text(json.dumps(content))
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    adapted = peft.get_peft_model(network, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "lora")
    with pytest.raises(UserError, match=r"autoregressive.*--model-type .*mdlm"):
        open_checkpoint(Options(model=tmp_path / "lora"))

    checkpoint, denoiser = tiny.load(str(tmp_path / "lora"), model_type="mdlm")
    ids = [48, 25, 505, 390, 505]
    expected = adapted(torch.tensor([ids]), attention_mask=torch.zeros(1, 1, 5, 5)).logits[0]
    assert checkpoint.tokenizer.mask_id == 505
    torch.testing.assert_close(tiny.logits(denoiser, ids), expected, atol=1e-3, rtol=0)

    ask = {"prompts": "Q: What is 2 plus 3?\nA:", "model_type": "bd3lm", "max_new_tokens": 8}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(base / "tokenizer.json"), eos_token="<|im_end|>"
    )
    assert generate(adapted, tokenizer=tokenizer, **ask) == generate(tmp_path / "lora", **ask)


def test_illada_has_llamas_layers_and_a_mask_that_it_does_not_declare(tmp_path):
    folder = copy_of("a2d-llama", tmp_path / "illada", model_type="illada", architectures=["ILLaDAForCausalLM"])
    for path in folder.glob("*token*.json"):
        content = json.loads(path.read_text().replace("<|mask|>", "<[MASK]>"))
        path.write_text(json.dumps({key: value for key, value in content.items() if key != "mask_token"}))
    checkpoint, denoiser = tiny.load(str(folder))
    assert (checkpoint.family.name, checkpoint.tokenizer.mask_id) == ("llada", 505)
    assert tiny.logits(denoiser, [1, 505, 3]).equal(tiny.logits(tiny.engine("a2d-llama").denoiser, [1, 505, 3]))


def test_a_block_causal_model_refuses_a_gap():
    with pytest.raises(UserError, match="cannot fill a gap"):
        generate(tiny.model("sdar"), "The <gap> sees the cat.")
