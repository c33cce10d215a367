"""Builds a task object from its config, and gives it the scorer for its kind of task."""

from typing import Any

from lm_eval.api.task import Task

from dllm_runner.lm_eval_internals import Entry, Kind, TaskFactory
from dllm_runner.options import Options
from dllm_runner.scoring.code.graders import confined
from dllm_runner.scoring.code.specs import code_task
from dllm_runner.scoring.judged_task import judged_task
from dllm_runner.scoring.loss import loss_task
from dllm_runner.scoring.standard import StandardScorer
from dllm_runner.tasks.papers.task import paper_task
from dllm_runner.tasks.reversal import load_pairs

# Each returns a task that is a `Scorer`, or None for a config that is not of its kind.
_SCORERS = (code_task, judged_task, loss_task, paper_task)


def build_task(config: dict[str, Any], options: Options) -> Task:
    """`config` must have been read under `builtin_code_defused`."""
    config = {key: value for key, value in config.items() if key not in ("tag", "group", "task_list")}
    for build in _SCORERS:
        if task := build(config, options):
            return task

    if config.get("custom_dataset") is load_pairs and options.reversal_pairs:
        config = config | {"dataset_kwargs": {"pairs": options.reversal_pairs}}
    config, sandbox = confined(config, options.sandbox, consent=options.allow_code_execution)
    task = TaskFactory().build(Entry(config["task"], Kind.TASK, None, cfg=config), registry={})
    task.dllm_scorer = StandardScorer(task, None if "class" in config else sandbox)  # A class may ignore its config.
    return task
