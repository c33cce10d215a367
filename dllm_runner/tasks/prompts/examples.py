"""Building the chosen documents' prompts, each with the few-shot examples that it has in a full run."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask, Task
from lm_eval.api.utils import Message, maybe_delimit

from dllm_runner.patching import patched
from dllm_runner.scoring.documents import Document
from dllm_runner.tasks.prompts.prompt import Prompt, Style, Turns, shortened, table_prompt
from dllm_runner.tasks.tables.task import table_kind

Doc = dict[str, Any]
Shorten = Callable[[Document, Callable[[Instance], bool]], None]

_TEMPLATES = ("description", "doc_to_text", "doc_to_target", "doc_to_choice", "gen_prefix")
_PROMPT_METHODS = ("fewshot_context", "construct_requests", "doc_to_text", "doc_to_target", "doc_to_choice")


def build_requests(
    task: Task, chosen: Collection[int], total: int, system_instruction: str | None, style: Style
) -> tuple[Shorten, list[str]]:
    """Fills `task.instances` for at least the `chosen` rows. Returns a function to shorten a prompt, and warnings."""
    builder = _Builder(task, set(chosen), total, style)
    with (
        patched(task, **builder.stand_ins),
        patched(builder.sampler, sample=builder.sample) if builder.sampler else nullcontext(),
    ):
        task.build_all_requests(
            limit=max(chosen) + 1,
            system_instruction=system_instruction,
            apply_chat_template=bool(style.render_chat),
            fewshot_as_multiturn=style.multiturn,
            chat_template=style.render_chat,
        )
    warnings = []
    if builder.own_examples:
        warnings.append(
            f"lm-eval would show {builder.own_examples} of {len(chosen)} documents their own question and answer as an "
            "example. We never do, so the score can differ from lm-eval's."
        )
    if builder.short:
        warnings.append(
            f"{builder.short} documents have fewer than {task.config.num_fewshot} examples: no other is left."
        )
    return builder.shorten, warnings


class _Builder:
    """Replaces some of a task's methods while lm-eval builds its prompts, row by row."""

    def __init__(self, task: Task, chosen: set[int], total: int, style: Style) -> None:
        self.sampler: Any = vars(task).get("sampler")
        self.own_examples = self.short = 0
        self._task, self._chosen, self._style = task, chosen, style
        self._context, self._requests = task.fewshot_context, task.construct_requests
        self._draw: Any = self.sampler and self.sampler.sample
        self._may_skip = _prompts_are_independent(task)
        self._same_rows = len(getattr(self.sampler, "df", ())) == total and _examples_from_scored_split(task)
        self._row = -1
        self._doc: Doc = {}
        self._turns: list[Turns] = []  # For the current row: each example's turns, then the question's.
        self._example_count = 0
        self._prompts: dict[int, list[Prompt]] = {}  # By row. Some tasks have one for each choice.
        self.stand_ins = {"fewshot_context": self.fewshot_context, "construct_requests": self.construct_requests}
        if isinstance(task, ConfigurableTask):
            self._build_turn, self.stand_ins["build_qa_turn"] = task.build_qa_turn, self.build_qa_turn

    def fewshot_context(self, doc: Doc, num_fewshot: int, **arguments: Any) -> Any:
        self._row, self._doc = self._row + 1, doc
        if not self._skips_row():
            return self._build_row(doc, num_fewshot, arguments)
        if num_fewshot:  # All examples come from one random stream, so a skipped row has to draw too.
            excluded = doc if self._task.fewshot_cfg.split == self._task.config.test_split else None
            self._draw(n=num_fewshot, eval_doc=excluded)
        return ""

    def build_qa_turn(self, **arguments: Any) -> list[Message]:
        messages = self._build_turn(**arguments)
        self._turns.append(tuple(map(replace, messages)))
        return messages

    def shorten(self, document: Document, fits: Callable[[Instance], bool]) -> None:
        """Shortens a document's prompts until they fit. One that the task's own code made is left as it is."""
        prompts = self._prompts.get(document.doc_id, [])
        texts = [prompt.render(self._style) for prompt in prompts]
        own = [instance for instance in document.instances if instance.args[0] in texts]

        def rewritten(shorter: list[Prompt]) -> list[Instance]:
            instances = list(map(copy, own))
            for instance in instances:
                text = shorter[texts.index(instance.args[0])].render(self._style)
                instance.arguments = (text, *instance.args[1:])
            return instances

        if own:
            best = shortened(prompts, lambda shorter: all(map(fits, rewritten(shorter))))
            for instance, new in zip(own, rewritten(best), strict=True):
                instance.arguments = new.arguments

    def construct_requests(self, **arguments: Any) -> Any:
        return [] if self._skips_row() else self._requests(**arguments)

    def sample(self, n: int, **arguments: Any) -> Sequence[Doc]:
        """Draws examples as lm-eval does, and then replaces any that is the document itself."""
        drawn = self._draw(n=n, **arguments)
        examples = [example for example in drawn if not self._is_own(example)]
        if len(examples) < len(drawn):
            spare = (example for example in self.sampler.df if example not in drawn and not self._is_own(example))
            examples += [example for _, example in zip(range(n - len(examples)), spare, strict=False)]
            self.own_examples += self._row in self._chosen
            self.short += self._row in self._chosen and len(examples) < n
        self._example_count = len(examples)
        return examples

    def _build_row(self, doc: Doc, num_fewshot: int, arguments: dict[str, Any]) -> Any:
        instruction, config = arguments.get("system_instruction"), self._task.config
        if self._style.render_chat and table_kind(self._task):
            prompt = table_prompt(doc, self.sample(num_fewshot, eval_doc=doc) if num_fewshot else (), instruction)
            self._prompts[self._row] = [prompt]
            return prompt.render(self._style)
        self._turns, self._example_count = [], 0
        context = self._context(doc, num_fewshot=num_fewshot, **arguments)
        if self._turns and self._row in self._chosen:
            description = self._task.resolve_field(doc, config.description) or ""
            system = maybe_delimit(instruction, description, config.fewshot_delimiter)
            examples, questions = tuple(self._turns[: self._example_count]), self._turns[self._example_count :]
            self._prompts[self._row] = [Prompt(system=system, examples=examples, question=turn) for turn in questions]
        return context

    def _is_own(self, example: Doc) -> bool:
        # GPQA shuffles a row's choices each time that it is read, so the two readings are not equal.
        return example == self._doc or (self._same_rows and example is self.sampler.df[self._row])

    def _skips_row(self) -> bool:
        return self._may_skip and self._row not in self._chosen


def _examples_from_scored_split(task: Task) -> bool:
    config, fewshot = task.config, task.fewshot_cfg
    scored = config.test_split or config.validation_split
    if fewshot.split is None and fewshot.samples is not None:
        return False
    return (fewshot.split or config.training_split or config.validation_split or scored) == scored


def _prompts_are_independent(task: Task) -> bool:
    """Whether a row can be skipped. A task's own code may shuffle all rows' choices from one random stream."""
    if any(getattr(type(task), name, None) is not getattr(ConfigurableTask, name) for name in _PROMPT_METHODS):
        return False
    templates = [getattr(config, name, None) for config in (task.config, task.fewshot_cfg) for name in _TEMPLATES]
    return not any(callable(template) or "random" in str(template) for template in templates)
