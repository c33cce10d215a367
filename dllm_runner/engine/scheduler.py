"""The queue of inputs that wait for the model, and the choice of the next batch. Identical inputs are merged."""

from collections.abc import Collection, Hashable
from itertools import islice
from operator import attrgetter

from dllm_runner.diffusion.queries import Logits, Query
from dllm_runner.engine.jobs import Job
from dllm_runner.engine.memory import Budget

_MOST_CONSIDERED = 4096


class Input:
    """One masked sequence and, under guidance, its twin with the prompt masked."""

    __slots__ = ("canvases", "fed", "held_rows", "identity", "length", "query", "sequences", "tokens", "waiting")

    def __init__(self, identity: Hashable, query: Query, known: int) -> None:
        """`known` is the number of tokens at its start that the prefix cache will probably hold by its pass."""
        self.identity, self.query, self.held_rows = identity, query, 0
        self.waiting: list[tuple[Job, int]] = []  # Each job, with the index of its query.
        self.canvases: dict[tuple[Job, int], None] = {}  # Each job once for each member of its group that waits.
        self.sequences = 2 if query.readout.cfg_scale else 1
        self.length = len(query.before) + len(query.tokens) - known
        if query.inside and query.inside.fed is not None:
            self.length = len(query.inside.fed)
        elif query.window:
            self.length = min(self.length, len(query.window))
        self.tokens = self.fed = self.sequences * self.length  # The tokens that it is expected to feed, and really fed.

    @property
    def slot(self) -> range | None:
        return self.waiting[0][0].slot if self.query.window else None


class Scheduler:
    def __init__(self, budget: Budget, *, keeps_blocks: bool = False) -> None:
        self._budget, self._keeps_blocks = budget, keeps_blocks
        self._inputs: dict[Hashable, Input] = {}  # Oldest first.
        self._tokens = self._sequences = self._held_rows = 0

    def __len__(self) -> int:
        return len(self._inputs)

    @property
    def passes_waiting(self) -> float:
        return self._passes_for(self._tokens, self._sequences, self._held_rows)

    def _passes_for(self, tokens: int, sequences: int, held_rows: int) -> float:
        budget = self._budget
        return max(tokens / budget.tokens, sequences / budget.sequences, held_rows / budget.held_rows)

    def add(self, job: Job) -> None:
        identity: Hashable = None
        for index, query in enumerate(job.queries):
            previous, known = job.queries[index - 1], 0
            if self._keeps_blocks and (grid := query.grid):
                known = grid.start_of(min(*query.rows, max(job.last_lengths[query.member] - 1, 0)))
                job.last_lengths[query.member] = len(query.before) + len(query.tokens)
            if query.inside:
                identity = job, index  # Equal tokens do not make such passes equal.
            elif not query.window:
                guidance = (query.prompt_length, query.fixed) if query.readout.cfg_scale else None
                owner = job if query.before else None  # After its first pass, a request shares only cached blocks.
                # Unlike a tuple, a frozenset keeps its hash.
                identity = frozenset([(owner, query.tokens, query.grid, query.is_draft, guidance)])
            elif not index or _cached_pass(query) != _cached_pass(previous):
                identity = job, index  # A cached pass depends on the request's earlier passes, so it is never shared.
            if (entry := self._inputs.get(identity)) is None:
                entry = self._inputs[identity] = Input(identity, query, known)
                self._tokens += entry.tokens
                self._sequences += entry.sequences
            entry.waiting.append((job, index))
            entry.canvases[job, query.member] = None
            if isinstance(query.readout, Logits):
                entry.held_rows += len(query.rows)
                self._held_rows += len(query.rows)
            if query.inside and query.inside.hooks and not self._budget.seen.is_measured:
                entry.held_rows += self._budget.held_rows  # It runs alone, since its hooks may return any amount.
                self._held_rows += self._budget.held_rows

    def next_pass(self) -> list[Input]:
        """The next batch: the oldest input, so that none starves, and those nearest to it in length, to pad little."""
        oldest = next(iter(self._inputs.values()))
        considered = islice(self._inputs.values(), min(_MOST_CONSIDERED, 8 * self._budget.sequences))
        # A cached pass writes to its slot, so the queries of one canvas take a pass each, in the order of their asks.
        turns: dict[Hashable, Input] = {}
        for entry in considered:
            turns.setdefault((entry.waiting[0][0], entry.query.member) if entry.query.window else entry.identity, entry)
        is_uncached = oldest.slot is None
        alike = [entry for entry in turns.values() if (entry.slot is None) == is_uncached]
        if len(alike) == len(self._inputs) and self.passes_waiting <= 1:
            return sorted(alike, key=attrgetter("length"))
        batch: list[Input] = []
        tokens = sequences = held_rows = 0
        for entry in sorted(alike, key=lambda entry: abs(entry.length - oldest.length)):
            tokens += entry.tokens
            sequences += entry.sequences
            held_rows += entry.held_rows
            if batch and self._passes_for(tokens, sequences, held_rows) > 1:
                break
            batch.append(entry)
        return batch

    def forget(self, jobs: Collection[Job]) -> None:
        for entry in self._inputs.values():
            entry.waiting = [(job, index) for job, index in entry.waiting if job not in jobs]
            entry.canvases = {(job, member): None for job, member in entry.canvases if job not in jobs}
        self.remove([entry for entry in self._inputs.values() if not entry.waiting])

    def remove(self, batch: list[Input]) -> None:
        for entry in batch:
            del self._inputs[entry.identity]
            self._tokens -= entry.tokens
            self._sequences -= entry.sequences
            self._held_rows -= entry.held_rows


def _cached_pass(query: Query) -> tuple[object, ...]:
    return query.member, query.tokens, query.window
