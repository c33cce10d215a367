"""The thread that runs the engine, journals each answer, and hands over each document once it is answered."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from dllm_runner.engine.runner import Group, Runner
from dllm_runner.engine.turns import Turns, current_turns
from dllm_runner.errors import Stopped
from dllm_runner.results.answers import Answer, Timing
from dllm_runner.results.journal import Journal, Label
from dllm_runner.scoring.documents import Document


class Decoder(threading.Thread):
    def __init__(
        self,
        documents: Sequence[Document],
        answers: dict[str, Answer],
        journal: Journal | None,
        on_answered: Callable[[Document], None],
    ) -> None:
        """`answers` holds the saved answers by key, and receives the new ones."""
        super().__init__(name="dllm-decoder", daemon=True)
        self.halt, self.turns = threading.Event(), Turns()
        self.error: BaseException | None = None
        self._documents, self._answers, self._journal, self._on_answered = documents, answers, journal, on_answered
        self._owners: dict[str, tuple[Label, Document]] = {}
        self._missing: dict[Document, int] = {}
        self._in_flight: Mapping[str, float] = {}
        self._work: dict[str, int] = {}  # For each unanswered request, the most tokens that it feeds the model.
        self._saved_work = self._done_work = 0
        for label, request in (item for document in documents for item in document.requests.items()):
            work = request.most_passes * request.length
            if label.key in answers:
                self._saved_work += work
            else:
                self._work[label.key] = work
        self._new_work = sum(self._work.values())
        self._began = time.monotonic()

    @property
    def has_work(self) -> bool:
        return bool(self._work)

    def start_with(self, runner: Runner, timing: Timing) -> None:
        self._runner, self._timing, self._began = runner, timing, time.monotonic()
        self.start()

    def estimate(self) -> tuple[float, float | None, float | None]:
        """The fraction of all work that is done, the progress of the furthest request, and the seconds left."""
        in_flight = self._in_flight
        done = min(self._done_work + sum(self._work[key] * part for key, part in in_flight.items()), self._new_work)
        total = self._saved_work + self._new_work
        seconds_left = (time.monotonic() - self._began) * (self._new_work - done) / done if done else None
        return (self._saved_work + done) / total if total else 1.0, max(in_flight.values(), default=None), seconds_left

    def run(self) -> None:
        current_turns.set(self.turns)
        self.turns.reset_budget()
        try:
            with closing(self._runner.run(self._groups(), self.halt)) as updates:
                for finished, self._in_flight, _ in updates:
                    self._accept(finished)
        except Stopped:
            pass
        except BaseException as error:  # The calling thread raises it again.
            self.error = error
        finally:
            self.turns.end()

    def _groups(self) -> Iterator[Group]:
        for document in self._documents:
            missing = {label: request for label, request in document.requests.items() if label.key in self._work}
            if missing:
                self._owners |= {label.key: (label, document) for label in missing}
                self._missing[document] = len(missing)
                yield {label.key: request for label, request in missing.items()}

    def _accept(self, finished: dict[str, Answer]) -> None:
        whole = []
        for key, answer in finished.items():
            label, document = self._owners.pop(key)
            answer = replace(answer, timing=self._timing)
            if self._journal and not answer.rejection:  # Unsaved, so that a resumed run asks the server again.
                self._journal.append(label, answer)
            self._answers[key] = replace(answer, trace=None) if answer.trace else answer
            self._done_work += self._work[key]
            self._missing[document] -= 1
            if not self._missing[document]:
                whole.append(document)
        for document in whole:
            del self._missing[document]
            self._on_answered(document)
