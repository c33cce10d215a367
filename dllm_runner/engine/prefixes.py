"""The exact cache of block-causal attention: a tree of finished blocks, which requests that begin alike share.

A block's keys and values depend only on the tokens up to its end. So a pass feeds what the tree lacks and the block
that is being asked about, and stores each finished block on the way. Under causal attention, a block is one token.

A holder is one sequence of a job: one of its canvases, or under guidance that canvas's twin. It holds its path through
the tree, so that those blocks are not evicted.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import compress, count, product
from operator import ne
from typing import NamedTuple

import numpy as np

from dllm_runner.diffusion.queries import CAUSAL, BlockGrid, Query, Tokens
from dllm_runner.engine.jobs import Job
from dllm_runner.engine.memory import cache_limit, grow_cache
from dllm_runner.models.denoiser import Cache, Denoiser, Feed
from dllm_runner.models.placement import is_out_of_memory

_Key = tuple[BlockGrid, Tokens]  # A node's first block, by which its parent finds it.


class CacheFull(Exception):
    """The requests in flight need more positions than there is memory for."""


class Wish(NamedTuple):
    """One sequence that a pass is to compute, before the cache has decided which of its tokens to feed."""

    waiting: list[tuple[Job, int]]  # Each job, with the index of its query.
    twin: int  # 1 for the unconditional sequence of guidance, and otherwise 0.
    query: Query
    tokens: Tokens  # The query's tokens. In a twin, the prompt is masked.
    rows: list[int]


@dataclass(eq=False, slots=True)
class _Node:
    """Consecutive finished blocks. A node is split in two where another sequence starts to differ from it."""

    parent: "_Node | None"
    key: _Key
    tokens: Tokens
    rows: list[int]  # The row of the cache that holds each token's key and value.
    children: dict[_Key, "_Node"] = field(default_factory=dict)
    holds: int = 0  # Counts holders, and children that are held. At 0, the node is evicted once its rows are needed.


class _Path(NamedTuple):
    """What a holder keeps until its next pass, or until its job ends."""

    node: _Node  # The last node of the path.
    tokens: Tokens  # All the tokens from the root to the end of that node.
    rows: np.ndarray  # The cache's rows for those tokens, and then the holder's own rows for its unfinished block.


@dataclass
class _Changes:
    """What planning one pass has done, so that it can be kept or undone."""

    paths: dict[Hashable, _Path] = field(default_factory=dict)
    pinned: list[_Node] = field(default_factory=list)
    added: list[_Node] = field(default_factory=list)  # Parents before their children.
    scratch: list[int] = field(default_factory=list)  # Rows that belong to no node.


class PrefixCache:
    def __init__(self, denoiser: Denoiser, mask_id: int) -> None:
        self.cache: Cache = denoiser.new_cache(0)
        self._limit, self._mask_id = cache_limit(denoiser), mask_id
        self._root = _Path(_Node(None, (CAUSAL, ()), (), [], holds=1), (), np.empty(0, dtype=np.int32))
        self._held: dict[Hashable, _Path] = {}
        self._unheld: dict[_Node, None] = {}  # In the order of eviction, in which children precede their parents.
        self._free: list[int] = []
        self._capacity = self._size = 0  # Rows that the cache has, and rows that have been handed out.
        self._held_rows = 0

    @property
    def room(self) -> int:
        """The positions that can be stored without taking any from a request in flight."""
        return self._limit - self._held_rows

    def stored_length(self, job: Job) -> int:
        return len(self._held.get((job, 0, 0), self._root).tokens)

    @contextmanager
    def feeding(self, wishes: Sequence[Wish], *, alone: bool) -> Iterator[list[Feed]]:
        """Yields the feeds of a pass, for the `with` block to run. If that block fails, nothing is stored.

        A request that is `alone` in flight may take the cache past its limit.
        """
        changes = _Changes()
        try:
            feeds = [self._feed_again(wish, changes) or self._feed(wish, changes) for wish in wishes]
            self._make_room(alone)
            yield feeds
        except BaseException:
            for node in changes.pinned:
                self._hold(node, -1)
            for node in reversed(changes.added):
                self._drop(node)
            self._free = [row for row in (*self._free, *changes.scratch) if row < self._capacity]
            self._size = min(self._size, self._capacity)
            raise
        scratch = set(changes.scratch)
        for holder, path in changes.paths.items():
            if path is not self._held.get(holder):
                self._hold(path.node, 1)
                self._release(holder)
                self._held[holder] = path
                scratch.difference_update(path.rows[len(path.tokens) :].tolist())
        self._free += scratch
        for node in changes.pinned:
            self._hold(node, -1)

    def release(self, job: Job) -> None:
        for holder in product([job], range(len(job.costs)), (0, 1)):
            self._release(holder)

    def _release(self, holder: Hashable) -> None:
        if path := self._held.pop(holder, None):
            self._hold(path.node, -1)
            self._free += path.rows[len(path.tokens) :].tolist()

    def _feed_again(self, wish: Wish, changes: _Changes) -> Feed | None:
        """The fast path, for a pass over the same unfinished block as the holder's last. Otherwise returns None."""
        query, tokens, holder = wish.query, wish.tokens, (wish.waiting[0][0], wish.query.member, wish.twin)
        path, offset, window = self._held.get(holder, self._root), len(query.before), query.window
        if window and len(window) < offset + len(tokens):  # The rest of the block stays as the last pass left it.
            start, stop = window.start, window.stop
        else:
            start, stop = len(path.tokens), offset + len(tokens)
            is_same_block = offset <= start <= min(wish.rows) and len(path.rows) == stop
            if not is_same_block or holder in changes.paths or path.tokens[offset:] != tokens[: start - offset]:
                return None
            if len(wish.waiting) > 1 or not (window or self._mask_id in tokens[start - offset :]):
                return None  # Other holders need a path too, or the block is finished and can be stored.
        changes.paths[holder] = path
        fed = tokens[start - offset : stop - offset]
        return Feed(fed, [row - start for row in wish.rows], start, path.rows, query.grid, query.is_draft, query.inside)

    def _feed(self, wish: Wish, changes: _Changes) -> Feed:
        query, tokens = wish.query, wish.query.before + wish.tokens
        assert query.grid
        # A block after a causal context is never stored as it is. Once it is finished, it is fed again causally.
        causal_until = query.grid.causal_until
        grid = CAUSAL if causal_until else query.grid
        last = causal_until or grid.start_of(len(tokens) - 1)
        keeps_last_open = causal_until or query.window  # A later window writes into the last block.
        if query.inside:  # Hooks may change the keys of the blocks that they see, which nobody else may then read.
            last, keeps_last_open = min(last, query.inside.first_hooked), True
        sharable = tokens[:last] if keeps_last_open else tokens
        holders = dict.fromkeys((job, job.queries[index].member, wish.twin) for job, index in wish.waiting)
        first_holder = next(iter(holders))
        path = changes.paths.get(first_holder) or self._held.get(first_holder, self._root)
        path = _common_start(path, sharable)
        node, more = self._follow(path, sharable, grid, changes)
        stored = len(path.tokens) + len(more)
        self._pin(node, changes)
        start = min(stored, grid.start_of(min(wish.rows)))
        fed_again = self._take(stored - start)  # Their outputs are wanted, and others may be reading their keys.
        changes.scratch += fed_again
        is_finished = not keeps_last_open and grid.stop_of(last) == len(tokens) and self._mask_id not in tokens[last:]
        if part := tokens[stored : len(tokens) if is_finished else last]:
            key = grid, tokens[stored : grid.stop_of(stored)]
            node.children[key] = _Node(node, key, part, self._take(len(part)))
            node, stored = node.children[key], stored + len(part)
            self._pin(node, changes)
            changes.added.append(node)
            more += node.rows
        unfinished = self._take(len(tokens) - stored)
        changes.scratch += unfinished

        rows = np.concatenate([path.rows[: len(path.tokens)], np.array(more + unfinished, dtype=np.int32)])
        changes.paths |= dict.fromkeys(
            holders, _Path(node, tokens[:stored], rows if len(holders) == 1 else rows[:stored])
        )
        if fed_again:
            rows = rows.copy()
            rows[start : start + len(fed_again)] = fed_again
        wanted = [row - start for row in wish.rows]
        return Feed(tokens[start:], wanted, start, rows, query.grid, query.is_draft, query.inside)

    def _follow(self, path: _Path, tokens: Tokens, grid: BlockGrid, changes: _Changes) -> tuple[_Node, list[int]]:
        """Follows the tokens down the tree from the path's end. Returns the last node, and the rows on the way."""
        node, stored, rows = path.node, len(path.tokens), list[int]()
        while child := node.children.get((grid, tokens[stored : grid.stop_of(stored)])):
            if (part := tokens[stored : stored + len(child.tokens)]) != child.tokens:
                common = next(compress(count(), map(ne, part, child.tokens)), len(part))
                child = self._split(child, grid.start_of(stored + common) - stored, changes)
            node, stored = child, stored + len(child.tokens)
            rows += child.rows
        return node, rows

    def _split(self, node: _Node, length: int, changes: _Changes) -> _Node:
        """Moves a node's first tokens into a new parent, and returns that. Paths that end at the node stay valid."""
        assert node.parent
        grid = node.key[0]
        head = _Node(node.parent, node.key, node.tokens[:length], node.rows[:length], holds=min(node.holds, 1))
        node.parent.children[head.key] = head
        node.parent, node.tokens, node.rows = head, node.tokens[length:], node.rows[length:]
        node.key = grid, node.tokens[: grid.length]
        head.children[node.key] = node
        if node in changes.added:
            changes.added.insert(changes.added.index(node), head)
        return head

    def _take(self, wanted: int) -> list[int]:
        while len(self._free) + self._capacity - self._size < wanted and self._unheld:
            self._drop(next(iter(self._unheld)))
        kept = max(len(self._free) - wanted, 0)
        rows, self._free[kept:] = self._free[kept:], []
        first, self._size = self._size, self._size + wanted - len(rows)
        return [*rows, *range(first, self._size)]

    def _pin(self, node: _Node, changes: _Changes) -> None:
        self._hold(node, 1)
        changes.pinned.append(node)

    def _hold(self, node: _Node, change: int) -> None:
        """Adds or removes one hold. A node that is held at all counts as one hold on its parent."""
        node.holds += change
        while node.parent and node.holds == (change > 0):
            self._held_rows += change * len(node.rows)
            if node.holds:
                self._unheld.pop(node, None)
            else:
                self._unheld[node] = None
            node = node.parent
            node.holds += change

    def _drop(self, node: _Node) -> None:
        assert node.parent and not node.children
        del self._unheld[node], node.parent.children[node.key]
        self._free += node.rows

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


def _common_start(path: _Path, tokens: Tokens) -> _Path:
    """The path without its last nodes, as far as those differ from `tokens`, as a rejected draft does."""
    while tokens[: len(path.tokens)] != path.tokens:
        assert path.node.parent
        path = _Path(path.node.parent, path.tokens[: -len(path.node.tokens)], path.rows)
    return path
