"""Whether the times of runs can be compared, and the conditions that they were measured under."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dllm_runner.report.statistics import grouped
from dllm_runner.results import TaskResults
from dllm_runner.results.answers import Timing
from dllm_runner.wording import some_of

_CONDITIONS = ("hardware", "replicas", "batch_size", "experimental")


def time_caveats(timed: Mapping[str, Sequence[TaskResults]], varied: Collection[str] = ()) -> list[str]:
    """Every reason why a ratio of these times may mislead, in clauses such as "tuned resumed from saved answers".

    `timed` has each run's tasks under the run's name. The first run is the reference. `varied` names the conditions
    that differ on purpose.
    """
    reference, caveats = next(iter(timed.values())), []
    for name, tasks in timed.items():
        caveats += [(caveat, name) for caveat in dict.fromkeys(_own_caveats(tasks))]
        caveats += [(f"had {phrase}", name) for phrase in unlike_conditions(reference, tasks, varied)]
    return [f"{some_of(names)} {caveat}" for caveat, names in grouped(caveats).items()]


def unlike_conditions(
    reference: Sequence[TaskResults], tasks: Sequence[TaskResults], ignored: Collection[str] = ()
) -> list[str]:
    """How the conditions of two times differ, in phrases such as "batch_size 8, not 1"."""
    before, after = _conditions(reference), _conditions(tasks)
    changed = (key for key in before if after.get(key, before[key]) != before[key] and key not in ignored)
    return [f"{key} {after[key]}, not {before[key]}" for key in changed]


def timing_sentences(tasks: Iterable[TaskResults]) -> list[str]:
    """For a footnote: a sentence for each set of conditions that the tasks were timed under."""
    return list(dict.fromkeys(_sentence(timing) for timings in _timings(tasks) for timing in timings))


def _timings(tasks: Iterable[TaskResults]) -> Iterator[list[Timing | None]]:
    """The timings of each task that took any time. A group stands for its tasks."""
    return (own.timings or [None] for task in tasks for own in task.subtasks if own.cost.get("seconds"))


def _own_caveats(tasks: Sequence[TaskResults]) -> Iterator[str]:
    for task in tasks:
        timings = [timing for own in _timings([task]) for timing in own]
        if None in timings:
            yield "ran in an earlier release, which did not warm up or record its hardware"
        if len({timing and timing["started"] for timing in timings}) > 1:
            yield "resumed from saved answers"
        if backend := task.run.model.get("backend"):
            yield f"ran {_through(backend)}"


def _conditions(tasks: Sequence[TaskResults]) -> dict[str, str]:
    """Each recorded condition in words. A resumed run, or a mean of runs, may have had several values of one."""
    known: list[Mapping[str, Any]] = [timing for timings in _timings(tasks) for timing in timings if timing]
    values = {key: {_in_words(key, timing[key]) for timing in known} for key in _CONDITIONS}
    return {key: " and ".join(sorted(words)) for key, words in values.items() if words}


def _in_words(key: str, value: Any) -> str:
    if key == "experimental":
        return "+".join(value) or "off"
    return str(value or ("automatic" if key == "batch_size" else "unknown"))


def _through(backend: str) -> str:
    return "on a server" if backend == "server" else f"through the backend {backend}"


def _sentence(timing: Timing | None) -> str:
    if timing is None:
        return "Timed by an earlier release, which recorded neither the device nor the batch size."
    if timing["backend"] == "server":
        return "Timed on a server, with the network's delay and without a warm-up."
    size, replicas = timing["batch_size"], timing["replicas"]
    parts = [f"Timed on {timing['hardware']}"]
    if size or not timing["backend"]:
        parts.append(f"at batch size {size}" if size else "with an automatic batch size")
    if timing["experimental"]:
        parts.append(f"with {' and '.join(timing['experimental'])}")
    parts.append(f"{_through(timing['backend'])}, without a warm-up" if timing["backend"] else "after a warm-up")
    return f"{', '.join(parts)}." + (f" Rates are those of one of {replicas} replicas." if replicas > 1 else "")
