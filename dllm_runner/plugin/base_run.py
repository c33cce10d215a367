"""Lets the run of an adaptor's base reuse the answers that earlier jobs got from the same base."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from dllm_runner.errors import UserError
from dllm_runner.events import Listener, Note
from dllm_runner.results import Results
from dllm_runner.results.answers import Answer
from dllm_runner.results.journal import JOURNAL, Journal, Label, SavedJournal

BASE_FOLDER = "base"  # Inside the adaptor's run folder.


def reuse_answers(adapted: Results, journals: Iterable[Path], emit: Listener) -> None:
    """Starts the base's journal with every answer that the same weights gave to these tasks in other `journals`.

    An answer's key covers its prompt and its settings, so the run takes only the answers that it would have asked for.
    """
    target = adapted.folder / BASE_FOLDER / JOURNAL
    if target.exists():  # The base's run resumes from its own journal.
        return
    own = SavedJournal.read(adapted.folder / JOURNAL)
    # An adaptor may bring a tokenizer of its own. The base's run checks its tokenizer when it opens the journal.
    base = {name: value for name, value in own.fingerprint.items() if name != "tokenizer"} | {"adaptor": None}
    fingerprint = None
    answers: dict[Label, Answer] = {}
    for file in journals:
        try:
            theirs = SavedJournal.read(file, first_answer_only=True).fingerprint
            if base.items() <= theirs.items() and fingerprint in (None, theirs):
                answers |= _current_answers(SavedJournal.read(file), adapted, own.algorithms)
                fingerprint = theirs
        except (OSError, UserError):
            emit(Note(f"The answers in {file} cannot be read, and are not reused."))
    if fingerprint and answers:
        target.parent.mkdir(exist_ok=True)
        with closing(Journal(target, fingerprint, {}, own.algorithms, own.defaults_version)) as journal:
            for label, answer in answers.items():
                journal.append(label, answer)
        emit(Note("Reusing the base's answers from earlier jobs, where the prompts and settings are the same."))


def _current_answers(journal: SavedJournal, adapted: Results, versions: dict[str, int]) -> dict[Label, Answer]:
    """A journal's answers to the adaptor's tasks, from the versions of the algorithms that the adaptor's run used."""
    return {
        saved.label: journal.with_trace(saved)
        for saved in journal.answers
        if saved.label.task in adapted.tasks and saved.version == versions[saved.answer.algorithm]
    }
