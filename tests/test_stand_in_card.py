"""The stand-in does what a card does. With a real card, the same tests show whether that is so."""

import threading

import pytest
import torch
from torch.nn import functional

from tests import stand_in_card
from tests.stand_in_card import A100, H100, T4


def test_what_a_card_refuses(gpu):
    values = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)
    with pytest.raises(RuntimeError, match="device"):
        torch.ones(3)[values.long()]
    with pytest.raises(TypeError, match="numpy"):
        values.numpy()
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(3, device="cuda", generator=torch.Generator())
    assert (values * torch.tensor(2))[1:].device == torch.device("cuda", 0)


WAITING = {
    "a number": lambda values, rows: float(values[0]),
    "a list": lambda values, rows: values.tolist(),
    "a download": lambda values, rows: values.cpu(),
    "an upload": lambda values, rows: torch.tensor([1, 2], device="cuda"),
    "a list as index": lambda values, rows: values[[0, 1]],
    "a mask as index": lambda values, rows: values[values > 1],
    "setting one element": lambda values, rows: values.__setitem__(0, 5),
}
NOT_WAITING = {
    "a queued upload": lambda values, rows: torch.ones(2).to("cuda", non_blocking=True),
    "an index on the card": lambda values, rows: values[rows],
    "filling one element": lambda values, rows: values[0].fill_(5),
}


def test_what_makes_the_host_wait(gpu):
    values, rows, counts = torch.arange(4.0, device="cuda"), torch.arange(2, device="cuda"), {}
    for name, work in (WAITING | NOT_WAITING).items():
        with stand_in_card.counting_waits() as waits:
            work(values, rows)
        counts[name] = waits.total()

    assert counts == dict.fromkeys(WAITING, 1) | dict.fromkeys(NOT_WAITING, 0)


@pytest.mark.parametrize("operator", ["flash", "efficient"])
def test_sequences_may_share_their_keys(gpu, operator):
    queries, keys, values = (torch.randn(size, 2, 16, device="cuda").half() for size in (7, 20, 20))
    bounds = [0, 4, 7], [5, 5, 20], [4, 11]
    query_starts, key_starts, counts = (torch.tensor(row, dtype=torch.int32, device="cuda") for row in bounds)
    sequences = query_starts, key_starts, 4, 11, 0.0
    if operator == "flash":
        found = torch.ops.aten._flash_attention_forward(
            queries, keys, values, *sequences, False, False, seqused_k=counts
        )
    else:
        batch = queries[None], keys[None], values[None]
        found = torch.ops.aten._efficient_attention_forward(*batch, None, *sequences, 0, seqlen_k=counts)[0]

    columns = torch.arange(20, device="cuda")
    visible = (columns >= 5) & (columns < torch.tensor([9] * 4 + [16] * 3, device="cuda")[:, None])
    heads = (tensor.float().transpose(0, 1) for tensor in (queries, keys, values))
    expected = functional.scaled_dot_product_attention(*heads, visible).transpose(0, 1)
    assert (found[0] - expected).abs().max() < 1e-2


def test_a_product_of_sixteen_bits_may_come_out_in_float32(gpu):
    first, second = torch.randn(2, 32, 32, device="cuda").half()
    found = torch.mm(first, second, out_dtype=torch.float32)

    assert found.dtype == torch.float32 and (found - first.float() @ second.float()).abs().max() < 1e-4


def test_each_thread_has_its_current_device():
    found = []

    def note():
        found.append(torch.ones(1, device="cuda").device.index)

    with stand_in_card.cards(2), torch.cuda.device(1):
        note()
        (thread := threading.Thread(target=note)).start()
        thread.join()
    assert found == [1, 0]


@pytest.mark.parametrize(("capability", "plans"), [(H100, 2), (A100, 0), (T4, 0)])
def test_cudnn_plans_each_shape_on_the_cards_that_prefer_it(capability, plans):
    with stand_in_card.cards(1, capability) as machine:
        for length in (3, 4, 3):
            functional.scaled_dot_product_attention(*torch.ones(3, 1, 2, length, 16, device="cuda").half())
    assert len(machine.planned_shapes) == plans
