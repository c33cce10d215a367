"""A model's answer to one request, and what it cost, as the journal stores them."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

# A reply ends at the model's end token, a stop string or its length limit. A likelihood is exact or estimated. A reply
# that was given to us has no known reason. A served reply may be filtered, refused by the model, or null.
FinishReason = Literal["end", "stop", "length", "exact", "estimated", "given", "filtered", "refused", "null"]


@dataclass(slots=True)
class Cost:
    forward_passes: int = 0  # Counted by sequence: a batch of eight is eight.
    shared_passes: int = 0  # Sequences that another request needed too, and that are counted in its passes.
    tokens_fed: int = 0
    reply_tokens: int = 0
    seconds: float = 0.0  # A pass's time is split among the requests in it, so these add up to the time on the clock.
    latency: float = 0.0  # The seconds from a request's first pass to its answer, summed over `timed_requests`.
    timed_requests: int = 0
    peak_bytes: int = 0  # 0 where the memory was not measured.

    def record_latency(self, seconds: float) -> None:
        """For the cost of one request."""
        self.latency, self.timed_requests = seconds, 1

    def add(self, other: "Cost") -> None:
        self.forward_passes += other.forward_passes
        self.shared_passes += other.shared_passes
        self.tokens_fed += other.tokens_fed
        self.reply_tokens += other.reply_tokens
        self.seconds += other.seconds
        self.latency += other.latency
        self.timed_requests += other.timed_requests
        self.peak_bytes = max(self.peak_bytes, other.peak_bytes)

    def to_result(self, *, of_replies: bool) -> dict[str, Any]:
        """The cost in results.json. A shared pass counts for each of its requests, so sharing never raises TPF."""
        totals = ("forward_passes", "shared_passes", "tokens_fed", "reply_tokens", "seconds")
        result = {name: getattr(self, name) for name in totals}
        has_tokens = self.reply_tokens or self.tokens_fed or self.shared_passes  # A backend may count only passes.
        if of_replies and has_tokens and (passes := self.forward_passes + self.shared_passes):
            result["tokens_per_forward"] = self.reply_tokens / passes
            result["tokens_per_second"] = self.reply_tokens / self.seconds if self.seconds else None
        if self.timed_requests and self.seconds:
            result["latency"] = self.latency / self.timed_requests
            result["in_flight"] = self.latency / self.seconds  # The mean over time, by Little's law.
        return result | ({"peak_bytes": self.peak_bytes} if self.peak_bytes else {})


class Timing(TypedDict):
    """The conditions under which answers were timed. A resumed run has one of these for each time that it ran."""

    started: str
    hardware: str  # Of one replica.
    replicas: int
    batch_size: int | None  # None for automatic.
    backend: str | None  # None for our own engine.
    experimental: list[str]


@dataclass(frozen=True, slots=True)
class Trace:
    """How a canvas was filled. A position that stayed masked is None in every list."""

    tokens: list[int | None]
    pieces: list[str | None]
    steps: list[int | None]
    confidences: list[float | None]
    # For each position, [piece, probability] of the next likeliest tokens.
    runners_up: list[list[list[Any]] | None] | None = None
    # For each token that was masked again: [position, piece, the step that committed it, the step that undid it].
    taken_back: list[list[Any]] | None = None

    @classmethod
    def masked(cls, length: int) -> "Trace":
        return cls([None] * length, [None] * length, [None] * length, [None] * length)


@dataclass(frozen=True, slots=True)
class Answer:
    finish_reason: FinishReason
    cost: Cost = field(default_factory=Cost)
    text: str | None = None
    trace: Trace | None = None
    loglikelihood: float | None = None
    is_greedy: bool | None = None
    sampler_files: dict[str, str] | None = None  # The digest of each file that a user's sampler had read.
    # How the request differed from the plan, because a server refused it as planned. A field that was dropped maps to
    # None, and one that was renamed to its new name. `max_new_tokens` is the length limit, if that was lowered.
    sent_instead: dict[str, Any] | None = None
    is_whole_program: bool = False  # From a file of replies: the text is a whole program, as EvalPlus's `solution` is.
    rejection: str | None = None  # Why a server gave no reply at all. Such an answer is never saved or scored.
    timing: Timing | None = None  # The journal stores it once for all the answers that share it.

    @property
    def algorithm(self) -> str:
        return "likelihood" if self.text is None else "generation"

    def to_dict(self) -> dict[str, Any]:
        common = {"finish_reason": self.finish_reason, "cost": _as_dict(self.cost)}
        if self.text is None:
            return common | {"loglikelihood": self.loglikelihood, "is_greedy": self.is_greedy}
        rare = {name: value for name in ("sampler_files", "sent_instead") if (value := getattr(self, name))}
        return common | {"text": self.text, "trace": self.trace and _as_dict(self.trace)} | rare

    @classmethod
    def from_dict(cls, record: dict[str, Any], timing: Timing | None = None) -> "Answer":
        trace = record.get("trace")
        return cls(
            record["finish_reason"],
            Cost(**_known(Cost, record["cost"])),
            text=record.get("text"),
            trace=trace and Trace(**_known(Trace, trace)),
            loglikelihood=record.get("loglikelihood"),
            is_greedy=record.get("is_greedy"),
            sampler_files=record.get("sampler_files"),
            sent_instead=record.get("sent_instead"),
            timing=timing,
        )


def describe_speed(cost: dict[str, Any], replicas: int) -> str:
    """One line on the speed of decoding. `cost` is from `Cost.to_result`, for replies."""
    shared = f" and {cost['shared_passes']:,} shared" if cost["shared_passes"] else ""
    each = f" on each of {replicas} replicas" if replicas > 1 else ""
    return (
        f"{cost['forward_passes']:,} forward passes{shared}, {cost['tokens_per_forward']:.2f} tokens per pass, "
        f"{cost['tokens_per_second']:.1f} tokens per second{each}"
    )


def _known(kind: type[Cost | Trace], values: dict[str, Any]) -> dict[str, Any]:
    """Drops the fields that only a later release knows. An earlier one wrote fewer, so a new field needs a default."""
    return {name: value for name, value in values.items() if name in kind.__slots__}


def _as_dict(record: Cost | Trace) -> dict[str, Any]:
    # dataclasses.asdict would copy every element of every list.
    return {name: getattr(record, name) for name in record.__slots__ if getattr(record, name) is not None}
