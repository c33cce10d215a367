"""What is chosen for a card, what is refused on one, and what is kept from running there."""

import subprocess
import sys

import pytest
import torch

from dllm_runner.errors import UserError
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.denoiser import Feed
from dllm_runner.models.encoder_decoder import Noisy
from dllm_runner.models.fitting import weights_do_not_fit
from dllm_runner.models.own_class import OwnClass
from dllm_runner.models.placement import choose_placements
from dllm_runner.options import Options
from tests import stand_in_card, tiny
from tests.models.test_experts import needs_gemma

V100, T4, A100, RTX_4090, RTX_5090 = (7, 0), (7, 5), (8, 0), (8, 9), (12, 0)
OLD_BUILD, NEW_BUILD = "sm_70 sm_75 sm_80 sm_86 sm_90a", "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"


@pytest.fixture
def dtypes_on(monkeypatch):
    def choose(cards, build, **options):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: cards[device.index])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")
        monkeypatch.setattr(torch.cuda, "get_arch_list", build.split)
        return [placement.dtype_name for placement in choose_placements(Options(**options))]

    return choose


@pytest.mark.parametrize(
    ("cards", "build", "options", "expected"),
    [
        ([V100], OLD_BUILD, {}, ["float16"]),
        ([A100, T4], NEW_BUILD, {}, ["float16", "float16"]),
        ([T4], NEW_BUILD, {"dtype": "bfloat16"}, ["bfloat16"]),
        ([RTX_4090], NEW_BUILD, {}, ["bfloat16"]),
        ([RTX_5090], f"{OLD_BUILD} compute_90", {}, ["bfloat16"]),
        ([V100, A100], NEW_BUILD, {"device": "cuda:1"}, ["bfloat16"]),
        ([V100], NEW_BUILD, {"device": "cpu"}, ["float32"]),
        ([(9, 4)], "gfx90a gfx942", {}, ["bfloat16"]),
    ],
)
def test_cards_without_bfloat16_get_float16(dtypes_on, cards, build, options, expected):
    assert dtypes_on(cards, build, **options) == expected


@pytest.mark.parametrize(("card", "build", "name"), [(V100, NEW_BUILD, "sm_70"), (RTX_5090, OLD_BUILD, "sm_120")])
def test_a_card_that_torch_has_no_kernels_for_is_refused(dtypes_on, card, build, name):
    with pytest.raises(UserError, match=f"cuda:1 .* is {name},"):
        dtypes_on([A100, card], build, dtype="float32")


def test_a_driver_that_is_too_old_is_refused(monkeypatch):
    def start(_):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", start)
    with pytest.raises(UserError, match=r"cannot start cuda:0.*too old"):
        choose_placements(Options())


def load_gemma(**options):
    return tiny.load(tiny.model("diffusion-gemma"), dtype="auto", device="cuda", **options)[1]


def gemma_logits(denoiser, prefixes):
    with torch.no_grad():
        canvas = torch.arange(300, 316, device=denoiser.device)
        return denoiser.logits(denoiser.denoise([Noisy(denoiser.read(prefix), canvas, None) for prefix in prefixes]))


@needs_gemma
def test_diffusion_gemma_refuses_4_bits():
    with stand_in_card.cards(), pytest.raises(UserError, match="load_in_4bit is not for diffusion_gemma"):
        load_gemma(load_in_4bit=True)


@needs_gemma
@pytest.mark.slow
def test_diffusion_gemma_spreads_over_cards_that_are_too_small_alone_and_is_never_offloaded():
    weights = tiny.load(tiny.model("diffusion-gemma"))[1].network.parameters()
    size, prefixes = 2 * sum(weight.numel() for weight in weights), [(2, 350, 270), (2,)]
    with stand_in_card.cards(2, free_bytes=size * 2 // 5), pytest.raises(UserError, match="do not fit on cuda:0 \\+"):
        load_gemma(model_parallel=True)

    with stand_in_card.cards(2, free_bytes=size * 4 // 5):
        with pytest.raises(UserError, match="over all 2 GPUs with --model-parallel"):
            load_gemma()
        spread = load_gemma(model_parallel=True)
        for card in ("cuda:0", "cuda:1"):
            held = sum(weight.nbytes for weight in spread.network.parameters() if str(weight.device) == card)
            assert 0 < held < size * 4 // 5
        found = gemma_logits(spread, prefixes).cpu()
    with stand_in_card.cards():
        assert found.equal(gemma_logits(load_gemma(), prefixes).cpu())


@pytest.mark.parametrize(
    ("family", "cards", "options", "advised"),
    [
        ("llada", 1, {}, {"--load-in-4bit"}),
        ("llada", 2, {"dtype": "float32"}, {"--dtype", "--load-in-4bit", "--model-parallel"}),
        ("llada", 2, {"load_in_4bit": True, "model_parallel": True}, set()),
        ("llada", 1, {"dtype": "float8"}, set()),
        ("bert", 2, {}, {"--load-in-4bit"}),
        pytest.param("diffusion-gemma", 2, {}, {"--model-parallel"}, marks=needs_gemma),
    ],
)
def test_weights_that_do_not_fit_get_only_advice_that_can_help(family, cards, options, advised):
    options = Options(model=tiny.model(family), **options)
    with stand_in_card.cards(cards):
        message = str(weights_do_not_fit(open_checkpoint(options), choose_placements(options)[0]))
    assert {word.rstrip(",") for word in message.split() if word.startswith("--")} == advised


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["bert", "own class", pytest.param("diffusion-gemma", marks=needs_gemma)])
def test_a_real_card_runs_no_attention_through_cudnn(kind):
    """test_default_path.py has the same for the stand-in."""
    denoiser = load_gemma() if kind == "diffusion-gemma" else tiny.engine("bert", dtype="auto", device="cuda").denoiser
    if kind == "own class":
        denoiser = OwnClass(denoiser.network, pad_id=0, is_bidirectional=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gemma_logits(denoiser, [(2, 350), (2,)]) if kind == "diffusion-gemma" else tiny.logits(denoiser, range(10, 50))

    names = {event.name for event in profile.events()}
    assert "aten::scaled_dot_product_attention" in names and not any("cudnn" in name for name in names), names


LOADS_AN_ADAPTOR = """
import sys, kernels
from tests import tiny

asked = []
kernels.get_kernel = lambda name, **_: asked.append(name)
tiny.load(tiny.model("llada"), tiny.adaptor("llada"), load_in_4bit={load_in_4bit})
assert "bitsandbytes" in sys.modules and sys.modules["kernels"] is kernels
print(asked)
"""


@pytest.mark.parametrize("load_in_4bit", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_bitsandbytes_looks_up_no_kernel_on_the_hub(load_in_4bit):
    """It would on its first import, on a CPU that computes in bfloat16."""
    pytest.importorskip("kernels")
    source = LOADS_AN_ADAPTOR.format(load_in_4bit=load_in_4bit)
    done = subprocess.run([sys.executable, "-c", source], cwd=tiny.TINY.parents[1], capture_output=True, text=True)
    assert (done.stdout, "kernels-community" in done.stderr) == ("[]\n", False), done.stderr


def test_padding_beyond_a_local_window_leaves_the_short_sequence_alone(gpu):
    """The last padded positions see no key at all, for which an attention kernel may give NaN."""
    denoiser = tiny.engine("bert", dtype="auto", device="cuda").denoiser
    short, long = (Feed(tuple(range(10, 10 + length)), [0, 4]) for length in (5, 120))
    with torch.no_grad():
        found, alone = denoiser.encode([short, long])[:2].float(), denoiser.encode([short]).float()

    assert list(denoiser._similar_lengths([short, long])) == [[1, 0]]
    assert (found - alone).norm() < 0.05 * alone.norm()
