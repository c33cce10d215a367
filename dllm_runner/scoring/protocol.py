"""What a run asks of a task's scorer, beyond the filters and metrics that every lm-eval task has."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol, runtime_checkable

from lm_eval.api.task import Task

from dllm_runner.answers import Answer


@runtime_checkable
class Scorer(Protocol):
    """A task that scores in its own way subclasses this, and overrides what it needs."""

    scoring_threads: int = 0  # Documents scored at once, in a pool. With 0, they are scored on the calling thread.
    scoring_settings: Mapping[str, Any] = MappingProxyType({})  # For `settings` in the results.
    optional_values: tuple[tuple[str, str], ...] = ()  # The metrics, with their filters, that a document may lack.
    scored_rows: Sequence[int] = ()  # In order, where the task is only some rows of its split. They keep their doc_id.

    def check_scoring(self) -> None:
        """Raises UserError, before the weights load, if scoring cannot work."""
        return

    def scoring_warnings(self) -> Iterable[str]:
        return ()

    def text_to_score(self, answer: Answer, conclusion: str) -> str:
        """What the filters get of a written reply. `conclusion` is what follows its thinking."""
        return conclusion

    def sample_details(self, doc_id: int, doc: Mapping[str, Any], replies: list[Any]) -> dict[str, Any]:
        """`details` in the document's line of samples.jsonl."""
        return {}

    def is_finished(self, reply: str) -> bool:
        """Whether a reply that filled the canvas was past its answer by then."""
        return False

    def stop_scoring(self) -> None:
        """Ends whatever the pool's threads wait for."""
        return


class _PlainScorer(Scorer):
    """The defaults, under the members that a task's own class defines without subclassing `Scorer`."""

    def __init__(self, task: Task) -> None:
        self._task = task
        vars(self).update({name: getattr(task, name) for name in vars(Scorer) if name[0] != "_" and name in dir(task)})

    def scoring_warnings(self) -> Iterable[str]:
        if getattr(self._task, "UNSAFE_CODE", False):
            yield f"{self._task.config.task}: it runs generated code in its own way, outside the sandbox."


def scorer_of(task: Task) -> Scorer:
    return task if isinstance(task, Scorer) else _PlainScorer(task)
