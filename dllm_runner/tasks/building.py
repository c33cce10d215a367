"""From a config to a task object, with our scoring where it applies."""

import sys
from typing import Any

from lm_eval.api.task import Task

from dllm_runner.errors import UserError
from dllm_runner.lm_eval_internals import Entry, Kind, TaskFactory
from dllm_runner.options import Options
from dllm_runner.scoring.code.specs import code_task
from dllm_runner.scoring.judged_task import judged_task
from dllm_runner.scoring.tolerant_maths import add_tolerant_metric
from dllm_runner.tasks.reversal import load_pairs

# Each returns a task that is a `Scorer`, or None for a config that is not of its kind.
_SCORERS = (code_task, judged_task)


def build_task(config: dict[str, Any], options: Options) -> Task:
    """`config` was read under `builtin_code_defused`."""
    plain = {key: value for key, value in config.items() if key not in ("tag", "group", "task_list")}
    for build in _SCORERS:
        if task := build(plain, options):
            return task

    if config.get("custom_dataset") is load_pairs and options.reversal_pairs:
        config = config | {"dataset_kwargs": {"pairs": options.reversal_pairs}}
    _check_sentence_splitter(config)
    task = TaskFactory().build(Entry(config["task"], Kind.TASK, None, cfg=config), registry={})
    add_tolerant_metric(task)
    return task


def _check_sentence_splitter(config: dict[str, Any]) -> None:
    """IFEval tries to download NLTK's data on import, and when that fails, goes on until it scores a reply."""
    if not getattr(config.get("process_results"), "__module__", "").endswith("ifeval.utils"):
        return
    import nltk

    try:
        nltk.data.find("tokenizers/punkt_tab")
    except LookupError:
        raise UserError(
            f"It needs NLTK's punkt_tab, which could not be downloaded. Run `{sys.executable} -m nltk.downloader "
            "punkt_tab`, or copy a folder that has it from another machine and name that in NLTK_DATA."
        ) from None
