"""The inputs that wait for the model, each once however many requests want it, and the choice of the next pass."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import islice

from dllm_runner.diffusion.queries import Query
from dllm_runner.engine.jobs import Job
from dllm_runner.engine.memory import Budget

_MOST_CONSIDERED = 4096


@dataclass(eq=False)
class Input:
    """One masked sequence and, under guidance, its twin with the prompt masked."""

    identity: Hashable
    query: Query
    slot: range | None
    waiting: list[tuple[Job, int]] = field(default_factory=list)  # Each job, with the index of its query.

    def __post_init__(self) -> None:
        self.sequences = 2 if self.query.readout.cfg_scale else 1
        self.length = len(self.query.window or self.query.tokens)
        self.tokens = self.sequences * self.length


class Scheduler:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._inputs: dict[Hashable, Input] = {}  # Oldest first.
        self._tokens = self._sequences = 0

    def __bool__(self) -> bool:
        return bool(self._inputs)

    @property
    def passes_waiting(self) -> float:
        return max(self._tokens / self._budget.tokens, self._sequences / self._budget.sequences)

    def add(self, job: Job) -> None:
        for index, query in enumerate(job.queries):
            identity: Hashable = (query.tokens, query.prompt_length if query.readout.cfg_scale else None)
            if slot := job.slot if query.window else None:
                # What a cached pass computes depends on the request's past, so nobody can share it.
                identity = (job, index)
            if (entry := self._inputs.get(identity)) is None:
                entry = self._inputs[identity] = Input(identity, query, slot)
                self._tokens += entry.tokens
                self._sequences += entry.sequences
            entry.waiting.append((job, index))

    def next_pass(self) -> list[Input]:
        """The oldest input, so that none starves, and those nearest to it in length, so that little is padded."""
        oldest = next(iter(self._inputs.values()))
        considered = islice(self._inputs.values(), min(_MOST_CONSIDERED, 8 * self._budget.sequences))
        # A cached pass writes to its slot, so the queries of one request take a pass each, in the order it asked them.
        turns: dict[Hashable, Input] = {}
        for entry in considered:
            turns.setdefault(entry.slot or entry.identity, entry)
        alike = [entry for entry in turns.values() if (entry.slot is None) == (oldest.slot is None)]
        batch: list[Input] = []
        tokens = sequences = 0
        for entry in sorted(alike, key=lambda entry: abs(entry.length - oldest.length)):
            tokens, sequences = tokens + entry.tokens, sequences + entry.sequences
            if batch and (tokens > self._budget.tokens or sequences > self._budget.sequences):
                break
            batch.append(entry)
        return batch

    def remove_cached(self) -> None:
        """Forgets every request that holds a slot."""
        for entry in self._inputs.values():
            entry.waiting = [(job, index) for job, index in entry.waiting if not job.slot]
        self.remove([entry for entry in self._inputs.values() if not entry.waiting])

    def remove(self, batch: list[Input]) -> None:
        for entry in batch:
            del self._inputs[entry.identity]
            self._tokens -= entry.tokens
            self._sequences -= entry.sequences
