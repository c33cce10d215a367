"""A task whose replies are programs. Each reply is run as lm-eval would extract it, and again after sanitising."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
from lm_eval.api.filter import FilterEnsemble
from lm_eval.api.metrics import mean
from lm_eval.api.task import ConfigurableTask

from dllm_runner.lm_eval_internals import apply_filter, filters_of
from dllm_runner.results.headline import SANITIZED
from dllm_runner.scoring.code.problems import USUAL_KS, Problem, pass_at_k
from dllm_runner.scoring.code.sandbox import Outcome, Sandbox, Tests, Verdict
from dllm_runner.scoring.code.statements import essence
from dllm_runner.scoring.protocol import Doc, Responses, Score, Scorer

_MOST_PROGRAMS = 16
_NO_CODE = Outcome(Verdict.ERROR, "the reply does not define the function that the tests call")


@dataclass(frozen=True)
class CodeSpec:
    problem_of: Callable[[Doc], Problem]
    ks: tuple[int, ...] = ()
    builtin_name: str | None = None  # lm-eval's name for pass@1 in this task, if it has another.
    extended: bool = False  # Its problems have EvalPlus's extended tests.
    masks_before_suffix: bool = False  # Infilling: the model sees the suffix after the masks that it fills.


class CodeTask(ConfigurableTask, Scorer):
    def __init__(self, config: dict[str, Any], spec: CodeSpec, sandbox: Sandbox) -> None:
        self.spec, self._sandbox = spec, sandbox
        self._outcomes: dict[tuple[str, Tests], Outcome] = {}
        self._locks: dict[tuple[str, Tests], threading.Lock] = {}
        self.scoring_threads = _parallel_programs()
        self.scoring_settings = {"sandbox": sandbox.kind}

        arguments = config.get("generation_kwargs") or {}
        stops = arguments.get("until", [config.get("fewshot_delimiter", "\n\n")])
        self._stops = [stops] if isinstance(stops, str) else list(stops or ())
        # A stop string such as "\ndef" would cut off a fenced function. Only a newline is kept, which ends a one-line
        # gap.
        until = ["\n"] if "\n" in self._stops else []
        changes: dict[str, Any] = {
            "generation_kwargs": arguments | {"until": until},
            "metric_list": [],
            "unsafe_code": True,
        }
        super().__init__(config=config | changes)
        own_filters = filters_of(self) if config.get("filter_list") else []
        self.pipelines = {ensemble.name: partial(self._score_as_lm_eval, ensemble) for ensemble in own_filters}
        self.pipelines = self.pipelines or {"none": partial(self._score_as_lm_eval, None)}
        self.pipelines[SANITIZED] = self._score_sanitised

    def scoring_warnings(self) -> Iterator[str]:
        yield from self._sandbox.warnings()
        if too_many := [k for k in self.spec.ks if k > self.config.repeats]:
            yield (
                f"{self.config.task}: pass@k is left out from k = {min(too_many)}, "
                "for lack of that many samples of each problem."
            )

    def stop_scoring(self) -> None:
        self._sandbox.stop()

    def construct_requests(self, doc: dict[str, Any], ctx: str, **kwargs: Any) -> Any:
        instance = super().construct_requests(doc, ctx, **kwargs)
        # Built for every task, so that a faulty document is refused before the model loads.
        problem = self.spec.problem_of(doc)
        if self.spec.masks_before_suffix:
            instance.arguments = (ctx, instance.arguments[1] | {"suffix": problem.suffix})
        return instance

    def is_finished(self, reply: str) -> bool:
        """Whether a stop string or a fence follows the reply's `return`.

        An infilling reply is meant to fill its canvas.
        """
        after_return = reply.partition("return")[2]
        return self.spec.masks_before_suffix or any(stop in after_return for stop in (*self._stops, "```"))

    def aggregation(self) -> dict[str, Callable[[list[float]], float]]:
        return dict.fromkeys(self.higher_is_better(), mean)

    def higher_is_better(self) -> dict[str, bool]:
        names = [*filter(None, [self.spec.builtin_name]), *(f"pass@{k}" for k in self._ks)]
        return {name + suffix: True for suffix in self._suites for name in names}

    @property
    def _ks(self) -> list[int]:
        samples = self.config.repeats
        return sorted(k for k in {1, *(self.spec.ks or (*USUAL_KS, samples))} if k <= samples)

    @property
    def _suites(self) -> dict[str, int]:
        """Maps the suffix of a metric's name to the index of the outcome that it counts, in `_judge`'s pair."""
        return {"": 1, "_base": 0} if self.spec.extended else {"": 1}

    def _score_as_lm_eval(self, ensemble: FilterEnsemble | None, responses: Responses) -> Score:
        """Runs what the task's own filter would extract, had decoding ended at the task's stop strings.

        Without a filter, each reply is run as the continuation of the prompt's code.
        """
        problem = self.spec.problem_of(responses.doc)
        stop = re.compile("|".join(map(re.escape, self._stops)) or r"\Z")
        texts = [stop.split(reply.conclusion)[0] for reply in responses.replies]
        if ensemble:
            (filtered,) = apply_filter(ensemble, [texts], responses.doc)
            extracted = [filtered] if isinstance(filtered, str) else filtered
        else:
            extracted = [problem.header + text + (problem.suffix or "") for text in texts]
        programs = [
            reply.text if reply.is_whole_program else program
            for reply, program in zip(responses.replies, extracted, strict=False)
        ]
        outcomes = [self._judge(program, problem) for program in programs]
        return Score(programs, self._pass_rates(outcomes, self.spec.builtin_name or "pass@1"))

    def _score_sanitised(self, responses: Responses) -> Score:
        problem = self.spec.problem_of(responses.doc)
        is_infilling = problem.suffix is not None  # Then the fill cannot be told from the rest of a whole program.
        programs = [
            reply.text if is_infilling and reply.is_whole_program else problem.program_in(reply.conclusion)
            for reply in responses.replies
        ]
        outcomes = [self._judge(program, problem) for program in programs]
        details: dict[str, Any] = {
            "task_id": problem.task_id or responses.doc_id,
            "verdicts": [full.verdict.value for _, full in outcomes],
            "reasons": [full.reason for _, full in outcomes],
        }
        if self.spec.extended:
            details["base_verdicts"] = [base.verdict.value for base, _ in outcomes]
        if any(are_whole := [reply.is_whole_program for reply in responses.replies]):
            details["whole_programs"] = are_whole
        return Score(programs, self._pass_rates(outcomes, "pass@1"), details)

    def _pass_rates(self, outcomes: list[tuple[Outcome, Outcome]], name_at_1: str) -> dict[str, float]:
        rates = {}
        for suffix, which in self._suites.items():
            passed = sum(outcome[which].verdict is Verdict.PASSED for outcome in outcomes)
            for k in (k for k in self._ks if k <= len(outcomes)):
                rates[(name_at_1 if k == 1 else f"pass@{k}") + suffix] = pass_at_k(len(outcomes), passed, k)
        return rates

    def _judge(self, program: str, problem: Problem) -> tuple[Outcome, Outcome]:
        """The outcome on the base tests, and on all the tests."""
        base = self._run_once(program, problem.tests) if program.strip() else _NO_CODE
        if problem.extended_tests and base.verdict is Verdict.PASSED:
            return base, self._run_once(program, problem.extended_tests)
        return base, base

    def _run_once(self, program: str, tests: Tests) -> Outcome:
        key = essence(program), tests
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._outcomes:
                self._outcomes[key] = self._sandbox.run(program, tests)
        return self._outcomes[key]


def _parallel_programs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, _MOST_PROGRAMS, psutil.virtual_memory().total // (Tests.memory_mb * 2**20)))
