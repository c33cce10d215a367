"""Bidirectional and block-causal attention in torch's own operators, over sequences packed without padding."""

from contextlib import nullcontext
from functools import cache, cached_property
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dllm_runner.models.attention_backends import without_cudnn
from dllm_runner.models.denoiser import upload
from dllm_runner.models.layout import Layout

_MOST_GATHERED_KEYS = {"cpu": 2**12, "cuda": 2**17}  # For one call. More would not fit in a CPU's caches.


class Packing:
    """A pass's `Layout` as tensors on one device, with bidirectional attention."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.device = layout, device

    def to(self, device: torch.device) -> "Packing":
        return type(self)(self.layout, device)

    @cached_property
    def ids(self) -> Tensor:
        return upload(self.layout.ids, self.device)

    @cached_property
    def positions(self) -> Tensor:
        return upload(self.layout.positions, self.device)

    @cached_property
    def wanted_rows(self) -> Tensor:
        return upload(self.layout.wanted_rows, self.device)

    @cached_property
    def is_draft(self) -> Tensor:
        return upload(self.layout.is_draft, self.device)

    @cached_property
    def cache_rows(self) -> Tensor:
        return upload(self.layout.cache_rows, self.device)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, kept: Tensor | None = None) -> Tensor:
        """[tokens, heads, head width] in and out. Keys and values may have fewer heads. `kept` is the layer's cache."""
        if kept is not None:
            keys, values = (
                kept[0].index_copy_(0, self.cache_rows, keys),
                kept[1].index_copy_(0, self.cache_rows, values),
            )
        with without_cudnn() if self.device.type == "cuda" else nullcontext():
            return self._attend(queries, keys, values)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self.device.type != "cuda" or torch.version.hip or queries.shape[-1] % 8:
            return self._by_sequence(queries, keys, values)
        has_flash = _has_flash(self.device, queries.dtype, queries.shape[-1])
        return (self._flash if has_flash else self._efficient)(queries, keys, values)

    def _by_sequence(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        repeats = queries.shape[1] // keys.shape[1]
        outputs = []
        for count, query_span, key_span in self._runs:
            # [sequences, key heads, positions, head width]. The query heads that share a key head are stacked along
            # the positions, which bidirectional attention allows, and which spares copying the keys.
            query = queries[query_span].unflatten(0, (count, -1)).unflatten(2, (-1, repeats)).transpose(1, 2)
            key, value = (tensor[key_span].unflatten(0, (count, -1)).transpose(1, 2) for tensor in (keys, values))
            output = functional.scaled_dot_product_attention(query.flatten(2, 3), key, value)
            outputs.append(output.unflatten(2, (-1, repeats)).transpose(1, 2).reshape(-1, *queries.shape[1:]))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    @cached_property
    def _runs(self) -> list[tuple[int, slice, slice]]:
        """Groups consecutive sequences of equal lengths, which one call can batch, as (count, queries, keys)."""
        layout, runs, first = self.layout, [], 0
        shifts = layout.key_starts - np.arange(len(layout.feeds)) * layout.key_counts  # Equal for adjacent slots.
        for (_, keys, _), run in groupby(np.stack([layout.lengths, layout.key_counts, shifts], axis=1).tolist()):
            count, first_key = len(list(run)), layout.key_starts[first]
            queries = slice(layout.bounds[first], layout.bounds[first + count])
            runs.append((count, queries, slice(first_key, first_key + count * keys)))
            first += count
        return runs

    def _flash(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        query_starts, key_starts, key_counts = self._starts_and_counts
        # The operator behind torch's varlen_attn, which torch 2.9 lacks, and which allows no gaps between the keys.
        return torch.ops.aten._flash_attention_forward(
            queries, keys, values, query_starts, key_starts, *self._longest, 0.0, False, False, seqused_k=key_counts
        )[0]

    def _efficient(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """torch's memory-efficient kernel, for older cards and float32. Heads are stacked as in `_by_sequence`."""
        (query_starts, key_starts, key_counts), (longest_query, longest_key) = self._starts_and_counts, self._longest
        repeats = queries.shape[1] // keys.shape[1]
        stacked = queries.unflatten(1, (-1, repeats)).transpose(1, 2).flatten(0, 1)  # [tokens * repeats, key heads, _]
        output = torch.ops.aten._efficient_attention_forward(
            stacked[None], keys[None], values[None], None, query_starts * repeats, key_starts,
            longest_query * repeats, longest_key, 0.0, 0, seqlen_k=key_counts,
        )[0]  # fmt: skip
        return output[0].unflatten(0, (-1, repeats)).transpose(1, 2).reshape(queries.shape)

    @cached_property
    def _starts_and_counts(self) -> list[Tensor]:
        """Where each sequence's queries start, where its keys start, and how many keys it has."""
        layout = self.layout
        key_starts = np.append(layout.key_starts, layout.key_starts[-1] + layout.key_counts[-1])
        return [
            upload(column.astype(np.int32), self.device) for column in (layout.bounds, key_starts, layout.key_counts)
        ]

    @cached_property
    def _longest(self) -> tuple[int, int]:
        return int(self.layout.lengths.max()), int(self.layout.key_counts.max())


class BlockCausalPacking(Packing):
    """Block-causal attention. A sequence's keys may lie anywhere in the cache, so they are gathered into batches."""

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        repeats, output = queries.shape[1] // keys.shape[1], queries.new_empty(queries.shape)
        for query_rows, key_rows, visible in self._batches:
            # [sequences, key heads, positions, head width], with the query heads stacked as in `_by_sequence`.
            query = _take(queries, query_rows).unflatten(2, (-1, repeats)).transpose(1, 2).flatten(2, 3)
            key, value = (_take(tensor, key_rows).transpose(1, 2) for tensor in (keys, values))
            mask = visible if visible.shape[2] == 1 else visible.repeat_interleave(repeats, dim=2)
            attended = functional.scaled_dot_product_attention(query, key, value, mask)
            output[query_rows.flatten()] = (
                attended.unflatten(2, (-1, repeats)).transpose(1, 2).reshape(-1, *queries.shape[1:])
            )
        return output

    @cached_property
    def _batches(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Batches of sequences with equally many queries, as (query rows, key rows, which keys each query sees)."""
        layout, batches = self.layout, []
        order = np.lexsort((-layout.key_counts, layout.lengths))
        for waiting in np.split(order, np.flatnonzero(np.diff(layout.lengths[order])) + 1):
            while len(waiting):
                count = max(_MOST_GATHERED_KEYS[self.device.type] // layout.key_counts[waiting[0]], 1)
                batches.append(self._batch(waiting[:count]))
                waiting = waiting[count:]
        return batches

    def _batch(self, members: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        layout, counts = self.layout, self.layout.key_counts[members, None]
        query_rows = layout.bounds[members, None] + np.arange(layout.lengths[members[0]])
        # Padding is masked out but must be finite, so it repeats the last key.
        places = layout.key_starts[members, None] + np.minimum(np.arange(counts.max()), counts - 1)
        ends = layout.ends[query_rows]
        ends = ends[:, :1].copy() if (ends == ends[:, :1]).all() else ends
        return (
            upload(query_rows, self.device),
            upload(places if layout.key_rows is None else layout.key_rows[places], self.device),
            torch.arange(places.shape[1], device=self.device) < upload(ends, self.device)[:, None, :, None],
        )


def packing_for(layout: Layout, device: torch.device) -> Packing:
    return (BlockCausalPacking if layout.is_block_causal else Packing)(layout, device)


def _take(tensor: Tensor, rows: Tensor) -> Tensor:
    return tensor.index_select(0, rows.flatten()).unflatten(0, rows.shape)


@cache
def _has_flash(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    sample = torch.empty(1, 1, 8, head_width, device=device, dtype=dtype)
    parameters = torch.backends.cuda.SDPAParams(sample, sample, sample, None, 0.0, False, False)
    with torch.cuda.device(device):  # torch answers for the current device, wherever the sample is.
        return torch.backends.cuda.can_use_flash_attention(parameters)
