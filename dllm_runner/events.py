"""What a run tells its listeners. Events arrive one at a time, on the thread that started the run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Note:
    """Something worth a line in the log."""

    text: str


@dataclass(frozen=True)
class Warned:
    """Something that may make a score misleading. It is kept in the results too."""

    text: str


@dataclass(frozen=True)
class Started:
    """The checks have passed, and the weights are about to load."""

    model: dict[str, Any]
    adaptor: dict[str, Any] | None
    settings: dict[str, dict[str, Any]]  # By task, as resolved.
    documents: int
    origins: dict[str, dict[str, str]] = field(default_factory=dict)  # By task, who set each setting.
    reasons: dict[str, dict[str, str]] = field(default_factory=dict)  # By task, why a setting was chosen for the user.


@dataclass(frozen=True)
class Progress:
    """Sent about once a second, also while no document finishes."""

    documents_done: int
    documents: int
    fraction: float  # The share of all the work that is done, including the done part of unfinished documents.
    furthest: float | None  # How far along the furthest request in flight is, from 0 to 1.
    seconds_left: float | None


@dataclass(frozen=True)
class Scored:
    """One document has its result."""

    sample: dict[str, Any]  # The document's line in samples.jsonl.
    metric: str  # The task's primary metric.
    running_score: float | None
    progress: Progress


@dataclass(frozen=True)
class TaskFailed:
    task: str
    message: str


@dataclass(frozen=True)
class Finished:
    """The run folder is written, whatever the status."""

    results: dict[str, Any]
    output: str | None


Event = Note | Warned | Started | Progress | Scored | TaskFailed | Finished
Listener = Callable[[Event], None]
