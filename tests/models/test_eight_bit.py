import json
import re

import pytest
import torch

from dllm_runner import UserError, evaluate
from dllm_runner.cli.main import main
from dllm_runner.models import eight_bit
from tests import tiny
from tests.models.test_experts import needs_gemma

needs_row_scales = pytest.mark.skipif(
    torch.__version__ < "2.10", reason="torch 2.9 multiplies float8 on a CPU with only one scale for a whole tensor"
)
each_kind = pytest.mark.parametrize(
    ("dtype", "device"),
    [
        ("int8", "cpu"),
        pytest.param("float8", "cpu", marks=needs_row_scales),
        pytest.param("float8", "cuda", marks=pytest.mark.cuda),
    ],
)


@pytest.fixture(autouse=True)
def instructions(request):
    """Without them, the refusal is the right result."""
    if "int8" in request.node.name:
        try:
            eight_bit.check_products("int8", torch.device("cpu"), torch.float32)
        except UserError as error:
            pytest.skip(str(error))


def error_of(found, expected):
    return float((found - expected).norm() / expected.norm())


@each_kind
@pytest.mark.parametrize("family", [*tiny.FAMILIES, "sdar"])
def test_logits_are_near_the_exact_ones(family, dtype, device):
    case = tiny.cases("generation", family if family in tiny.FAMILIES else "dream", False)[0]
    denoiser, ids = tiny.engine(family, dtype=dtype, device=device).denoiser, case["prompt_ids"] + case["canvas"]

    assert any(isinstance(layer, eight_bit.ScaledLinear) for layer in denoiser.network.modules())
    error = error_of(tiny.logits(denoiser, ids), tiny.logits(tiny.engine(family).denoiser, ids))
    assert 1e-4 < error < (0.05 if dtype == "int8" else 0.15)


@each_kind
def test_no_token_changes_anothers_rounding(dtype, device):
    plain = torch.nn.Linear(64, 32, device=device, dtype=torch.bfloat16 if dtype == "float8" else torch.float32)
    layer, inputs = eight_bit._LAYERS[dtype](plain.requires_grad_(False)), torch.randn(2, 5, 64).to(plain.weight)
    inputs[1] *= 1000
    inputs[1, 0] = 0

    assert torch.equal(layer(inputs)[0], layer(inputs[:1])[0])
    assert torch.equal(layer(inputs)[1, 0], plain.bias)
    assert error_of(layer.weight, plain.weight) < 0.04


@each_kind
def test_an_adaptor_keeps_its_effect_and_the_run_is_marked(dtype, device, tmp_path, capsys):
    options = {"adaptor": tiny.adaptor("llada"), "limit": 3, "dtype": dtype, "device": device, "max_new_tokens": 16}
    results = evaluate(tiny.model("llada"), tiny.task("toy_colour"), tmp_path / "run", **options)
    exact = evaluate(
        tiny.model("llada"), tiny.task("toy_colour"), **options | {"dtype": "float32", "show_progress": False}
    )

    assert results["results"] == exact["results"]
    assert (results["model"]["dtype"], results["settings"]["toy_colour"]["exact"]) == (dtype, False)
    assert "approximate" in capsys.readouterr().out
    assert main(["score", str(tmp_path / "run"), "--output", str(tmp_path / "again")]) == 0
    assert not json.loads((tmp_path / "again" / "results.json").read_text())["settings"]["toy_colour"]["exact"]
    with pytest.raises(UserError, match="dtype"):
        evaluate(tiny.model("llada"), tiny.task("toy_colour"), tmp_path / "run", **options | {"dtype": "float32"})


def test_int8_has_a_kernel_of_its_own(capfd):
    """oneDNN's reference kernel gives the same products, hundreds of times slower."""
    layer = eight_bit.Int8Linear(torch.nn.Linear(64, 64))
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        layer(torch.randn(8, 64))

    (kernel,) = re.findall(r"exec,cpu,matmul,(\w+)", capfd.readouterr().out)
    assert not kernel.startswith("ref")


def test_products_that_overflow_are_refused(monkeypatch):
    monkeypatch.setattr(eight_bit.Float8Linear, "_multiply", lambda _, rounded, __: rounded.to(torch.bfloat16))
    with pytest.raises(UserError, match="float8 does not work on cpu"):
        evaluate(tiny.model("llada"), tiny.task("toy_add"), dtype="float8", device="cpu", limit=1)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llada", {"load_in_4bit": True}, "Keep one"),
        pytest.param("diffusion-gemma", {}, "not for diffusion_gemma", marks=needs_gemma),
        ("llada-moe", {}, "does not quantise experts"),
        ("a2d-qwen3", {"backend": "hf"}, "our engine's own"),
    ],
)
def test_what_cannot_be_rounded_is_refused(family, options, message):
    with pytest.raises(UserError, match=message):
        evaluate(tiny.model(family), tiny.task("toy_add"), dtype="float8", limit=1, **options)
