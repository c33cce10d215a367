"""One reply always gets one verdict, also from a grader that draws random numbers, as IFEval's does."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import langdetect
import numpy as np
from lm_eval.api.task import Task

from dllm_runner.patching import patched

_SEED = 0


def make_grader_repeatable(task: Task) -> None:
    """Every document is graded from the same seed, so its verdict depends neither on the run nor on its place in it."""
    grade = task.process_results
    registry = getattr(task.config.process_results, "__globals__", {}).get("instructions_registry")
    checkers = getattr(registry, "INSTRUCTION_DICT", {})  # IFEval's, in any of its forms and copies.
    mended = {name: _counting_any_sign(checker) for name, checker in checkers.items() if "letter_frequency" in name}

    def process_results(doc: Mapping[str, Any], results: Any) -> Any:
        with _seeded(), patched(checkers, **mended):
            return grade(doc, results)

    task.process_results = process_results


@contextmanager
def _seeded() -> Iterator[None]:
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


def _counting_any_sign(checker: Any) -> type:
    """IFEval's checker counts a random letter where the prompt asks for a sign outside a to z, such as # or !."""

    class SignFrequencyChecker(checker):
        def build_description(self, *, letter: str | None = None, **others: Any) -> str:
            self.sign = (letter or "").strip().lower()
            return super().build_description(letter="a" if self.sign else None, **others)

        def check_following(self, value: str) -> bool:
            return super().check_following("a" * value.lower().count(self.sign) if self.sign else value)

    return SignFrequencyChecker
