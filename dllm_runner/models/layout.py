"""The indices of a pass whose sequences are packed end to end, without padding. All arrays here are on the host."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dllm_runner.diffusion.queries import BlockGrid
from dllm_runner.models.denoiser import Feed


class Layout:
    """If the feeds have slots, keys are indexed by their rows in the cache. Otherwise they are indexed like tokens."""

    def __init__(self, feeds: Sequence[Feed]) -> None:
        self.feeds, self.is_block_causal = feeds, feeds[0].grid is not None
        self.reaches_inside = any(feed.inside for feed in feeds)
        self.lengths = np.array([len(feed.tokens) for feed in feeds])
        self.bounds = np.concatenate([[0], self.lengths.cumsum()])  # Each sequence's first token, and then the total.
        slots: list[Any] = [feed.slot for feed in feeds]
        # Block-causal sequences share blocks, so their keys are scattered over the cache. `key_rows` then lists the
        # rows of each sequence in turn, and `key_starts` counts in that list.
        self.key_rows: np.ndarray | None = None
        self.key_counts = self.lengths if slots[0] is None else np.array(list(map(len, slots)))
        if isinstance(slots[0], range):
            self.key_starts = np.array([slot.start for slot in slots])
        else:
            self.key_starts = self.key_counts.cumsum() - self.key_counts
            self.key_rows = None if slots[0] is None else np.concatenate(slots)

    @cached_property
    def ids(self) -> np.ndarray:
        return _joined(feed.tokens for feed in self.feeds)

    @cached_property
    def positions(self) -> np.ndarray:
        """[tokens]: each token's position in its own sequence."""
        if not self.reaches_inside:
            return self._places
        positions = self._places.copy()
        for tokens, keys, fed in self._scattered():
            positions[tokens] = keys[fed]
        return positions

    @cached_property
    def _places(self) -> np.ndarray:
        """[tokens]: each token's place among its sequence's keys. That is its position, unless some are left out."""
        starts = np.array([feed.start for feed in self.feeds])
        places = np.arange(self.bounds[-1]) + self._for_each_token(starts - self.bounds[:-1])
        for tokens, _, fed in self._scattered() if self.reaches_inside else ():
            places[tokens] = fed
        return places

    def _scattered(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """For each sequence whose sampler chose its keys: its tokens in the pass, and its `keys` and `fed`."""
        for number, feed in enumerate(self.feeds):
            if feed.inside and feed.inside.keys is not None and feed.inside.fed is not None:
                yield slice(*self.bounds[number : number + 2]), feed.inside.keys, feed.inside.fed

    @cached_property
    def wanted_rows(self) -> np.ndarray:
        offsets = np.repeat(self.bounds[:-1], [len(feed.rows) for feed in self.feeds])
        return _joined(feed.rows for feed in self.feeds) + offsets

    @cached_property
    def cache_rows(self) -> np.ndarray:
        """[tokens]: where each token's key and value belong in the cache."""
        places = self._for_each_token(self.key_starts) + self._places
        return places if self.key_rows is None else self.key_rows[places].astype(np.int64)

    @cached_property
    def ends(self) -> np.ndarray:
        """[tokens]: how many of its sequence's keys each token sees."""
        counts = self._for_each_token(self.key_counts)
        if not self.is_block_causal:
            return counts
        grids: Any = _joined(feed.grid or () for feed in self.feeds).reshape(len(self.feeds), -1)
        return np.minimum(BlockGrid(*self._for_each_token(grids).T).stop_of(self.positions), counts)

    @cached_property
    def is_draft(self) -> np.ndarray:
        """[tokens]: whether a draft adaptor acts on each token."""
        firsts = [feed.grid.causal_until if feed.is_draft and feed.grid else np.inf for feed in self.feeds]
        return self.positions >= self._for_each_token(np.array(firsts))

    def _for_each_token(self, by_sequence: np.ndarray) -> np.ndarray:
        return np.repeat(by_sequence, self.lengths, axis=0)


def _joined(parts: Iterable[Sequence[int]]) -> np.ndarray:
    """Concatenates lists of integers, several times faster than numpy does."""
    return np.frombuffer(bytearray().join([struct.pack(f"{len(part)}q", *part) for part in parts]), dtype=np.int64)
