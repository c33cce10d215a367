"""A model that answers another framework's requests. It keeps no journal, and knows no task."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from tqdm import tqdm

from dllm_runner.answers import Answer
from dllm_runner.engine.engine import Engine, Group, Runner
from dllm_runner.engine.requests import Request
from dllm_runner.engine.store import current_launch
from dllm_runner.engine.team import open_runner
from dllm_runner.engine.worker import own_placements
from dllm_runner.errors import UserError
from dllm_runner.harness.encoding import Encoder, Origin
from dllm_runner.harness.prompt_guard import guarded_renderer
from dllm_runner.harness.settings import resolve_sampling
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.loading import Loader, check_weights
from dllm_runner.options import SPECS, Options

logger = logging.getLogger(__name__)

MODEL_OPTIONS = (
    *(name for name, spec in SPECS.items() if spec.section in ("Model", "Decoding", "Hardware")),
    *("apply_chat_template", "chat_template", "mc_num", "seed", "show_progress"),
)


class Question(NamedTuple):
    arguments: tuple[Any, ...]  # As lm-eval has them: a prompt and its generation arguments, or its continuation.
    chat: bool = False  # The prompt has been through the chat template.
    task: str | None = None
    doc_id: int | None = None
    choice: int | None = None


class Response(NamedTuple):
    position: int  # Of its question.
    request: Request
    answer: Answer


class Responder:
    """Checks everything at once, and loads the weights with the first question."""

    def __init__(self, options: Options) -> None:
        for name in options.given():
            if name not in MODEL_OPTIONS:
                raise UserError(
                    f"{name} is an option of a run, not of a model. Give it to the framework, or use `dllm-eval run`."
                )
        self.options, self.placements = options, own_placements(options)
        self.checkpoint = open_checkpoint(options)
        resolve_sampling(options, {}, self.checkpoint.family)
        check_weights(self.checkpoint)
        for warning in self.checkpoint.warnings:
            logger.warning(warning)
        self.render_chat = guarded_renderer(self.checkpoint)
        self._encoder = Encoder(self.checkpoint, options)

    def respond(self, kind: str, questions: Sequence[Question], *, greedy: bool = False) -> Iterator[Response]:
        """In the order in which they finish. `kind` is one of lm-eval's request types."""
        if not questions:
            return
        waiting: dict[str, Request] = {}
        updates = self._open_runner().run(self._groups(kind, questions, greedy, waiting))
        with closing(updates), tqdm(total=len(questions), desc=kind, disable=not self.options.show_progress) as bar:
            for update in updates:
                for key, answer in update.finished.items():
                    yield Response(int(key), waiting.pop(key), answer)
                bar.set_postfix_str(f"next {max(update.in_flight.values(), default=0):.0%}", refresh=False)
                bar.update(len(update.finished))

    def in_order(self, kind: str, questions: Sequence[Question], *, greedy: bool = False) -> list[Response]:
        return sorted(self.respond(kind, questions, greedy=greedy), key=lambda response: response.position)

    def _open_runner(self) -> Runner:
        return self._engine

    @cached_property
    def _engine(self) -> Engine:
        if len(self.placements) > 1 and "," in (self.options.device or ""):
            raise UserError("This runs one replica. Name one device, or use `dllm-eval run` for a replica on each.")
        denoiser = Loader().load(self.checkpoint, self.placements[0])
        return Engine.for_checkpoint(denoiser, self.checkpoint, self.options.batch_size)

    def _groups(
        self, kind: str, questions: Sequence[Question], greedy: bool, waiting: dict[str, Request]
    ) -> Iterator[Group]:
        seen: Counter[int] = Counter()  # Repeats arrive as the same question again, with no number.
        truncated = 0
        for _, members in groupby(enumerate(questions), lambda item: item[1].arguments[0]):
            group: dict[str, Request] = {}
            for position, question in members:
                identity = hash(repr(question))
                origin = Origin(question.task, question.doc_id, seen[identity])
                seen[identity] += 1
                group[str(position)], cut = self._encoder.encode(
                    kind, question.arguments, origin, chat=question.chat, greedy=greedy
                )
                truncated += cut
            waiting |= group
            yield group
        if truncated:
            logger.warning("%d prompts were cut from the left to fit %d tokens.", truncated, self.checkpoint.max_length)


class TeamResponder(Responder):
    """With a replica on every device, or on every rank. Use it within a verb that is `led_by_first_rank`."""

    def _open_runner(self) -> Runner:
        if len(self.placements) == 1 and not current_launch():
            return self._engine
        return open_runner(self.checkpoint, self.options, self.placements, self._loader)

    @cached_property
    def _loader(self) -> Loader:
        return Loader(keep_base=True)  # A team's runner serves one call.
