"""Several replies to each document, scored one by one, with pass@k and a majority vote."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from lm_eval.api.filter import FilterEnsemble
from lm_eval.api.metrics import mean
from lm_eval.api.task import ConfigurableTask, Task

from dllm_runner.errors import TaskError, UserError
from dllm_runner.lm_eval_internals import filters_of
from dllm_runner.options import Options
from dllm_runner.scoring.code.problems import USUAL_KS, pass_at_k
from dllm_runner.scoring.code.task import CodeTask
from dllm_runner.scoring.filters import build_filter
from dllm_runner.scoring.headline import TOLERANT
from dllm_runner.scoring.judged_task import JudgedTask
from dllm_runner.scoring.repeats_vote import majority, stated_answer
from dllm_runner.scoring.tolerant import question_of

Doc = Mapping[str, Any]

_RIGHT_OR_WRONG = re.compile(r"acc|match|correct|solved|math_verify|^em$")


class _Answers(list[Any]):
    """What one filter made of each reply. lm-eval tells `process_results` nothing else."""

    filter_name: str
    replies: list[str]
    of_the_task: Any  # What it makes of the replies that the task has without the option.


def add_repeats(task: Task, options: Options, warn: Callable[[str], None]) -> None:
    """The task's own metrics keep their values. Each filter gains pass@k and maj@N."""
    if not (count := options.repeats) or task.OUTPUT_TYPE != "generate_until":
        return
    own_count, name = task.config.repeats, task.config.task
    if isinstance(task, CodeTask | JudgedTask):  # These score every reply themselves.
        task.set_config("repeats", count)
    elif count < own_count:
        raise UserError(
            f"Its filters read {own_count} replies, so repeats cannot be {count}. Raise it, or leave it out."
        )
    elif count > 1 and (metric := _deciding_metric(task, options.primary_metric)):
        _score_each_reply(task, metric, count, used=count)
    elif count > 1:
        warn(
            f"{name}: repeats has no effect, since no metric is known to call a reply right or wrong. "
            "If one is a mean of 1 for right and 0 for wrong, name it with --primary-metric."
        )


def score_every_sample(task: Task, counts: Sequence[int], options: Options, warn: Callable[[str], None]) -> None:
    """For replies that exist already: `counts` has each document's number. More than the task reads are samples."""
    fewest, most, name = min(counts), max(counts), task.config.task
    is_sampled = isinstance(task, CodeTask)
    if not isinstance(task, CodeTask | JudgedTask) and most > task.config.repeats:
        metric = _deciding_metric(task, options.primary_metric)
        if metric and not options.repeats and fewest >= task.config.repeats:
            _score_each_reply(task, metric, fewest, used=None)
            is_sampled = True
        else:
            warn(f"{name}: it reads {task.config.repeats} of a document's replies, and there are up to {most}.")
    if is_sampled and fewest < most:
        warn(f"{name}: documents have {fewest} to {most} replies each, so pass@k goes up to k = {fewest}.")
    task.set_config("repeats", fewest)


def _deciding_metric(task: Task, wanted: str | None) -> str | None:
    higher_is_better = task.higher_is_better()
    means = [name for name, how in task.aggregation().items() if how is mean and higher_is_better.get(name)]
    wanted = (wanted or "").partition(",")[0]
    return wanted if wanted in means else next(filter(_RIGHT_OR_WRONG.search, means), None)


def _score_each_reply(task: Task, metric: str, count: int, used: int | None) -> None:
    """A document's first `count` replies vote. pass@k is estimated from the first `used`, or from all that it has."""
    own_results, own_count = task.process_results, task.config.repeats
    reads_replies_itself = bool(task.config.process_results) or (
        type(task).process_results is not ConfigurableTask.process_results
    )
    ks = sorted(k for k in {count, *USUAL_KS, *(2**power for power in range(count.bit_length()))} if k <= count)
    added = [*(f"pass@{k}" for k in ks), f"maj@{count}"]

    def extract(ensemble: FilterEnsemble, replies: list[str], doc: Doc) -> _Answers:
        if len(replies) < count:
            raise TaskError(f"repeats is {count}, and a document has only {len(replies)} replies. Lower it.")
        answers = _Answers(_filtered(ensemble, [reply] * own_count, doc) for reply in replies[:used])
        answers.filter_name, answers.replies = ensemble.name, replies[:used]
        answers.of_the_task = answers[0] if own_count == 1 else _filtered(ensemble, replies[:own_count], doc)
        return answers

    def vote(doc: Doc, answers: _Answers) -> list[int]:
        pairs = list(zip(answers, answers.replies, strict=True))[:count]
        is_unread = reads_replies_itself and all(str(answer).strip() == reply.strip() for answer, reply in pairs)
        votes = [stated_answer(reply) if is_unread else answer for answer, reply in pairs]
        may_be_sentences = is_unread or answers.filter_name == TOLERANT
        return majority(votes, question_of(task, doc) if may_be_sentences else None)

    def process_results(doc: Doc, results: list[_Answers]) -> dict[str, Any]:
        own = own_results(doc, [answers.of_the_task for answers in results])
        # A filter that is added to a task, as `tolerant` is, may report another metric than the task's own do.
        if not (name := metric if metric in own else next(filter(_RIGHT_OR_WRONG.search, own), None)):
            return own
        right = [_is_right(own_results(doc, list(each))[name], name) for each in zip(*results, strict=True)]
        voters = vote(doc, results[0])
        # The winning answer's spellings may get unlike verdicts, as "Paris" and "paris" do. Most of them decide.
        wins = 2 * sum(right[voter] for voter in voters) >= len(voters)
        scores = [*(pass_at_k(len(right), sum(right), k) for k in ks), float(wins)]
        return own | dict(zip(added, scores, strict=True))

    task.set_config("repeats", count)
    filters_of(task)[:] = [build_filter(ensemble.name, partial(extract, ensemble)) for ensemble in filters_of(task)]
    task.process_results = process_results
    task.aggregation = (task.aggregation() | dict.fromkeys(added, mean)).copy
    task.higher_is_better = (task.higher_is_better() | dict.fromkeys(added, True)).copy


def _filtered(ensemble: FilterEnsemble, replies: list[str], doc: Doc) -> Any:
    instance = SimpleNamespace(resps=replies, doc=doc, filtered_resps={})
    ensemble.apply([instance])
    return instance.filtered_resps[ensemble.name]


def _is_right(value: Any, metric: str) -> bool:
    """Part of the credit, as for some of a grid's cells, is no pass."""
    if not 0 <= value <= 1:
        raise TaskError(
            f"pass@k needs a metric from 0 to 1, and a reply's {metric} is {value}. Name another as --primary-metric."
        )
    return bool(value == 1)
