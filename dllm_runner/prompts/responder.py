"""A model that answers another framework's requests. It keeps no journal, and knows no task."""

import logging
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby
from typing import Any, NamedTuple

from tqdm import tqdm

from dllm_runner.answers import Answer, Cost, describe_speed
from dllm_runner.distributed.coordinator import open_runner
from dllm_runner.distributed.local import LocalReplica
from dllm_runner.distributed.worker import count_replicas, own_placements
from dllm_runner.engine.requests import Generation, Request
from dllm_runner.engine.runner import Group, Runner
from dllm_runner.errors import UserError
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.loading import Loader, check_weights
from dllm_runner.option_types import Trait
from dllm_runner.options import Options, names_with
from dllm_runner.prompts.encoding import Encoder, Origin
from dllm_runner.prompts.needs import is_chatting
from dllm_runner.prompts.prompt_guard import guarded_renderer, request_warnings
from dllm_runner.prompts.settings import resolve_sampling
from dllm_runner.scoring.reading import conclusion_of

logger = logging.getLogger(__name__)

MODEL_OPTIONS = names_with(Trait.MODEL)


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
        for warning in (*self.checkpoint.notes, *self.checkpoint.warnings):
            logger.warning(warning)
        self.render_chat = guarded_renderer(self.checkpoint, options)
        self._encoder = Encoder(self.checkpoint, options)
        self._reply_costs: dict[str, Cost] = defaultdict(Cost)  # By task.
        self._approximate: set[str] = set()

    @property
    def replicas(self) -> int:
        return 1

    @property
    def reply_costs(self) -> dict[str, dict[str, Any]]:
        """By task: what its replies have cost so far, and whether they were decoded exactly."""
        return {
            task: cost.to_result(of_replies=True) | {"exact": task not in self._approximate}
            for task, cost in self._reply_costs.items()
        }

    def respond(self, kind: str, questions: Sequence[Question], *, greedy: bool = False) -> Iterator[Response]:
        """In the order in which they finish. `kind` is one of lm-eval's request types."""
        if not questions:
            return
        waiting: dict[str, Request] = {}
        updates = self._open_runner().run(self._groups(kind, questions, greedy, waiting))
        with closing(updates), tqdm(total=len(questions), desc=kind, disable=not self.options.show_progress) as bar:
            for update in updates:
                for key, answer in update.finished.items():
                    response = Response(int(key), waiting.pop(key), self._after_thinking(questions[int(key)], answer))
                    self._tally(questions[response.position].task or kind, response)
                    yield response
                bar.set_postfix_str(f"next {max(update.in_flight.values(), default=0):.0%}", refresh=False)
                bar.update(len(update.finished))
        if kind == "generate_until" and self.options.show_progress:
            self._print_speeds({question.task or kind for question in questions})

    def in_order(self, kind: str, questions: Sequence[Question], *, greedy: bool = False) -> list[Response]:
        return sorted(self.respond(kind, questions, greedy=greedy), key=lambda response: response.position)

    def _after_thinking(self, question: Question, answer: Answer) -> Answer:
        if answer.text is None:
            return answer
        prompt, options = question.arguments[0], self._encoder.options_for(question.arguments[1])
        text = conclusion_of(answer.text, answer.finish_reason, prompt, options.think_end_token, options.until or ())
        return replace(answer, text=text)

    def _tally(self, task: str, response: Response) -> None:
        if isinstance(response.request, Generation):
            self._reply_costs[task].add(response.answer.cost)
            if not response.request.sampling.exact or self.placements[0].eight_bits:
                self._approximate.add(task)

    def _print_speeds(self, tasks: set[str]) -> None:
        for task, cost in self.reply_costs.items():
            if task in tasks and cost.get("tokens_per_second") is not None:
                decoding = "exact" if cost["exact"] else "approximate"
                print(f"{task}: {describe_speed(cost, self.replicas)}, {decoding}", file=sys.stderr)

    def _open_runner(self) -> Runner:
        return self._engine

    @cached_property
    def _engine(self) -> Runner:
        if len(self.placements) > 1 and "," in (self.options.device or ""):
            raise UserError("This runs one replica. Name one device, or use `dllm-eval run` for a replica on each.")
        return LocalReplica(self.checkpoint, self.placements[0], Loader(), self.options.batch_size)

    def _groups(
        self, kind: str, questions: Sequence[Question], greedy: bool, waiting: dict[str, Request]
    ) -> Iterator[Group]:
        seen: Counter[int] = Counter()  # Repeats arrive as the same question again, with no number.
        truncated = 0
        longest: dict[tuple[str, bool], Request] = {}  # By task, and whether it is a chat.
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
                request, task = group[str(position)], (question.task or kind, question.chat)
                longest[task] = max(longest.get(task, request), request, key=lambda request: request.length)
            waiting |= group
            yield group
        warnings = (self._warnings(task, item, chat) for (task, chat), item in longest.items())
        for warning in dict.fromkeys(chain.from_iterable(warnings)):
            logger.warning(warning)
        if truncated:
            logger.warning("%d prompts were cut from the left to fit %d tokens.", truncated, self.checkpoint.max_length)

    def _warnings(self, task: str, request: Request, chat: bool) -> Iterator[str]:
        """Here the framework's command decides the settings, so we can only advise."""
        family, is_chat = self.checkpoint.family, is_chatting(self.checkpoint.tuning, chat=chat)
        if is_chat and family.chat_temperature and isinstance(request, Generation) and not request.sampling.temperature:
            yield (
                f"At temperature 0, {family.name} chat models can lose many points. "
                f"Pass temperature={family.chat_temperature}, as their authors do."
            )
        yield from request_warnings(task, [request], family, is_chat=is_chat)


class DistributedResponder(Responder):
    """With a replica on every device, or on every rank. Use it within a verb that is `coordinated`."""

    @property
    def replicas(self) -> int:
        return count_replicas(self.placements)

    def _open_runner(self) -> Runner:
        if self.replicas == 1:
            return self._engine
        return open_runner(self.checkpoint, self.options, self.placements, self._loader)

    @cached_property
    def _loader(self) -> Loader:
        return Loader(keep_base=True)  # A team's runner serves one call.
