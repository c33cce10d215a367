"""Corrects how lm-eval reads targets: text that looks like a list, and lists or numbers where it expects text."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2
from lm_eval.api.task import ConfigurableTask, Task
from lm_eval.utils import env

from dllm_runner.scoring.standard import has_own_grader


def mend_targets(task: Task) -> None:
    """Overrides methods of this one task object. A task with its own grader keeps its targets as they are."""
    if not isinstance(task, ConfigurableTask):
        return
    read, make_turn = task.doc_to_target, task.build_qa_turn

    def build_qa_turn(*, c: list[str] | None = None, a: Any = None, **others: Any) -> Any:
        """A few-shot example with several right answers shows the first one."""
        first = a[0] if isinstance(a, list) and a else a
        return make_turn(c=c, a=str(first) if isinstance(first, int | float) and not c else first, **others)

    def doc_to_target(doc: Mapping[str, Any], doc_to_target: Any = None) -> Any:
        target = read(doc, doc_to_target)
        if not isinstance(target, list | tuple):
            return target
        template = task.config.doc_to_target if doc_to_target is None else doc_to_target
        if not isinstance(template, str) or template in task.features:
            return _listed_target(task, doc, target, None)
        text, pieces = _rendered(template, doc)
        # Text in the data that has brackets is one answer. A real list in the data, or brackets in the template, make a
        # list.
        is_text = any(isinstance(piece, str) and piece.strip() == text for piece in pieces)
        return text if is_text and task.config.doc_to_choice is None else _listed_target(task, doc, target, text)

    task.build_qa_turn = build_qa_turn
    if type(task).doc_to_target is ConfigurableTask.doc_to_target and not has_own_grader(task):
        task.doc_to_target = doc_to_target


def _rendered(template: str, doc: Mapping[str, Any]) -> tuple[str, list[Any]]:
    """The template's text, and the value of each expression that it printed."""
    pieces: list[Any] = []
    return _compiled(template).render(doc, printed_pieces=pieces), pieces


@cache
def _compiled(template: str) -> jinja2.Template:
    @jinja2.pass_context
    def note(context: Mapping[str, Any], value: Any) -> Any:
        context["printed_pieces"].append(value)
        return value

    # Not `from_string`, which the overlay would inherit in its cached form while prompts are built.
    return jinja2.Environment.from_string(env.overlay(finalize=note), template)


def _listed_target(task: Task, doc: Mapping[str, Any], items: Any, text: str | None) -> Any:
    """The target, where lm-eval read it as the list `items`.

    `text` is the template's output that lm-eval parsed into that list, or None if the data itself held a list.
    """
    if task.config.doc_to_choice is not None:
        choices = task.doc_to_choice(doc)
        if text in choices:
            return choices.index(text)
        return [choices.index(item) if isinstance(item, str) and item in choices else item for item in items]
    if any(callable(metric["metric"]) for metric in task.config.metric_list or ()):
        return items  # Its own metric may expect them as they are.
    if text is None:
        return [str(item) for item in items]
    if task.OUTPUT_TYPE != "generate_until" or not items or not all(isinstance(item, str) for item in items):
        return text
    return items
