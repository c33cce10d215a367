"""The process-wide state that lm-eval reads and writes, set for the length of a call and then put back."""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import datasets
import numpy as np
import torch
from lm_eval import defaults

# Advice for task authors and for users of lm-eval's own flags. It says nothing about the scores.
_NOISE = ("Custom kwargs can be passed", "is defined, but", "using preconfigured rule", "using test_docs as fewshot")


@contextmanager
def stock_seeds() -> Iterator[None]:
    """Some tasks shuffle their choices with the global generators, so a prompt would depend on the tasks before it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(defaults.DEFAULT_RANDOM_SEED)
            np.random.seed(defaults.DEFAULT_OTHER_SEED)
            torch.default_generator.manual_seed(defaults.DEFAULT_OTHER_SEED)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def quiet_harness(warn: Callable[[str], None]) -> Iterator[None]:
    """No progress bars or usage pings from lm-eval and datasets; lm-eval's warnings go to `warn`."""

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            message = record.getMessage().splitlines()[0]
            if not any(noise in message for noise in _NOISE):
                warn(f"lm-eval: {message}")

    logger = logging.getLogger("lm_eval")
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(logger, handlers=[Forward(logging.WARNING)], propagate=False))
        stack.enter_context(mock.patch("lm_eval.api.task.tqdm", lambda items, **_: items))
        stack.enter_context(mock.patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False))
        if datasets.is_progress_bar_enabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        yield
