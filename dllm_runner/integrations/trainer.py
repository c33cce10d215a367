"""A callback for the transformers Trainer, which scores the model in training at each evaluation."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import distributed
from transformers import TrainerCallback

from dllm_runner.errors import WORDED, TaskError, UserError, explain
from dllm_runner.models.live import LiveModel, borrow
from dllm_runner.options import Options
from dllm_runner.results import Results, TaskResults
from dllm_runner.results.scores import metric_name
from dllm_runner.run.evaluate import check_live, evaluate_live
from dllm_runner.scoring.loss import LOSS
from dllm_runner.tasks.tables.in_memory import saved_as_files

logger = logging.getLogger(__name__)


class EvaluationCallback(TrainerCallback):
    """Adds `eval_TASK`, each task's primary metric, to the Trainer's metrics. `options` are those of `evaluate`.

    With `trainer`, the scores also go to its `report_to`. `tokenizer` defaults to its `processing_class`.
    Under dllm's trainers, the family, the block length and the logit shift come from the training arguments.
    """

    def __init__(self, tasks: Any = None, *, trainer: Any = None, tokenizer: Any = None, **options: Any) -> None:
        self._options = {"show_progress": False, "tasks": tasks, **options}
        with saved_as_files(tasks) as names:  # Parsed here, so that a bad option shows now and not after an epoch.
            self._parsed = Options.parse(self._options | {"tasks": names})
        if not (self._parsed.tasks or self._parsed.recipe):
            raise UserError("EvaluationCallback has nothing to run. Pass tasks or a recipe.")
        if taken := [name for name in ("model", "training_step") if name in options]:
            raise UserError(f"The Trainer supplies {taken[0]}. Leave it out.")
        self._trainer, self._tokenizer = trainer, tokenizer
        self._warned: set[str] = set()

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Refuses a set-up under which every round would fail, before any time is spent on training."""
        if refusal := _from_first_rank(args, state, partial(self._check, args, parts)):
            raise UserError(f"EvaluationCallback cannot run. {refusal}")

    def on_evaluate(self, args: Any, state: Any, control: Any, *, metrics: dict[str, float], **parts: Any) -> None:
        scores, failure = _from_first_rank(args, state, partial(self._evaluate, args, parts, state.global_step))
        metrics |= scores
        if scores and self._trainer:
            self._trainer.log(dict(scores))
        elif scores:
            state.log_history.append(scores | {"epoch": state.epoch, "step": state.global_step})
        if failure and self._parsed.fail_on_error:
            raise TaskError(failure)
        if failure and args.metric_for_best_model:  # A missing metric would stop the Trainer. NaN is never the best.
            metrics.setdefault(f"eval_{args.metric_for_best_model.removeprefix('eval_')}", math.nan)

    @contextmanager
    def _borrow(self, args: Any, parts: dict[str, Any], **more: Any) -> Iterator[tuple[LiveModel, Options]]:
        """The model in training and the options for it. `parts` are what the Trainer passes to every callback."""
        tokenizer = parts.get("processing_class") if self._tokenizer is None else self._tokenizer
        with (
            borrow(parts["model"], tokenizer, args) as live,
            saved_as_files(self._options["tasks"], more["output"] and self._parsed.output) as names,
        ):
            yield live, Options.parse(self._options | more | {"model": live.name, "tasks": names})

    def _check(self, args: Any, parts: dict[str, Any]) -> str | None:
        """Returns the reason that an evaluation would fail, if there is one."""
        try:
            with self._borrow(args, parts, output=None) as (live, options):
                check_live(live, options)
        except Exception as error:  # The other ranks are waiting, and have to hear of any error.
            if not isinstance(error, WORDED):
                logger.exception("The check of the evaluation failed")
            return explain(error)
        return None

    def _evaluate(self, args: Any, parts: dict[str, Any], step: int) -> tuple[dict[str, float], str | None]:
        """Returns the scores, and a message if something failed."""
        output = self._parsed.output and Path(self._parsed.output) / f"step-{step}"
        failed = f"The evaluation at step {step} failed"
        try:
            with self._borrow(args, parts, output=output, training_step=step) as (live, options):
                results = evaluate_live(live, options)
        except Exception as error:
            logger.error("%s: %s", failed, explain(error), exc_info=not isinstance(error, WORDED))
            return {}, f"{failed}: {explain(error)}"
        if results["status"] == "stopped":  # The run caught a Ctrl-C that was meant for the training too.
            raise KeyboardInterrupt
        for warning in results["warnings"]:
            if warning not in self._warned:
                self._warned.add(warning)
                logger.warning(warning)
        scores = _primary_scores(results)
        logger.info("At step %d: %s", step, scores)
        if not results["failures"]:
            return scores, None
        causes = "; ".join(f"{task}: {cause}" for task, cause in results["failures"].items())
        logger.error("%s: %s", failed, causes)
        return scores, f"{failed}: {causes}"


def _from_first_rank(args: Any, state: Any, work: Callable[[], Any]) -> Any:
    """Rank 0 does the work, and every rank gets the result, so that all choose one best model and stop together."""
    outcome = [work() if state.is_world_process_zero else None]
    if args.world_size > 1:
        distributed.broadcast_object_list(outcome)
    return outcome[0]


def _primary_scores(results: dict[str, Any]) -> dict[str, float]:
    finished = (task for task in Results.from_json(results).headline_tasks if task.finished)
    return {_metric_name(task): task.headline.value for task in finished if task.headline.value is not None}


def _metric_name(task: TaskResults) -> str:
    """The Trainer takes lower for better only if the name of `metric_for_best_model` ends in "loss"."""
    is_loss = metric_name(task.headline.metric) == LOSS
    return f"eval_{task.name.removesuffix('_loss')}_loss" if is_loss else f"eval_{task.name}"
