"""The interface between a run and whatever scores a task's documents.

A task is scored by one or more named pipelines. A pipeline is a function from one document's responses to a `Score`.
Its name is the part after the comma in a key such as "exact_match,tolerant", where lm-eval has the name of a filter.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

from lm_eval.api.task import Task

Doc = Mapping[str, Any]  # One row of a task's data.


@dataclass(frozen=True, slots=True)
class WrittenReply:
    text: str  # The whole reply, with its thinking.
    conclusion: str  # The text that follows the thinking.
    is_cut_off: bool = False  # The reply filled the canvas, and has no end token.
    is_whole_program: bool = False  # A file of replies gave a complete program, and not the continuation of a prompt.


@dataclass(frozen=True, slots=True)
class Responses:
    """Everything that the model answered for one document."""

    doc_id: int
    doc: Doc
    by_request: list[list[Any]]  # For each request, one item per repeat: a WrittenReply, or a likelihood.
    scored_tokens: int = 0  # Only for a loss task: how many tokens the likelihood covers.

    @property
    def replies(self) -> list[WrittenReply]:
        """The replies of a generative task, which has one request per document."""
        return self.by_request[0]

    def select(self, repeats: Sequence[int]) -> "Responses":
        """Keeps only the repeats with these numbers."""
        return replace(self, by_request=[[responses[repeat] for repeat in repeats] for responses in self.by_request])


@dataclass(frozen=True, slots=True)
class Score:
    """What one pipeline makes of one document."""

    extracted: Any  # The answer that was read from the responses. samples.jsonl shows it.
    metrics: Mapping[str, Any]
    details: Mapping[str, Any] = field(default_factory=dict)  # For `details` in samples.jsonl.


Pipeline = Callable[[Responses], Score]


class Scorer:
    """A task class that scores in its own way subclasses this, sets `pipelines`, and overrides what else it needs."""

    pipelines: dict[str, Pipeline]  # By name, in the order in which they are reported.
    scoring_threads: int = 0  # How many documents are scored at once, in a pool. With 0, the calling thread scores.
    scoring_settings: Mapping[str, Any] = MappingProxyType({})  # Added to the task's `settings` in the results.
    optional_values: tuple[tuple[str, str], ...] = ()  # The (metric, pipeline) pairs that a document may lack.
    scored_rows: Sequence[int] = ()  # The sorted doc_ids to score, if the task uses only some rows of its split.

    def check_scoring(self) -> None:
        """Raises UserError if scoring cannot work. It is called before the weights load."""

    def scoring_warnings(self) -> Iterable[str]:
        return ()

    def is_finished(self, reply: str) -> bool:
        """Whether a reply that filled the canvas had completed its answer before it was cut off."""
        return False

    def stop_scoring(self) -> None:
        """Interrupts whatever the pool's threads are waiting for."""


def scorer_of(task: Task) -> Scorer:
    """The task itself if it is a Scorer, else the scorer that `build_task` attached to it."""
    return task if isinstance(task, Scorer) else task.dllm_scorer
