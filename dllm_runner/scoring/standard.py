"""The scorer of an ordinary lm-eval task: the task's own filters and metrics, and `tolerant` where that applies."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import langdetect
import numpy as np
from lm_eval.api.filter import FilterEnsemble
from lm_eval.api.task import ConfigurableTask, Task

from dllm_runner.lm_eval_internals import apply_filter, counting_any_sign_in_ifeval, filters_of
from dllm_runner.results.headline import TOLERANT
from dllm_runner.scoring.code.sandbox import Sandbox
from dllm_runner.scoring.protocol import Responses, Score, Scorer, WrittenReply
from dllm_runner.scoring.tolerant import tolerant_pipeline

_SEED = 0


class StandardScorer(Scorer):
    def __init__(self, task: Task, sandbox: Sandbox | None = None) -> None:
        """`sandbox` is where the task's graders run replies. It is never stopped, since aggregations may grade too."""
        self._task, self._sandbox = task, sandbox
        self.scoring_settings = {"sandbox": sandbox.kind} if sandbox else {}
        self.pipelines = {ensemble.name: partial(self._score, ensemble) for ensemble in filters_of(task)}
        if TOLERANT not in self.pipelines and (tolerant := tolerant_pipeline(task)):
            self.pipelines[TOLERANT] = tolerant

    def scoring_warnings(self) -> Iterator[str]:
        if self._sandbox:
            yield from self._sandbox.warnings()
        elif getattr(self._task, "UNSAFE_CODE", False):
            yield f"{self._task.config.task}: it runs generated code in its own way, outside the sandbox."

    def _score(self, ensemble: FilterEnsemble, responses: Responses) -> Score:
        """As in lm-eval, the filter gets each request's responses, and the task's grader gets the filter's outputs."""
        task, doc = self._task, responses.doc
        by_request = [
            [response.conclusion if isinstance(response, WrittenReply) else response for response in repeats]
            for repeats in responses.by_request
        ]
        filtered = apply_filter(ensemble, by_request, doc)
        if not has_own_grader(task):
            # lm-eval decides from the first document whether targets are lists. If a later target is text, it would
            # then accept any one letter of that text.
            target = task.doc_to_target(doc)
            task.multiple_target = len(target) if isinstance(target, list) else 0
        with _fixed_seeds(), counting_any_sign_in_ifeval(task):
            return Score(filtered[0], task.process_results(doc, filtered))


def has_own_grader(task: Task) -> bool:
    """Whether anything other than lm-eval's standard comparison with the target scores the task."""
    is_overridden = type(task).process_results is not ConfigurableTask.process_results
    return isinstance(task, Scorer) or is_overridden or bool(task.config.process_results)


@contextmanager
def _fixed_seeds() -> Iterator[None]:
    """Some graders draw random numbers, as IFEval's does. With one seed, a reply always gets the same score."""
    python_state, numpy_state, language_seed = random.getstate(), np.random.get_state(), langdetect.DetectorFactory.seed
    random.seed(_SEED)
    np.random.seed(_SEED)
    langdetect.DetectorFactory.seed = _SEED
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        langdetect.DetectorFactory.seed = language_seed
