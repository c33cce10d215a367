"""Scores several replies to each document, and adds pass@k and a majority vote."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lm_eval.api.metrics import mean
from lm_eval.api.task import Task

from dllm_runner.errors import TaskError, UserError
from dllm_runner.lm_eval_internals import declare_shares
from dllm_runner.options import Options
from dllm_runner.results.headline import TOLERANT
from dllm_runner.scoring.code.problems import USUAL_KS, pass_at_k
from dllm_runner.scoring.code.task import CodeTask
from dllm_runner.scoring.judged_task import JudgedTask
from dllm_runner.scoring.protocol import Pipeline, Responses, Score, scorer_of
from dllm_runner.scoring.standard import has_own_grader
from dllm_runner.scoring.tolerant import question_of
from dllm_runner.scoring.voting import majority, stated_answer
from dllm_runner.wording import flag

_RIGHT_OR_WRONG = re.compile(r"acc|match|correct|solved|math_verify|^em$")


def add_repeats(task: Task, options: Options, warn: Callable[[str], None]) -> None:
    """Applies the option `repeats`. Each pipeline gains pass@k and maj@N, and its own metrics keep their values."""
    if not (count := options.repeats) or task.OUTPUT_TYPE != "generate_until":
        return
    own_count, name = task.config.repeats, task.config.task
    if isinstance(task, CodeTask | JudgedTask):  # These two already score every reply.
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
            f"If one is a mean of 1 for right and 0 for wrong, name it with {flag('primary_metric')}."
        )


def score_every_sample(task: Task, counts: Sequence[int], options: Options, warn: Callable[[str], None]) -> None:
    """Like `add_repeats`, for replies that exist already. `counts` has the number of replies to each document."""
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
    """The metric that says whether a reply is right: the `wanted` one if it is a mean, else one known by its name."""
    higher_is_better = task.higher_is_better()
    means = [name for name, how in task.aggregation().items() if how is mean and higher_is_better.get(name)]
    wanted = (wanted or "").partition(",")[0]
    return wanted if wanted in means else next(filter(_RIGHT_OR_WRONG.search, means), None)


def _score_each_reply(task: Task, metric: str, count: int, used: int | None) -> None:
    repeated, pipelines = _RepeatedScoring(task, metric, count, used), scorer_of(task).pipelines
    pipelines.update({name: partial(repeated.score, name, pipeline) for name, pipeline in pipelines.items()})
    task.set_config("repeats", count)
    declare_shares(task, repeated.added_metrics)


class _RepeatedScoring:
    """Runs a pipeline on each reply alone, and adds pass@k and maj@N to the pipeline's own metrics.

    A document's first `count` replies vote. pass@k is estimated from the first `used` replies, or from all if None.
    """

    def __init__(self, task: Task, metric: str, count: int, used: int | None) -> None:
        self._task, self._metric, self._count, self._used = task, metric, count, used
        self._own_count = task.config.repeats  # How many replies the task's own filters expect.
        powers_of_two = (2**power for power in range(count.bit_length()))
        self._ks = sorted(k for k in {count, *USUAL_KS, *powers_of_two} if k <= count)
        self.added_metrics = [*(f"pass@{k}" for k in self._ks), f"maj@{count}"]

    def score(self, name: str, pipeline: Pipeline, responses: Responses) -> Score:
        if (available := len(responses.replies)) < self._count:
            raise TaskError(f"repeats is {self._count}, and a document has only {available} replies. Lower it.")
        scores = [pipeline(responses.select([repeat] * self._own_count)) for repeat in range(available)[: self._used]]
        own = (scores[0] if self._own_count == 1 else pipeline(responses.select(range(self._own_count)))).metrics
        answers = [score.extracted for score in scores]
        # A task's pipelines may report different metrics, as those of d1's Sudoku do.
        if not (metric := self._metric if self._metric in own else next(filter(_RIGHT_OR_WRONG.search, own), None)):
            return Score(answers, own)
        right = [_is_right(score.metrics[metric], metric) for score in scores]
        voters = self._winning_voters(name, answers[: self._count], responses)
        # Spellings of the winning answer may be graded differently, as "Paris" and "paris" are. Their majority decides.
        wins = 2 * sum(right[voter] for voter in voters) >= len(voters)
        added = [*(pass_at_k(len(right), sum(right), k) for k in self._ks), float(wins)]
        return Score(answers, {**own, **dict(zip(self.added_metrics, added, strict=True))})

    def _winning_voters(self, name: str, answers: list[Any], responses: Responses) -> list[int]:
        # A grader may find the answer by itself, so that the pipeline extracts nothing but the whole reply.
        are_whole_replies = has_own_grader(self._task) and all(
            str(answer).strip() in (reply.conclusion.strip(), reply.text.strip())
            for answer, reply in zip(answers, responses.replies, strict=False)
        )
        votes = [stated_answer(str(answer)) for answer in answers] if are_whole_replies else answers
        may_be_sentences = are_whole_replies or name == TOLERANT
        return majority(votes, question_of(self._task, responses.doc) if may_be_sentences else None)


def _is_right(value: Any, metric: str) -> bool:
    """Only full credit is a pass. Partial credit, as for some of a Sudoku's cells, is not."""
    if not 0 <= value <= 1:
        raise TaskError(
            f"pass@k needs a metric from 0 to 1, and a reply's {metric} is {value}. "
            f"Name another as {flag('primary_metric')}."
        )
    return bool(value == 1)
