"""The exact cache of block-causal attention: a tree of finished blocks, which requests that begin alike share.

A block's keys and values depend only on the tokens up to its end. So a pass feeds what the tree lacks and the block
that is being asked about, and stores each finished block on the way.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne
from typing import NamedTuple

import numpy as np

from dllm_runner.diffusion.queries import CAUSAL, BlockGrid, Query, Tokens
from dllm_runner.engine.jobs import Job
from dllm_runner.engine.memory import cache_limit, grow_cache, is_out_of_memory
from dllm_runner.models.denoiser import Cache, Denoiser, Feed

_Key = tuple[BlockGrid, Tokens]  # A run's first block, by which its parent finds it.


class CacheFull(Exception):
    """The requests in flight need more positions than there is memory for."""


class Wish(NamedTuple):
    """One sequence of a pass."""

    waiting: list[tuple[Job, int]]  # Each job, with the index of its query.
    twin: int  # 1 for the second sequence of guidance.
    query: Query
    tokens: Tokens  # The query's, or their twin.
    rows: list[int]


@dataclass(eq=False, slots=True)
class _Run:
    """Consecutive finished blocks. A run is split where another sequence parts from it."""

    parent: "_Run | None"
    key: _Key
    tokens: Tokens
    rows: list[int]  # In the cache.
    children: dict[_Key, "_Run"] = field(default_factory=dict)
    holds: int = 0  # By holders, and by children that are held. A run with none stays until its rows are needed.


class _Path(NamedTuple):
    """What a holder, which is one sequence of one job, keeps until its next pass or its release."""

    run: _Run  # The last one that is in the tree.
    tokens: Tokens  # Up to the end of that run.
    rows: np.ndarray  # For those tokens, and then the holder's own rows for its unfinished block.


@dataclass
class _Changes:
    """What planning one pass has done, so that it can be kept or undone."""

    paths: dict[Hashable, _Path] = field(default_factory=dict)
    pinned: list[_Run] = field(default_factory=list)
    added: list[_Run] = field(default_factory=list)  # Parents before their children.
    scratch: list[int] = field(default_factory=list)  # Rows that are in no run.


class PrefixCache:
    def __init__(self, denoiser: Denoiser, mask_id: int) -> None:
        self.cache: Cache = denoiser.new_cache(0)
        self._limit, self._mask_id = cache_limit(denoiser), mask_id
        self._root = _Path(_Run(None, (CAUSAL, ()), (), [], holds=1), (), np.empty(0, dtype=np.int32))
        self._held: dict[Hashable, _Path] = {}
        self._unheld: dict[_Run, None] = {}  # The longest unheld first, and so children before their parents.
        self._free: list[int] = []
        self._capacity = self._size = 0  # Rows that the cache has, and rows that have been handed out.
        self._held_rows = 0

    @property
    def room(self) -> int:
        """The positions that can be stored without taking any from a request in flight."""
        return self._limit - self._held_rows

    def stored_length(self, job: Job) -> int:
        return len(self._held.get((job, 0), self._root).tokens)

    @contextmanager
    def feeding(self, wishes: Sequence[Wish], *, alone: bool) -> Iterator[list[Feed]]:
        """The feeds of a pass, which the block runs. If it fails, nothing is stored. A request `alone` has no limit."""
        changes = _Changes()
        try:
            feeds = [self._feed_again(wish, changes) or self._feed(wish, changes) for wish in wishes]
            self._make_room(alone)
            yield feeds
        except BaseException:
            for run in changes.pinned:
                self._hold(run, -1)
            for run in reversed(changes.added):
                self._drop(run)
            self._free = [row for row in (*self._free, *changes.scratch) if row < self._capacity]
            self._size = min(self._size, self._capacity)
            raise
        scratch = set(changes.scratch)
        for holder, path in changes.paths.items():
            if path is not self._held.get(holder):
                self._hold(path.run, 1)
                self._release(holder)
                self._held[holder] = path
                scratch.difference_update(path.rows[len(path.tokens) :].tolist())
        self._free += scratch
        for run in changes.pinned:
            self._hold(run, -1)

    def release(self, job: Job) -> None:
        for twin in (0, 1):
            self._release((job, twin))

    def _release(self, holder: Hashable) -> None:
        if path := self._held.pop(holder, None):
            self._hold(path.run, -1)
            self._free += path.rows[len(path.tokens) :].tolist()

    def _feed_again(self, wish: Wish, changes: _Changes) -> Feed | None:
        """The usual step: the same unfinished block as in the holder's last pass, into the same rows."""
        query, tokens, holder = wish.query, wish.tokens, (wish.waiting[0][0], wish.twin)
        path, offset, window = self._held.get(holder, self._root), len(query.before), query.window
        if window and len(window) < offset + len(tokens):  # The rest of its block is as that pass left it.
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
        return Feed(fed, [row - start for row in wish.rows], start, path.rows, query.grid, query.is_draft)

    def _feed(self, wish: Wish, changes: _Changes) -> Feed:
        query, tokens = wish.query, wish.query.before + wish.tokens
        assert query.grid
        # A block after a causal context is never stored as it is. Once it is finished, it is fed again causally.
        causal_until = query.grid.causal_until
        grid = CAUSAL if causal_until else query.grid
        last = causal_until or grid.start_of(len(tokens) - 1)
        keeps_last_open = causal_until or query.window  # A later window writes into the last block.
        sharable = tokens[:last] if keeps_last_open else tokens
        holders = dict.fromkeys((job, wish.twin) for job, _ in wish.waiting)
        first_holder = next(iter(holders))
        path = changes.paths.get(first_holder) or self._held.get(first_holder, self._root)
        path = _common_start(path, sharable)
        run, more = self._follow(path, sharable, grid, changes)
        stored = len(path.tokens) + len(more)
        self._pin(run, changes)
        start = min(stored, grid.start_of(min(wish.rows)))
        fed_again = self._take(stored - start)  # Wanted for their outputs. Others may be reading their keys.
        changes.scratch += fed_again
        is_finished = not keeps_last_open and grid.stop_of(last) == len(tokens) and self._mask_id not in tokens[last:]
        if part := tokens[stored : len(tokens) if is_finished else last]:
            key = grid, tokens[stored : grid.stop_of(stored)]
            run.children[key] = _Run(run, key, part, self._take(len(part)))
            run, stored = run.children[key], stored + len(part)
            self._pin(run, changes)
            changes.added.append(run)
            more += run.rows
        unfinished = self._take(len(tokens) - stored)
        changes.scratch += unfinished

        rows = np.concatenate([path.rows[: len(path.tokens)], np.array(more + unfinished, dtype=np.int32)])
        changes.paths |= dict.fromkeys(
            holders, _Path(run, tokens[:stored], rows if len(holders) == 1 else rows[:stored])
        )
        if fed_again:
            rows = rows.copy()
            rows[start : start + len(fed_again)] = fed_again
        return Feed(tokens[start:], [row - start for row in wish.rows], start, rows, query.grid, query.is_draft)

    def _follow(self, path: _Path, tokens: Tokens, grid: BlockGrid, changes: _Changes) -> tuple[_Run, list[int]]:
        """The last run that the tokens begin with, and the rows of the runs that come after the path's."""
        run, stored, rows = path.run, len(path.tokens), list[int]()
        while child := run.children.get((grid, tokens[stored : grid.stop_of(stored)])):
            if (part := tokens[stored : stored + len(child.tokens)]) != child.tokens:
                common = next(compress(count(), map(ne, part, child.tokens)), len(part))
                child = self._split(child, grid.start_of(stored + common) - stored, changes)
            run, stored = child, stored + len(child.tokens)
            rows += child.rows
        return run, rows

    def _split(self, run: _Run, length: int, changes: _Changes) -> _Run:
        """Returns a new parent that has the run's first tokens. The run keeps the rest, so its holders stay right."""
        assert run.parent
        grid = run.key[0]
        head = _Run(run.parent, run.key, run.tokens[:length], run.rows[:length], holds=min(run.holds, 1))
        run.parent.children[head.key] = head
        run.parent, run.tokens, run.rows = head, run.tokens[length:], run.rows[length:]
        run.key = grid, run.tokens[: grid.length]
        head.children[run.key] = run
        if run in changes.added:
            changes.added.insert(changes.added.index(run), head)
        return head

    def _take(self, wanted: int) -> list[int]:
        while len(self._free) + self._capacity - self._size < wanted and self._unheld:
            self._drop(next(iter(self._unheld)))
        kept = max(len(self._free) - wanted, 0)
        rows, self._free[kept:] = self._free[kept:], []
        first, self._size = self._size, self._size + wanted - len(rows)
        return [*rows, *range(first, self._size)]

    def _pin(self, run: _Run, changes: _Changes) -> None:
        self._hold(run, 1)
        changes.pinned.append(run)

    def _hold(self, run: _Run, change: int) -> None:
        """A run's first hold is also one on its parent."""
        run.holds += change
        while run.parent and run.holds == (change > 0):
            self._held_rows += change * len(run.rows)
            if run.holds:
                self._unheld.pop(run, None)
            else:
                self._unheld[run] = None
            run = run.parent
            run.holds += change

    def _drop(self, run: _Run) -> None:
        assert run.parent and not run.children
        del self._unheld[run], run.parent.children[run.key]
        self._free += run.rows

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
    """The path without its last runs, as far as they differ from `tokens`. A rejected draft is one such run."""
    while tokens[: len(path.tokens)] != path.tokens:
        assert path.run.parent
        path = _Path(path.run.parent, path.tokens[: -len(path.run.tokens)], path.rows)
    return path
