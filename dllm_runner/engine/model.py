"""What an opened model offers, whether our own engine, one of lm-eval's classes or a server answers for it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dllm_runner.engine.runner import Runner
from dllm_runner.families.family import Family
from dllm_runner.models.placement import Placement
from dllm_runner.options import Options
from dllm_runner.options.declaring import Tuning
from dllm_runner.samplers.loading import Sampler

Chat = list[dict[str, str]]


class RequestOrigin(NamedTuple):
    """Where a request comes from. Its random draws follow from this and the seed, and from nothing else in the run."""

    task: str | None
    doc_id: int | None
    repeat: int


class Encoded(NamedTuple):
    request: Any  # In the form that the model's runner takes.
    truncated: bool  # Whether the prompt is known to be too long for the model.


class PromptEncoder(ABC):
    """Turns lm-eval's requests, which are text, into a model's requests, under one task's options."""

    sampler: Sampler | None = None

    def for_loss(self) -> "PromptEncoder":
        """An encoder whose likelihood requests have the special tokens and the blocks that the model's trainer used."""
        return self

    @abstractmethod
    def encode(
        self,
        kind: str,
        arguments: tuple[Any, ...],
        origin: RequestOrigin,
        *,
        chat: bool,
        greedy: bool,
        repeats: int = 1,
    ) -> Encoded:
        """`kind` is lm-eval's request type.

        `chat` says that the prompt has been through the chat template, which brings its own special tokens. `greedy`
        asks whether a continuation is what greedy decoding would give. `repeats` is the number of samples that are
        drawn for this prompt, which some samplers decode together.
        """

    @abstractmethod
    def key(self, request: Any, origin: RequestOrigin, index: int) -> str:
        """A digest of all that decides a request's answer, given the model. Saved journals depend on its exact form."""

    @abstractmethod
    def varies(self, request: Any) -> bool:
        """Whether another seed could give another reply."""

    @abstractmethod
    def warnings(self, task: str, documents: Sequence[Sequence[Any]], arguments: Mapping[str, Any]) -> Iterator[str]:
        """What may mislead in a task's requests, which are listed by document. `arguments` are those for generation."""


class Model(ABC):
    """From `open_model`. Everything here is known before the weights load, which only `load` does."""

    family: Family | None = None  # None for a backend.
    can_chat = True
    has_tokenizer = False  # If not, the prompts are rendered and counted where the model is, such as on a server.
    chat_template: str | None = None
    max_length: int | None = None
    first_block_length: int | None = None  # For `upgrade.first_defaults`.

    def __init__(self, name: str, tuning: Tuning, names: list[str]) -> None:
        self.name, self.tuning = name, tuning
        self.names = names  # Those of the model and its adaptor, which may tell that it thinks.
        self.folders: list[Path] = []  # Where it is read from.
        self.placements: list[Placement] = []  # One for each replica that this process runs or starts.
        self.replicas = 0  # In all processes. 0 where that is unknown.
        self.notes: list[str] = []
        self.warnings: list[str] = []

    @abstractmethod
    def render_chat(self, options: Options, messages: Chat, add_generation_prompt: bool = True) -> str: ...

    def count_tokens(self, text: str) -> int:
        """Only for a model that `has_tokenizer`."""
        raise NotImplementedError

    @abstractmethod
    def encoder(self, options: Options) -> PromptEncoder: ...

    @abstractmethod
    def settings(
        self, options: Options, sampler: Sampler | None, *, generates: bool, scores_likelihoods: bool
    ) -> dict[str, Any]:
        """From a task's resolved options, the model's own settings that affect the answers."""

    def check_weights(self) -> None:  # noqa: B027
        """Refuses weights that are missing or do not fit, without loading them."""

    @abstractmethod
    def load(self) -> Runner: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """`model` in results.json."""

    def describe_adaptor(self) -> dict[str, Any] | None:
        return None

    @abstractmethod
    def describe_work(self, requests: Sequence[Any]) -> str: ...

    @abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """What every saved answer is tied to. A run resumes only with the same fingerprint."""

    @abstractmethod
    def algorithm_versions(self) -> dict[str, int]: ...
