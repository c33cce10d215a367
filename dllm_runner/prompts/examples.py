"""Building the chosen documents' prompts, each with the few-shot examples that it has in a full run."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any

from lm_eval.api.task import ConfigurableTask, Task

from dllm_runner.lm_eval_internals import compiling_templates_once
from dllm_runner.patching import patched

Doc = dict[str, Any]

_TEMPLATES = ("description", "doc_to_text", "doc_to_target", "doc_to_choice", "gen_prefix")
_PROMPT_METHODS = ("fewshot_context", "construct_requests", "doc_to_text", "doc_to_target", "doc_to_choice")


def build_requests(task: Task, chosen: Collection[int], total: int, **arguments: Any) -> list[str]:
    """Fills `task.instances` for at least the `chosen` rows of `total`, and returns warnings."""
    builder = _Builder(task, set(chosen), total)
    with (
        compiling_templates_once(),
        patched(task, fewshot_context=builder.fewshot_context, construct_requests=builder.construct_requests),
        patched(builder.sampler, sample=builder.sample) if builder.sampler else nullcontext(),
    ):
        task.build_all_requests(limit=max(chosen) + 1, **arguments)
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
    return warnings


class _Builder:
    """Stands in for three of lm-eval's methods while it goes through the rows in order."""

    def __init__(self, task: Task, chosen: set[int], total: int) -> None:
        self.sampler: Any = vars(task).get("sampler")
        self.own_examples = self.short = 0
        self._task, self._chosen = task, chosen
        self._context, self._requests = task.fewshot_context, task.construct_requests
        self._draw: Any = self.sampler and self.sampler.sample
        self._may_skip = _prompts_are_independent(task)
        self._same_rows = len(getattr(self.sampler, "df", ())) == total and _examples_from_scored_split(task)
        self._row = -1
        self._doc: Doc = {}

    def fewshot_context(self, doc: Doc, num_fewshot: int, **arguments: Any) -> Any:
        self._row, self._doc = self._row + 1, doc
        if not self._skips_row():
            return self._context(doc, num_fewshot=num_fewshot, **arguments)
        if num_fewshot:  # Examples come from one random stream, so a row that is passed over still draws its own.
            excluded = doc if self._task.fewshot_cfg.split == self._task.config.test_split else None
            self._draw(n=num_fewshot, eval_doc=excluded)
        return ""

    def construct_requests(self, **arguments: Any) -> Any:
        return [] if self._skips_row() else self._requests(**arguments)

    def sample(self, n: int, **arguments: Any) -> Sequence[Doc]:
        """lm-eval's own draw, so that every other document keeps its examples."""
        drawn = self._draw(n=n, **arguments)
        examples = [example for example in drawn if not self._is_own(example)]
        if len(examples) < len(drawn):
            spare = (example for example in self.sampler.df if example not in drawn and not self._is_own(example))
            examples += [example for _, example in zip(range(n - len(examples)), spare, strict=False)]
            self.own_examples += self._row in self._chosen
            self.short += self._row in self._chosen and len(examples) < n
        return examples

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
    """A task's own code may shuffle choices from one random stream, and then every row has to be built."""
    if any(getattr(type(task), name, None) is not getattr(ConfigurableTask, name) for name in _PROMPT_METHODS):
        return False
    templates = [getattr(config, name, None) for config in (task.config, task.fewshot_cfg) for name in _TEMPLATES]
    return not any(callable(template) or "random" in str(template) for template in templates)
