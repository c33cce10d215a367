"""ModernBERT's own layers, run on sequences laid end to end.

A CPU pays for every padded token, and reads all the weights again for every call. So one call without padding is faster
there than any split into padded batches. A GPU would wait for the launches of an attention call for each length.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dllm_runner.models.denoiser import Feed


def can_pack(body: Any) -> bool:
    """Under transformers 4 its layers have other parts."""
    return type(body).__name__ == "ModernBertModel" and hasattr(body, "rotary_emb") and body.device.type == "cpu"


def encode_packed(body: Any, feeds: Sequence[Feed]) -> Tensor:
    """[rows, width]: the hidden state of every wanted row, in order."""
    order = sorted(range(len(feeds)), key=lambda index: len(feeds[index].tokens))
    lengths = [len(feeds[index].tokens) for index in order]
    starts = dict(zip(order, accumulate(lengths, initial=0), strict=False))
    wanted = torch.tensor([starts[index] + row for index, feed in enumerate(feeds) for row in feed.rows]).long()
    runs = [(len(list(equals)), length) for length, equals in groupby(lengths)]

    hidden = body.embeddings(torch.tensor([token for index in order for token in feeds[index].tokens]))
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    turns = {kind: body.rotary_emb(hidden, positions, kind) for kind in set(body.config.layer_types)}
    masks = {"sliding_attention": _window_mask(lengths[-1], body.config.sliding_window, hidden.dtype)}
    for layer in body.layers:
        heads = layer.attn.Wqkv(layer.attn_norm(hidden)).unflatten(-1, (3, -1, layer.attn.head_dim))
        _rotate_in_place(heads[:, :2], *turns[layer.attention_type])
        attended = _attend(heads, runs, masks.get(layer.attention_type))
        if layer is body.layers[-1]:  # No later layer reads the other rows.
            hidden, attended = hidden[wanted], attended[wanted]
        hidden += layer.attn.Wo(attended)
        hidden += layer.mlp(layer.mlp_norm(hidden))
    return body.final_norm(hidden)


def _window_mask(length: int, reach: int, dtype: torch.dtype) -> Tensor:
    """[length, length], to add to the scores. It hides the keys that are more than `reach` from their query."""
    hidden = torch.full((length, length), -torch.inf, dtype=dtype).triu(reach + 1)
    return hidden + hidden.T


def _rotate_in_place(heads: Tensor, cos: Tensor, sin: Tensor) -> None:
    """[tokens, queries and keys, heads, head width], by angles of [1, tokens, head width] whose halves are equal."""
    cos, sin = (part[0, :, None, None].chunk(2, -1)[0].float() for part in (cos, sin))
    first, second = heads.chunk(2, -1)
    turned_first = (first * cos).addcmul_(second, sin, value=-1)
    second.copy_((second * cos).addcmul_(first, sin))
    first.copy_(turned_first)


def _attend(heads: Tensor, runs: list[tuple[int, int]], mask: Tensor | None) -> Tensor:
    """[tokens, 3, heads, head width] in, and [tokens, width] out. A run is a count of sequences, and their length."""
    outputs = []
    for run, (count, length) in zip(heads.split([count * length for count, length in runs]), runs, strict=True):
        queries, keys, values = run.unflatten(0, (count, length)).permute(2, 0, 3, 1, 4)
        window = None if mask is None else mask[:length, :length]
        attended = functional.scaled_dot_product_attention(queries, keys, values, window)
        outputs.append(attended.transpose(1, 2).reshape(count * length, -1))
    return torch.cat(outputs)
