"""A prompt in its parts, so that one which is too long can lose the parts that matter least."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from lm_eval.api.utils import Message, maybe_delimit, multiturn_to_singleturn

from dllm_runner.errors import UserError
from dllm_runner.options import Options
from dllm_runner.tasks.tables.task import TURNS
from dllm_runner.wording import flag

Render = Callable[..., str]  # Applies a chat template. It takes the messages, and `add_generation_prompt`.
Turns = tuple[Message, ...]


class Style(NamedTuple):
    render_chat: Render | None = None  # None for plain text.
    multiturn: bool = False  # Each example has its own turns.

    @classmethod
    def of(cls, options: Options, render_chat: Render | None) -> "Style":
        if not options.apply_chat_template:
            return cls()
        return cls(render_chat, options.fewshot_as_multiturn is not False)


@dataclass(frozen=True, kw_only=True)
class Prompt:
    system: str = ""
    examples: tuple[Turns, ...] = ()
    history: Turns = ()  # The earlier turns of the document's own chat.
    question: Turns  # The user's text, and then perhaps the start of the reply.

    @classmethod
    def of(cls, text: str, system: str | None) -> "Prompt":
        return cls(system=system or "", question=(Message("user", text),))

    @classmethod
    def of_chat(cls, turns: Sequence[tuple[str, str]], instruction: str | None) -> "Prompt":
        """From (role, text) pairs. A last turn of the assistant's is the start of the reply."""
        messages = [Message(role, text, "\n\n") for role, text in turns[:-1]] + [Message(*turns[-1])]
        system = messages.pop(0).content if len(messages) > 1 and messages[0].role == "system" else ""
        asked = -2 if messages[-1].role == "assistant" else -1
        system = maybe_delimit(instruction, system, "\n\n")
        return cls(system=system, history=tuple(messages[:asked]), question=tuple(messages[asked:]))

    def render(self, style: Style) -> str:
        """The prompt's text, as lm-eval's `fewshot_context` would build it."""
        system = [Message("system", self.system)] if self.system else []
        examples = list(chain.from_iterable(self.examples))
        if not style.render_chat:
            return "".join(message.to_text() for message in (*system, *examples, *self.history, *self.question))
        if style.multiturn:
            messages = [message.to_dict() for message in (*system, *examples, *self.history, *self.question)]
        else:  # lm-eval changes the messages that it is given.
            joined = multiturn_to_singleturn([replace(message) for message in (*examples, *self.question)])
            messages = [*(message.to_dict() for message in (*system, *self.history)), *joined]
        return style.render_chat(messages, add_generation_prompt=self.question[-1].role != "assistant")

    def without(self, examples: int = 0, exchanges: int = 0, characters: int = 0) -> "Prompt":
        """Drops the first examples, the first exchanges of the chat, and the first characters of the user's text."""
        starts = [place for place, turn in enumerate(self.history) if not place or turn.role == "user"]
        history = self.history[starts[exchanges] :] if exchanges < len(starts) else ()
        text, *reply = self.question
        question = (replace(text, content=text.content[characters:]), *reply)
        return replace(self, examples=self.examples[examples:], history=history, question=question)


def shortened(prompts: Sequence[Prompt], fits: Callable[[list[Prompt]], bool]) -> list[Prompt]:
    """Shortens all the prompts of one document alike, by the least that makes them fit.

    Examples go first, then the chat's earlier turns, and then the start of the user's text.
    """
    most = {
        "examples": len(prompts[0].examples),
        "exchanges": len(prompts[0].history),
        "characters": max(min(len(prompt.question[0].content) for prompt in prompts) - 1, 0),
    }
    lost: dict[str, int] = {}
    for part, count in most.items():

        def losing(number: int, part: str = part) -> list[Prompt]:
            return [prompt.without(**lost | {part: number}) for prompt in prompts]

        if fits(losing(count)):
            return losing(bisect_left(range(count), True, key=lambda number: fits(losing(number))))
        lost[part] = count
    raise UserError(
        "The system message and the reply leave no room for the question in the model's context. Shorten the system "
        f"message, or lower {flag('max_new_tokens')}."
    )


def table_prompt(row: Mapping[str, Any], examples: Sequence[Mapping[str, Any]], instruction: str | None) -> Prompt:
    """The chat for a row of a user's table. An example keeps its turns, but only the row itself has a system turn."""
    system, turns = _turns_of(row)
    shown = []
    for example in examples:
        answer = example["answer"][0] if isinstance(example["answer"], list) else example["answer"]
        asked = (Message(turn.role, turn.content, " ") for turn in _turns_of(example)[1])
        shown.append((*asked, Message("assistant", answer, "\n\n")))
    system = maybe_delimit(instruction, system, "\n\n")
    return Prompt(system=system, examples=tuple(shown), history=turns[:-1], question=turns[-1:])


def _turns_of(row: Mapping[str, Any]) -> tuple[str, Turns]:
    turns = [Message(**turn) for turn in row.get(TURNS) or [{"role": "user", "content": row["question"]}]]
    system = turns.pop(0).content if len(turns) > 1 and turns[0].role == "system" else ""
    return system, tuple(turns)
