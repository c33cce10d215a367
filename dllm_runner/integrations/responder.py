"""A model that answers another framework's requests. It keeps no journal, and loads no task."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, groupby
from typing import Any, NamedTuple

from tqdm import tqdm

from dllm_runner.engine.model import RequestOrigin
from dllm_runner.engine.requests import Generation, Request
from dllm_runner.engine.runner import Group, Runner
from dllm_runner.errors import UserError
from dllm_runner.options import Options, names_with
from dllm_runner.options.declaring import Trait
from dllm_runner.report.plain_text import show
from dllm_runner.results.answers import Answer, Cost, describe_speed
from dllm_runner.run.model import EngineModel, open_model
from dllm_runner.scoring.reading import conclusion_of
from dllm_runner.tasks.prompts.prompt_guard import is_chatting, request_warnings

logger = logging.getLogger(__name__)

MODEL_OPTIONS = names_with(Trait.MODEL)


class Question(NamedTuple):
    arguments: tuple[Any, ...]  # As lm-eval has them: a prompt and its generation arguments, or its continuation.
    chat: bool = False  # The prompt has been through the chat template.
    task: str | None = None
    doc_id: int | None = None
    choice: int | None = None


class Response(NamedTuple):
    position: int  # The index of its question.
    request: Request
    answer: Answer


class Responder:
    """Checks the model and the options at once, and loads the weights at the first question."""

    def __init__(self, options: Options, *, alone: bool = True) -> None:
        """With `alone`, one replica runs. Otherwise every device or rank has one, within a `coordinated` command."""
        for name in options.given():
            if name not in MODEL_OPTIONS:
                raise UserError(
                    f"{name} is an option of a run, not of a model. Give it to the framework, or use `dllm-eval run`."
                )
        model = open_model(options, alone=alone)
        if not isinstance(model, EngineModel):
            raise UserError(
                f"{model.name} is autoregressive or served, and this class decodes diffusion models. Use `dllm-eval "
                "run` or the framework's own class. If it was trained for diffusion, name its family as model_type."
            )
        model.check_weights()
        for warning in (*model.notes, *model.warnings):
            logger.warning(warning)
        self.options, self.model, self.checkpoint = options, model, model.checkpoint
        self.render_chat = partial(model.render_chat, options)
        self._encoder = model.encoder(options)
        self._reply_costs: dict[str, Cost] = defaultdict(Cost)  # By task.
        self._approximate: set[str] = set()

    @property
    def reply_costs(self) -> dict[str, dict[str, Any]]:
        """By task: what its replies have cost so far, and whether they were decoded exactly."""
        return {
            task: cost.to_result(of_replies=True) | {"exact": task not in self._approximate}
            for task, cost in self._reply_costs.items()
        }

    def respond(self, kind: str, questions: Sequence[Question], *, greedy: bool = False) -> Iterator[Response]:
        """Yields the responses in the order in which they finish. `kind` is one of lm-eval's request types."""
        if not questions:
            return
        waiting: dict[str, Request] = {}
        updates = self._runner.run(self._groups(kind, questions, greedy, waiting))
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
            if not response.request.sampling.exact or self.model.placements[0].eight_bits:
                self._approximate.add(task)

    def _print_speeds(self, tasks: set[str]) -> None:
        for task, cost in self.reply_costs.items():
            if task in tasks and cost.get("tokens_per_second") is not None:
                decoding = "exact" if cost["exact"] else "approximate"
                show(f"{task}: {describe_speed(cost, self.model.replicas)}, {decoding}", to_stderr=True)

    @cached_property
    def _runner(self) -> Runner:
        return self.model.load()

    def _groups(
        self, kind: str, questions: Sequence[Question], greedy: bool, waiting: dict[str, Request]
    ) -> Iterator[Group]:
        seen: Counter[int] = Counter()  # A repeat arrives as the same question again, so we number them.
        repeats = Counter(hash(repr(question)) for question in questions)
        truncated = 0
        longest: dict[tuple[str, bool], Request] = {}  # By task, and whether it is a chat.
        for _, members in groupby(enumerate(questions), lambda item: item[1].arguments[0]):
            group: dict[str, Request] = {}
            for position, question in members:
                identity = hash(repr(question))
                origin = RequestOrigin(question.task, question.doc_id, seen[identity])
                seen[identity] += 1
                group[str(position)], cut = self._encoder.encode(
                    kind, question.arguments, origin, chat=question.chat, greedy=greedy, repeats=repeats[identity]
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
        """The other framework decides the settings, so we warn where a run of ours would choose better ones."""
        family, is_chat = self.checkpoint.family, is_chatting(self.checkpoint.tuning, chat=chat)
        if is_chat and family.chat_temperature and isinstance(request, Generation) and not request.sampling.temperature:
            yield (
                f"At temperature 0, {family.name} chat models can lose many points. "
                f"Pass temperature={family.chat_temperature}, as their authors do."
            )
        yield from request_warnings(task, [request], family, is_chat=is_chat)
