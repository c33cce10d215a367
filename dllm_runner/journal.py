"""The append-only record of a run's answers. docs/run-folder.md describes the format."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from dllm_runner import upgrade
from dllm_runner.answers import Answer
from dllm_runner.errors import OtherRunError, UserError
from dllm_runner.options import DEFAULTS_VERSION

FORMAT_VERSION = 1
JOURNAL = "journal.jsonl"
SYNC_SECONDS = 1.0  # A killed process loses nothing; a machine that loses power, at most this much.
START_AFRESH = "Choose another --output, or pass --overwrite to discard it."
FIRST_VERSIONS = upgrade.FIRST_ALGORITHMS
_OPENING = b'{"format_version":'
_OURS = re.compile(rb'\{"key":"\w+","task":|\{"task":"[^"]*","settings":\{')  # How later lines start.
_SAMPLE_BYTES = 2**16
# Each kind of line, by the field that marks it.
_LINES: dict[str, dict[str, type]] = {
    "answer": {"task": str, "key": str},
    "settings": {"task": str, "settings": dict},
    "algorithms": {"algorithms": dict},
}


class Label(NamedTuple):
    """Which request an answer belongs to."""

    key: str
    task: str
    doc_id: int
    index: int  # type: ignore[assignment]
    repeat: int


def check_version(version: Any, path: Path) -> None:
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by dllm-eval: it has no format version. Choose another folder.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade dllm-eval."
        )


def is_journal(path: Path) -> bool:
    """Whether the file is one of ours, even if its first line is cut short or gone."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_SAMPLE_BYTES)
    first_line = start.partition(b"\n")[0].rstrip(b"\r\0")
    is_only_line = start.rstrip(b"\r\n\0") == first_line
    return start.startswith(_OPENING) or (is_only_line and _OPENING.startswith(first_line)) or bool(_OURS.search(start))


def read_journal(path: Path) -> Iterator[dict[str, Any]]:
    """Every whole line of a journal, the header first."""
    return (record for record, _ in _read_lines(path))


def defaults_begun_with(folder: Path) -> int:
    """The version of the defaults that the answers in a run folder were made with. Today's, if it has none."""
    records = read_journal(folder / JOURNAL) if is_journal(folder / JOURNAL) else iter(())
    header = next(records, {})
    return int(header["defaults_version"]) if any("answer" in record for record in records) else DEFAULTS_VERSION


def _read_lines(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each record, with the offset at which its line ends."""
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.endswith(b"\n"):
                return  # Torn by a crash or a full disk.
            try:
                record = dict(json.loads(line))
                if number > 1:
                    _check_record(record)
                elif "format_version" not in record:
                    raise KeyError
            except (KeyError, TypeError, ValueError):
                if number == 1 and any(b'"answer":' in text for text in chain([line], file)):
                    raise UserError(
                        f"The first line of {path} is damaged or gone, and only it says which model gave the answers. "
                        "Put it back from a copy, or run again with --overwrite to start afresh."
                    ) from None
                if number == 1 or not file.read(1):
                    return  # No answer follows, so nothing is lost.
                raise UserError(
                    f"Line {number} of {path} is damaged. Delete that line to keep the other answers, "
                    "or pass --overwrite to start afresh."
                ) from None
            if number == 1:
                check_version(record.get("format_version"), path)
                record = upgrade.journal_header(record)
            yield record, file.tell()


def _check_record(record: dict[str, Any]) -> None:
    """Fields that this release does not know are left alone."""
    if "answer" in record:
        Answer.from_dict(record["answer"] | {"trace": None})
    kinds = next((kinds for name, kinds in _LINES.items() if name in record), None)
    if not kinds or not all(isinstance(record[name], kind) for name, kind in kinds.items()):
        raise TypeError


class Journal:
    """Opens a journal for a run, refusing one that another model or other settings wrote.

    `algorithms` has the version of each algorithm. An answer from another version is `outdated`, and is not `saved`.
    """

    def __init__(
        self,
        path: Path,
        fingerprint: dict[str, Any],
        settings: dict[str, dict[str, Any]],
        algorithms: Mapping[str, int] = FIRST_VERSIONS,
        defaults_version: int = DEFAULTS_VERSION,
    ) -> None:
        self.path = path
        self.saved: dict[str, Answer] = {}
        self.outdated: set[str] = set()
        header: dict[str, Any] | None = None
        saved_settings: dict[str, dict[str, Any]] = {}
        answered: set[str] = set()
        versions, end = dict(FIRST_VERSIONS), 0
        for record, end in _read_lines(path) if path.exists() else ():  # noqa: B007
            header = header or record
            versions |= record.get("algorithms", {})
            if "answer" in record:
                # The trace is bulky, and plays no part in a score.
                answer = Answer.from_dict(record["answer"] | {"trace": None})
                answered.add(record["task"])
                is_current = versions[answer.algorithm] == algorithms[answer.algorithm]
                if is_current and not upgrade.was_cut_while_thinking(header, answer):
                    self.saved[record["key"]] = answer
                else:
                    self.outdated.add(record["key"])
            elif "settings" in record:
                saved_settings[record["task"]] = record["settings"]
        self.outdated -= self.saved.keys()

        if header is None or not answered:  # With no answer to protect, a corrected command may simply start.
            header, saved_settings, end = None, {}, 0
        else:
            self._refuse_changes("another model", header["fingerprint"], fingerprint)
            for task in sorted(settings.keys() & saved_settings.keys() & answered):
                self._refuse_changes(f"other settings for {task}", saved_settings[task], settings[task])

        self._file = path.open("ab", buffering=0)
        self._file.truncate(end)
        self._synced = time.monotonic()
        if header is None:
            made_with = {"algorithms": dict(algorithms), "defaults_version": defaults_version}
            self._write({"format_version": FORMAT_VERSION, "fingerprint": fingerprint, **made_with})
        elif any(versions.get(name) != version for name, version in algorithms.items()):
            self._write({"algorithms": dict(algorithms)})
        for task, values in settings.items():
            if task not in saved_settings or _changes(saved_settings[task], values):
                self._write({"task": task, "settings": values})

    def append(self, label: Label, answer: Answer) -> None:
        self._write(label._asdict() | {"answer": answer.to_dict()})

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def _write(self, record: dict[str, Any]) -> None:
        line = (json.dumps(record, separators=(",", ":")) + "\n").encode()
        try:
            while line:
                line = line[self._file.write(line) :]
            if time.monotonic() - self._synced > SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Make room, and resume the run.") from error

    def _refuse_changes(self, what: str, saved: dict[str, Any], current: dict[str, Any]) -> None:
        if changes := _changes(saved, current):
            raise OtherRunError(f"{self.path.parent} holds a run with {what}: {'; '.join(changes)}. {START_AFRESH}")


def _changes(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """A field that one side lacks comes from a later release, and is no change while it is None or False."""
    current = json.loads(json.dumps(current))
    off = {name for name in saved.keys() ^ current.keys() if (saved | current)[name] is False}
    return [
        f"{name} was {saved.get(name)!r} and is now {current.get(name)!r}"
        for name in saved | current
        if saved.get(name) != current.get(name) and name not in off
    ]
