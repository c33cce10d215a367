"""The journal: an append-only record of a run's answers. docs/run-folder.md describes the format."""

import json
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from dllm_runner.errors import OtherRunError, UserError
from dllm_runner.options import DEFAULTS_VERSION
from dllm_runner.results import upgrade
from dllm_runner.results.answers import Answer, Timing
from dllm_runner.results.differences import changed_settings
from dllm_runner.wording import advice, flag, run_again

JOURNAL = "journal.jsonl"
SYNC_SECONDS = 1.0  # A machine that loses power loses at most this much work. A killed process loses none.
FIRST_VERSIONS = upgrade.FIRST_ALGORITHMS
START_AFRESH = advice(
    "Choose another --output, or pass --overwrite to discard it.", app="Set overwrite=on in More options to discard it."
)

_FIRST_LINE = b'{"format_version":'
_LATER_LINE = re.compile(rb'\{"key":"\w+","task":|\{"task":"[^"]*","settings":\{')
_BYTES_TO_RECOGNISE = 2**16


class Label(NamedTuple):
    """Says which request an answer belongs to."""

    key: str
    task: str
    doc_id: int
    index: int  # type: ignore[assignment]
    repeat: int


class SavedAnswer(NamedTuple):
    label: Label
    answer: Answer  # Without its trace, since BBH's traces alone take 150 MB. See `SavedJournal.with_trace`.
    version: int  # The version of the algorithm that gave the answer.
    offset: int  # Where its line starts in the file.


@dataclass
class SavedJournal:
    """What a journal holds. Nothing else parses the file."""

    path: Path
    fingerprint: dict[str, Any] = field(default_factory=dict)  # Identifies the model that gave the answers.
    defaults_version: int = DEFAULTS_VERSION
    algorithms: dict[str, int] = field(default_factory=dict)  # Each algorithm's version, as of the last line.
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # By task.
    answers: list[SavedAnswer] = field(default_factory=list)  # Oldest first. A key that was answered again recurs.
    timing: Timing | None = None  # The conditions of the last answer.
    length: int = 0  # In bytes, without a last line that is torn or damaged.

    @classmethod
    def read(cls, path: Path, *, first_answer_only: bool = False, skip_damaged: bool = False) -> "SavedJournal":
        """A file that is absent is an empty journal. A damaged line is refused, unless no answer is lost with it."""
        journal = cls(path)
        if not path.exists():
            return journal
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if not line.endswith(b"\n") or (first_answer_only and journal.answers):
                    break  # A line without its end was torn by a crash or a full disk.
                try:
                    (journal._take_header if number == 1 else journal._take_line)(dict(json.loads(line)))
                except UserError:
                    raise
                except (KeyError, TypeError, ValueError):
                    if not skip_damaged:
                        later_lines = chain([line], file) if number == 1 else file
                        if any(number > 1 or b'"answer":' in text for text in later_lines):
                            raise UserError(_damage(path, number)) from None
                        break
                journal.length += len(line)
        return journal

    def with_trace(self, saved: SavedAnswer) -> Answer:
        """Reads one answer again, whole."""
        with self.path.open("rb") as file:
            file.seek(saved.offset)
            return Answer.from_dict(json.loads(file.readline())["answer"], saved.answer.timing)

    def _take_header(self, line: dict[str, Any]) -> None:
        upgrade.check_version(line["format_version"], self.path)
        header = upgrade.journal_header(line)
        self.fingerprint, self.defaults_version = header["fingerprint"], int(header["defaults_version"])
        self.algorithms = FIRST_VERSIONS | header["algorithms"]

    def _take_line(self, line: dict[str, Any]) -> None:
        """Fields that this release does not know are ignored."""
        match line:
            case {"key": str(), "task": str(), "answer": dict(record)}:
                label = Label(*(line[name] for name in Label._fields))
                self.timing = line.get("timing", self.timing)
                answer = Answer.from_dict(record | {"trace": None}, self.timing)
                self.answers.append(SavedAnswer(label, answer, self.algorithms.get(answer.algorithm, 1), self.length))
            case {"task": str(task), "settings": dict(settings)}:
                self.settings[task] = settings
            case {"algorithms": dict(versions)}:
                self.algorithms |= versions
            case _:
                raise ValueError


def _damage(path: Path, line_number: int) -> str:
    start_afresh = f"run again with {flag('overwrite', True)} to start afresh"
    if line_number == 1:
        return (
            f"The first line of {path} is damaged or gone, and only it says which model gave the answers. "
            f"Put it back from a copy, or {start_afresh}."
        )
    return f"Line {line_number} of {path} is damaged. Delete that line to keep the other answers, or {start_afresh}."


def is_journal(path: Path) -> bool:
    """Whether the file is a journal of ours, even if its first line is cut short or gone."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_BYTES_TO_RECOGNISE)
    first_line = start.partition(b"\n")[0].rstrip(b"\r\0")
    is_torn_header = start.rstrip(b"\r\n\0") == first_line and _FIRST_LINE.startswith(first_line)
    return start.startswith(_FIRST_LINE) or is_torn_header or bool(_LATER_LINE.search(start))


def defaults_begun_with(folder: Path) -> int:
    """The version of the defaults that a run folder's answers were made with, or today's if it has no answers."""
    saved = SavedJournal.read(folder / JOURNAL, first_answer_only=True) if is_journal(folder / JOURNAL) else None
    return saved.defaults_version if saved and saved.answers else DEFAULTS_VERSION


class Journal:
    """A journal that is open for a run to add to. It refuses a file that another model or other settings wrote.

    `algorithms` has the present version of each algorithm. An answer from another version is not in `saved`, and its
    key is in `outdated`.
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
        earlier = SavedJournal.read(path)
        if earlier.answers:
            self._refuse_changes("another model", earlier.fingerprint, fingerprint)
            answered = {saved.label.task for saved in earlier.answers}
            for task in sorted(settings.keys() & earlier.settings.keys() & answered):
                self._refuse_changes(f"other settings for {task}", earlier.settings[task], settings[task])
        else:  # With no answer to protect, a corrected command may simply start over.
            earlier = SavedJournal(path)
        self.saved = {
            label.key: answer
            for label, answer, version, _ in earlier.answers
            if version == algorithms[answer.algorithm]
            and not upgrade.was_cut_while_thinking(earlier.defaults_version, answer)
        }
        self.outdated = {saved.label.key for saved in earlier.answers} - self.saved.keys()

        self._file = path.open("ab", buffering=0)
        self._file.truncate(earlier.length)
        self._synced, self._timing = time.monotonic(), earlier.timing
        if not earlier.answers:
            made_with = {"algorithms": dict(algorithms), "defaults_version": defaults_version}
            self._write({"format_version": upgrade.FORMAT_VERSION, "fingerprint": fingerprint, **made_with})
        elif any(earlier.algorithms.get(name) != version for name, version in algorithms.items()):
            self._write({"algorithms": dict(algorithms)})
        for task, values in settings.items():
            if task not in earlier.settings or _changes(earlier.settings[task], values):
                self._write({"task": task, "settings": values})

    def append(self, label: Label, answer: Answer) -> None:
        new_timing = {} if answer.timing == self._timing else {"timing": answer.timing}
        self._write(label._asdict() | {"answer": answer.to_dict()} | new_timing)
        self._timing = answer.timing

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
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Make room, and {run_again()}.") from error

    def _refuse_changes(self, what: str, saved: dict[str, Any], current: dict[str, Any]) -> None:
        if changes := _changes(saved, current):
            raise OtherRunError(f"{self.path.parent} holds a run with {what}: {'; '.join(changes)}. {START_AFRESH}")


def _changes(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    as_saved = json.loads(json.dumps(current))  # A tuple becomes a list.
    return [f"{name} was {before!r} and is now {now!r}" for name, before, now in changed_settings(saved, as_saved)]
