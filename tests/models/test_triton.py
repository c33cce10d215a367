"""Each Triton kernel: it compiles for every card, and computes what its portable form does. A kernel is one row."""

import inspect
from contextlib import ExitStack

import pytest
import torch

from dllm_runner.models import transformer
from tests import stand_in_card
from tests.stand_in_card import A100, H100, T4
from tests.stand_in_card.tensors import tensors_in

triton_kernels = pytest.importorskip("dllm_runner.models.triton_kernels", reason="needs Triton", exc_type=ImportError)
TOKENS = 3


def _turn(width):
    angles = torch.randn(TOKENS, 1, width // 2, device="cuda")
    return angles.cos(), angles.sin()


# By its name in triton_kernels.py: the portable form, and the arguments for some heads of some width.
KERNELS = {
    "rotate": (transformer._rotate, lambda randn, heads, width: (randn(TOKENS, heads, width), *_turn(width))),
    "gated": (transformer._gated, lambda randn, heads, width: randn(2, TOKENS, heads * width).unbind()),
}
SHAPES = [(32, 128), (28, 128), (3, 24)]
# Compute capability, and the shared memory that one program may have.
CARDS = {"T4": (T4, 64 * 2**10), "A100": (A100, 163 * 2**10), "H100": (H100, 227 * 2**10)}
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def arguments_for(name, dtype, shape):
    """The same numbers each time, since a kernel may work in place."""
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    generator.manual_seed(0)
    return KERNELS[name][1](lambda *size: torch.randn(size, device="cuda").to(dtype), *shape)


def test_every_kernel_has_a_row():
    functions = inspect.getmembers(triton_kernels, inspect.isfunction)
    ours = {name for name, function in functions if function.__module__ == triton_kernels.__name__}
    assert {name for name in ours if not name.startswith("_")} == KERNELS.keys()


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("card", CARDS)
def test_a_kernel_compiles(name, card):
    capability, shared_bytes = CARDS[card]
    with stand_in_card.cards(1, capability), stand_in_card.compiling() as compiled:
        getattr(triton_kernels, name)(
            *arguments_for(name, torch.float16 if card == "T4" else torch.bfloat16, SHAPES[1])
        )

    assert compiled
    for kernel in compiled:
        assert kernel.asm["cubin"] and f".target sm_{capability[0]}{capability[1]}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= shared_bytes


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_a_kernel_computes_what_its_portable_form_does(name, dtype, gpu):
    with ExitStack() as stack:
        if gpu:
            stack.enter_context(stand_in_card.interpreting())
        for shape in SHAPES:
            forms = getattr(triton_kernels, name), KERNELS[name][0]
            found, expected = (list(tensors_in(form(*arguments_for(name, dtype, shape)))) for form in forms)
            assert found
            for ours, theirs in zip(found, expected, strict=True):
                assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
                assert (ours.float() - theirs.float()).norm() < TOLERANCES[dtype] * theirs.float().norm()
