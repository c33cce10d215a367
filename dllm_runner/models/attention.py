"""Attention over sequences laid end to end: bidirectional, or block-causal."""

import struct
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import accumulate, groupby
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dllm_runner.models.denoiser import Feed, upload

_MOST_GATHERED_KEYS = {"cpu": 2**12, "cuda": 2**17}  # In one call. On a CPU, more would fall out of its caches.


class Packing:
    """Where each sequence's queries and keys lie. Keys are in the cache when the feeds have slots."""

    def __init__(
        self,
        feeds: Sequence[Feed],
        device: torch.device,
        *,
        one_call: bool = False,
        longest: tuple[int, int] | None = None,
    ) -> None:
        """`one_call` also where there is no flash attention. `longest` bounds the queries and keys of a sequence."""
        self._feeds, self.device, self._one_call, self._longest = feeds, device, one_call, longest
        self._lengths = [len(feed.tokens) for feed in feeds]
        self._bounds = list(accumulate(self._lengths, initial=0))
        self.queries = list(map(range, self._bounds, self._bounds[1:]))

    def to(self, device: torch.device) -> Self:
        return self if device == self.device else type(self)(self._feeds, device, one_call=self._one_call)

    def tensors(self) -> list[Tensor]:
        """All that a cached pass in one call reads of it."""
        return [self.ids, self.positions, self.wanted_rows, self.cache_rows, *self._starts_and_lengths]

    @cached_property
    def keys(self) -> list[Any]:
        slots = zip((feed.slot for feed in self._feeds), self.queries, strict=True)
        return [queries if slot is None else slot for slot, queries in slots]

    @cached_property
    def ids(self) -> Tensor:
        return upload(_joined(feed.tokens for feed in self._feeds), self.device)

    @cached_property
    def positions(self) -> Tensor:
        """[tokens]: each token's position in its own sequence."""
        return self._spread([feed.start for feed in self._feeds])

    @cached_property
    def wanted_rows(self) -> Tensor:
        offsets = np.repeat(self._bounds[:-1], [len(feed.rows) for feed in self._feeds])
        return upload(_joined(feed.rows for feed in self._feeds) + offsets, self.device)

    @cached_property
    def cache_rows(self) -> Tensor:
        """[tokens]: where each token's key and value belong in the cache."""
        return self._spread([keys.start + feed.start for feed, keys in zip(self._feeds, self.keys, strict=True)])

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, kept: Tensor | None = None) -> Tensor:
        """[tokens, heads, head width] in and out. Keys and values may have fewer heads. `kept` is the layer's cache."""
        if kept is not None:
            keys, values = (
                kept[0].index_copy_(0, self.cache_rows, keys),
                kept[1].index_copy_(0, self.cache_rows, values),
            )
        return self._attend(queries, keys, values)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if _has_flash(queries.device, queries.dtype, queries.shape[-1]):
            return self._flash(queries, keys, values)
        return (self._efficient if self._one_call else self._portable)(queries, keys, values)

    def _portable(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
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
        """Neighbours of equal lengths, which one call can take as a batch."""

        def run_of(item: tuple[int, tuple[range, range]]) -> tuple[int, int, int]:
            index, (queries, keys) = item
            return len(queries), len(keys), keys.start - index * len(keys)  # The last is constant while keys adjoin.

        runs = []
        for _, run in groupby(enumerate(zip(self.queries, self.keys, strict=True)), run_of):
            queries, keys = zip(*(spans for _, spans in run), strict=True)
            runs.append((len(queries), slice(queries[0].start, queries[-1].stop), slice(keys[0].start, keys[-1].stop)))
        return runs

    def _flash(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        query_starts, key_starts, key_lengths = self._starts_and_lengths
        # The operator behind torch's varlen_attn. That is missing from torch 2.9, and we need gaps between the keys.
        return torch.ops.aten._flash_attention_forward(
            queries, keys, values, query_starts, key_starts, *self._most, 0.0, False, False, seqused_k=key_lengths
        )[0]

    def _efficient(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """torch's memory-efficient kernel, which older cards have too. Query heads are stacked as in `_portable`."""
        (query_starts, key_starts, key_lengths), (longest_query, longest_key) = self._starts_and_lengths, self._most
        repeats = queries.shape[1] // keys.shape[1]
        stacked = queries.unflatten(1, (-1, repeats)).transpose(1, 2).flatten(0, 1)  # [tokens * repeats, key heads, _]
        output = torch.ops.aten._efficient_attention_forward(
            stacked[None], keys[None], values[None], None, query_starts * repeats, key_starts,
            longest_query * repeats, longest_key, 0.0, 0, seqlen_k=key_lengths,
        )[0]  # fmt: skip
        return output[0].unflatten(0, (-1, repeats)).transpose(1, 2).reshape(queries.shape)

    @cached_property
    def _starts_and_lengths(self) -> list[Tensor]:
        """Where each sequence's queries start, where its keys start, and how many keys it has."""
        key_starts = [*(span.start for span in self.keys), self.keys[-1].stop]
        columns = self._bounds, key_starts, list(map(len, self.keys))
        return [upload(np.array(column, dtype=np.int32), self.device) for column in columns]

    @cached_property
    def _most(self) -> tuple[int, int]:
        return self._longest or (max(self._lengths), max(map(len, self.keys)))

    def _spread(self, firsts: list[int]) -> Tensor:
        """For each sequence, as many consecutive numbers as it has tokens."""
        shifts = np.subtract(firsts, self._bounds[:-1])
        return upload(np.arange(self._bounds[-1]) + np.repeat(shifts, self._lengths), self.device)


class BlockCausalPacking(Packing):
    """A sequence's keys may lie anywhere in the cache, since it shares its first blocks with others."""

    @cached_property
    def cache_rows(self) -> Tensor:
        rows = [
            keys[feed.start : feed.start + len(feed.tokens)] for feed, keys in zip(self._feeds, self.keys, strict=True)
        ]
        return upload(np.concatenate(rows), self.device)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        repeats, output = queries.shape[1] // keys.shape[1], torch.empty_like(queries)
        for query_rows, key_rows, visible in self._batches:
            # [sequences, key heads, positions, head width], with the query heads stacked as in `_portable`.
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
        """Sequences with as many queries, and about as many keys: the rows of each, and which keys each query sees."""
        order = sorted(range(len(self._feeds)), key=lambda at: (len(self.queries[at]), -len(self.keys[at])))
        batches = []
        for _, alike in groupby(order, lambda at: len(self.queries[at])):
            waiting = list(alike)
            while waiting:
                count = max(_MOST_GATHERED_KEYS[self.device.type] // len(self.keys[waiting[0]]), 1)
                batches.append(self._batch(waiting[:count]))
                del waiting[:count]
        return batches

    def _batch(self, members: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        key_rows, ends = np.empty((len(members), len(self.keys[members[0]])), dtype=np.int64), []
        for rows, at in zip(key_rows, members, strict=True):
            feed, keys = self._feeds[at], self.keys[at]
            rows[: len(keys)], rows[len(keys) :] = keys, keys[0]  # Padding is hidden, but has to be finite.
            assert feed.grid
            ends.append(np.minimum(feed.grid.stop_of(feed.start + np.arange(len(feed.tokens))), len(keys)))
        limits = np.stack(ends)  # [sequences, queries]
        limits = limits[:, :1] if (limits == limits[:, :1]).all() else limits
        visible = (
            torch.arange(key_rows.shape[1], device=self.device) < upload(limits.copy(), self.device)[:, None, :, None]
        )
        return (
            upload(np.array([self.queries[at] for at in members]), self.device),
            upload(key_rows, self.device),
            visible,
        )


def packing_for(feeds: Sequence[Feed], device: torch.device, *, one_call: bool = False) -> Packing:
    return (BlockCausalPacking if feeds[0].grid else Packing)(feeds, device, one_call=one_call)


def _joined(parts: Iterable[Sequence[int]]) -> np.ndarray:
    """Several times faster than numpy's own ways."""
    return np.frombuffer(bytearray().join([struct.pack(f"{len(part)}q", *part) for part in parts]), dtype=np.int64)


def _take(tensor: Tensor, rows: Tensor) -> Tensor:
    return tensor.index_select(0, rows.flatten()).unflatten(0, rows.shape)


@cache
def _has_flash(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    if device.type != "cuda" or torch.version.hip or head_width % 8:
        return False
    sample = torch.empty(1, 1, 8, head_width, device=device, dtype=dtype)
    parameters = torch.backends.cuda.SDPAParams(sample, sample, sample, None, 0.0, False, False)
    return torch.backends.cuda.can_use_flash_attention(parameters)
