"""The exact cache of block-causal attention: a tree of finished blocks, which requests that begin alike share.

A block's keys and values depend only on the tokens up to its end. So a pass feeds what the tree lacks and the block
that is being asked about, and stores each finished block on the way.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dllm_runner.diffusion.queries import Query, Tokens
from dllm_runner.engine.jobs import Job
from dllm_runner.engine.memory import cache_limit, grow_cache, is_out_of_memory
from dllm_runner.models.denoiser import Cache, Denoiser, Feed


class CacheFull(Exception):
    """The requests in flight need more positions than there is memory for."""


class Wish(NamedTuple):
    """One sequence of a pass."""

    waiting: list[tuple[Job, int]]  # Each job, with the index of its query.
    twin: int  # 1 for the second sequence of guidance.
    query: Query
    tokens: Tokens  # The query's, or their twin.
    rows: list[int]

    @property
    def holders(self) -> list[Hashable]:
        """Each keeps this sequence's blocks, until its next pass or its release."""
        return [(job, self.twin) for job, _ in self.waiting]


@dataclass(eq=False)
class _Block:
    parent: "_Block | None"
    tokens: Tokens
    rows: list[int]  # In the cache.
    children: dict[Tokens, "_Block"] = field(default_factory=dict)
    uses: int = 0  # By children and holders. A block with none stays until its rows are needed.


class _Path(NamedTuple):
    block: _Block  # The last one that is in the tree.
    tokens: Tokens  # Up to its end.
    rows: np.ndarray  # For those tokens, and then for the unfinished ones.


class PrefixCache:
    def __init__(self, denoiser: Denoiser, mask_id: int) -> None:
        self.cache: Cache = denoiser.new_cache(0)
        self._limit, self._mask_id = cache_limit(denoiser), mask_id
        self._root = _Path(_Block(None, (), [], uses=1), (), np.empty(0, dtype=np.int64))
        self._held: dict[Hashable, _Path] = {}
        self._unused: dict[_Block, None] = {}  # The longest unused first.
        self._free: list[int] = []
        self._capacity = self._size = 0  # Rows that the cache has, and rows that have been handed out.

    @contextmanager
    def feeding(self, wishes: Sequence[Wish], *, alone: bool) -> Iterator[list[Feed]]:
        """The feeds of a pass, which the block runs. If it fails, nothing is stored. A request `alone` has no limit."""
        paths: dict[Hashable, _Path] = {}
        pinned: list[_Block] = []
        added: list[_Block] = []
        scratch: list[int] = []
        try:
            feeds = [self._feed(wish, paths, pinned, added, scratch) for wish in wishes]
            self._make_room(alone)
            yield feeds
        except BaseException:
            for block in pinned:
                self._use(block, -1)
            for block in reversed(added):
                self._drop(block)
            self._free = [row for row in (*self._free, *scratch) if row < self._capacity]
            self._size = min(self._size, self._capacity)
            raise
        for holder, path in paths.items():
            self._use(path.block, 1)
            self.release(holder)
            self._held[holder] = path
        still_held = {row for path in paths.values() for row in path.rows[len(path.tokens) :].tolist()}
        self._free += [row for row in scratch if row not in still_held]
        for block in pinned:
            self._use(block, -1)

    def release(self, holder: Hashable) -> None:
        if path := self._held.pop(holder, None):
            self._use(path.block, -1)
            self._free += path.rows[len(path.tokens) :].tolist()

    def _feed(
        self, wish: Wish, paths: dict[Hashable, _Path], pinned: list[_Block], added: list[_Block], scratch: list[int]
    ) -> Feed:
        tokens, grid, window = wish.tokens, wish.query.grid, wish.query.window
        assert grid
        holders = wish.holders
        path = paths.get(holders[0]) or self._held.get(holders[0], self._root)
        if window and len(window) < len(tokens):  # The rest of its block is as the holder's last pass left it.
            wanted = [row - window.start for row in wish.rows]
            return Feed(tokens[window.start : window.stop], wanted, window.start, path.rows, grid)

        last = grid.start_of(len(tokens) - 1)
        sharable = tokens[:last] if window else tokens  # A later window writes into the last block.
        path = path if sharable[: len(path.tokens)] == path.tokens else self._root
        block, stored, more = path.block, len(path.tokens), list[int]()
        while child := block.children.get(sharable[stored : grid.stop_of(stored)]):
            block, stored = child, stored + len(child.rows)
            more += child.rows
        self._use(block, 1)
        pinned.append(block)
        start = min(stored, grid.start_of(min(wish.rows)))
        is_finished = grid.stop_of(last) == len(tokens) and self._mask_id not in tokens[last:] and not window
        fed_again = self._take(stored - start)  # Wanted for their outputs. Others may be reading their keys.
        scratch += fed_again
        while stored < (len(tokens) if is_finished else last):
            part = tokens[stored : grid.stop_of(stored)]
            child = block.children[part] = _Block(block, part, self._take(len(part)), uses=1)
            self._use(block, 1)
            pinned.append(child)
            added.append(child)
            block, stored = child, stored + len(part)
            more += child.rows
        unfinished = self._take(len(tokens) - stored)
        scratch += unfinished

        rows = np.concatenate([path.rows[: len(path.tokens)], np.array(more + unfinished, dtype=np.int64)])
        paths |= dict.fromkeys(holders, _Path(block, tokens[:stored], rows if window else rows[:stored]))
        if fed_again:
            rows = rows.copy()
            rows[start : start + len(fed_again)] = fed_again
        return Feed(tokens[start:], [row - start for row in wish.rows], start, rows, grid)

    def _take(self, count: int) -> list[int]:
        while len(self._free) + self._capacity - self._size < count and self._unused:
            self._drop(next(iter(self._unused)))
        rows = [self._free.pop() for _ in range(min(count, len(self._free)))]
        first, self._size = self._size, self._size + count - len(rows)
        return [*rows, *range(first, self._size)]

    def _use(self, block: _Block, change: int) -> None:
        block.uses += change
        if block.uses:
            self._unused.pop(block, None)
        else:
            self._unused[block] = None

    def _drop(self, block: _Block) -> None:
        assert block.parent
        del self._unused[block], block.parent.children[block.tokens]
        self._free += block.rows
        self._use(block.parent, -1)

    def _make_room(self, alone: bool) -> None:
        if self._size <= self._capacity:
            return
        if self._size > self._limit and not alone:
            raise CacheFull
        capacity = max(self._size, min(2 * self._capacity, self._limit))
        try:
            grow_cache(self.cache, self._capacity, capacity)
        except (RuntimeError, MemoryError) as error:
            if alone or not is_out_of_memory(error):
                raise
            self._limit = self._capacity
            raise CacheFull from error
        self._capacity = capacity
