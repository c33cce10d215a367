"""From a config to a task object, with our scoring where it applies."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from lm_eval.api.task import Task
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._index import Entry, Kind

from dllm_runner.errors import UserError
from dllm_runner.options import Options
from dllm_runner.scoring.code.sandbox import Sandbox
from dllm_runner.scoring.code.specs import code_spec
from dllm_runner.scoring.code.task import CodeTask
from dllm_runner.scoring.judged_task import JudgedTask, judge_section
from dllm_runner.scoring.tolerant_maths import add_tolerant_metric
from dllm_runner.tasks.reversal import load_pairs


def build_task(config: dict[str, Any], options: Options, locate_dataset: Callable[[str], str]) -> Task:
    """`config` was read under `stock_code_defused`."""
    plain = {key: value for key, value in config.items() if key not in ("tag", "group", "task_list")}
    if spec := code_spec(config, locate_dataset):
        if not options.allow_code_execution:
            raise UserError("It runs code that the model writes. To allow that, pass --allow-code-execution.")
        return CodeTask(plain, spec, Sandbox(options.sandbox))
    if section := judge_section(config):
        return JudgedTask(plain, section, options)

    if config.get("custom_dataset") is load_pairs and options.reversal_pairs:
        config = config | {"dataset_kwargs": {"pairs": options.reversal_pairs}}
    _check_sentence_splitter(config)
    task = TaskFactory().build(Entry(config["task"], Kind.TASK, None, cfg=config), registry={})
    add_tolerant_metric(task)
    return task


def check_scorer(task: Task) -> None:
    """Refuses a sandbox or a judge that does not work."""
    if isinstance(task, CodeTask | JudgedTask):
        task.check()


def scoring_warnings(name: str, task: Task, options: Options) -> Iterator[str]:
    if isinstance(task, CodeTask):
        if options.sandbox == "subprocess":
            yield "Generated code runs in a plain subprocess, which can reach your files and the network."
        if too_many := [k for k in task.spec.ks if k > task.config.repeats]:
            yield f"{name}: pass@k is left out from k = {min(too_many)}, for lack of that many samples of each problem."
    elif getattr(task, "UNSAFE_CODE", False):
        yield f"{name}: it runs generated code in its own way, outside the sandbox."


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
