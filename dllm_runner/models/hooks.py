"""Calls the samplers' hooks between the layers of a pass."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dllm_runner.diffusion.inside import Heads, Inside, Layer
from dllm_runner.models.denoiser import upload
from dllm_runner.models.layout import Layout


class _Hooked(NamedTuple):
    """A sequence that has hooks."""

    inside: Inside
    rows: slice  # The tokens of the pass that its hooks are shown.
    keys: slice  # Its part of the pass's keys, or of the layout's `key_rows` if there are those.


class Hooks:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._by_depth: dict[int, list[_Hooked]] = defaultdict(list)
        for number, feed in enumerate(layout.feeds):
            if inside := feed.inside:
                first_row = layout.bounds[number] + max(inside.first_hooked - feed.start, 0)
                keys = slice(layout.key_starts[number], layout.key_starts[number] + layout.key_counts[number])
                for depth in inside.hooks:
                    self._by_depth[depth].append(_Hooked(inside, slice(first_row, layout.bounds[number + 1]), keys))

    def __contains__(self, depth: int) -> bool:
        return depth in self._by_depth

    def call(self, depth: int, hidden: Tensor, update: Tensor, heads: tuple[Tensor, Tensor] | None = None) -> None:
        """The residual stream is `hidden + update`. Changes both in place, in the hooked sequences' rows alone.

        `heads` are the queries and the keys of the layer that has just run. With a cache, the keys are the cache's.
        """
        for hooked in self._by_depth[depth]:
            inside, rows, keys = hooked
            key_indices = np.arange(keys.stop - keys.start) if inside.keys is None else inside.keys
            layer = Layer(
                (hidden[rows] + update[rows]).float(),
                self._layout.positions[rows] - inside.prompt_length,
                key_indices - inside.prompt_length,
                partial(self._heads_of, hooked, *heads) if heads else None,
            )
            try:
                inside.seen[depth] = inside.hooks[depth](layer)
            finally:
                layer.close()
            hidden[rows].copy_(layer.hidden)
            update[rows].zero_()

    def _heads_of(self, hooked: _Hooked, queries: Tensor, keys: Tensor) -> Heads:
        layout = self._layout
        own = hooked.keys if layout.key_rows is None else upload(layout.key_rows[hooked.keys], keys.device)
        return Heads(queries[hooked.rows], keys[own], layout.ends[hooked.rows] if layout.is_block_causal else None)
