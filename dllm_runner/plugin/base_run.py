"""The run of an adaptor's base, and the answers that earlier jobs already have for it."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from dllm_runner.analysis.runs import Run
from dllm_runner.answers import Answer
from dllm_runner.errors import UserError
from dllm_runner.events import Listener, Note
from dllm_runner.journal import FIRST_VERSIONS, JOURNAL, Journal, Label, read_journal

BASE_FOLDER = "base"  # Inside the adaptor's run folder.
BASE_NAME = "adaptor=none"  # As a sweep would name its run.


def reuse_answers(adapted: Run, journals: Iterable[Path], emit: Listener) -> None:
    """Starts the base's journal with every answer that the same weights gave to these tasks.

    An answer's key covers its prompt and its settings, so the run takes only those that it would have asked for.
    """
    target = adapted.folder / BASE_FOLDER / JOURNAL
    if target.exists():  # The run resumes.
        return
    header, *records = (record for record in read_journal(adapted.folder / JOURNAL) if "answer" not in record)
    versions = dict(FIRST_VERSIONS)
    for record in (header, *records):
        versions |= record.get("algorithms", {})
    # An adaptor may bring a tokenizer of its own. The run checks the base's when it opens the journal.
    weights = {name: value for name, value in header["fingerprint"].items() if name != "tokenizer"} | {"adaptor": None}
    fingerprint = None
    answers: dict[Label, Answer] = {}
    for file in journals:
        try:
            theirs = next(read_journal(file), {}).get("fingerprint", {})
            if weights.items() <= theirs.items() and fingerprint in (None, theirs):
                answers |= dict(_answers(file, adapted.results["settings"], versions))
                fingerprint = theirs
        except (OSError, UserError):
            emit(Note(f"The answers in {file} cannot be read, and are not reused."))
    if fingerprint and answers:
        target.parent.mkdir(exist_ok=True)
        with closing(Journal(target, fingerprint, {}, versions, header["defaults_version"])) as journal:
            for label, answer in answers.items():
                journal.append(label, answer)
        emit(Note("Earlier jobs have answers of the base. Those for the same prompts and settings are reused."))


def _answers(file: Path, tasks: dict[str, Any], wanted: dict[str, int]) -> Iterator[tuple[Label, Answer]]:
    versions = dict(FIRST_VERSIONS)
    for record in read_journal(file):
        versions |= record.get("algorithms", {})
        if "answer" in record and record["task"] in tasks:
            answer = Answer.from_dict(record["answer"])
            if versions[answer.algorithm] == wanted[answer.algorithm]:
                yield Label(*(record[field] for field in Label._fields)), answer
