"""What is chosen for a card, with stand-ins for torch.cuda's queries."""

import pytest
import torch

from dllm_runner.errors import UserError
from dllm_runner.models.placement import choose_placements
from dllm_runner.options import Options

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
