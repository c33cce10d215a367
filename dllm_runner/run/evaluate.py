"""The main verb: a model and some tasks in, a run folder out."""

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from dllm_runner import events
from dllm_runner.engine.engine import Runner
from dllm_runner.engine.team import led_by_first_rank, open_runner
from dllm_runner.harness.session import Session
from dllm_runner.harness.surroundings import quiet_harness
from dllm_runner.harness.task_errors import locate_error
from dllm_runner.journal import JOURNAL, Journal
from dllm_runner.models.loading import Loader, check_weights
from dllm_runner.options import Options
from dllm_runner.report.console import console_listener
from dllm_runner.run import record
from dllm_runner.run.conclusion import conclude_run
from dllm_runner.run.folder import claim_folder
from dllm_runner.run.log import RunLog
from dllm_runner.run.plan import Plan, make_plan
from dllm_runner.run.reproduction import conclude_recipe

Check = Callable[[events.Started], Iterable[str]]


def evaluate(
    model: Any = None,
    tasks: Any = None,
    output: Any = None,
    *,
    listeners: Iterable[events.Listener] = (),
    cancel: threading.Event | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Evaluate a model, and return results.json as a dict. docs/options.md lists the options.

    Without `output`, nothing is written and nothing can be resumed. `listeners` are called with each event of
    `dllm_runner.events`. Setting `cancel` ends the run with the status "stopped", or raises Stopped if it has not
    begun. A task that fails gives the status "failed", or with `fail_on_error` raises TaskError. Bad input raises
    UserError. Under torchrun and its like, ranks other than 0 serve that one, and return an empty dict.
    """
    parsed = Options.parse({"model": model, "tasks": tasks, "output": output, **options})
    return run_evaluation(parsed, listeners=listeners, cancel=cancel)


@led_by_first_rank
def run_evaluation(
    options: Options,
    *,
    listeners: Iterable[events.Listener] = (),
    cancel: threading.Event | None = None,
    checks: Iterable[Check] = (),
    loader: Loader | None = None,
) -> dict[str, Any]:
    """`checks` add warnings once the settings are resolved. A `loader` can keep a base model between runs."""
    cancel = cancel or threading.Event()
    with ExitStack() as stack:
        console = [stack.enter_context(console_listener())] if options.show_progress else []
        log = RunLog([*console, *listeners], fail_on_error=options.fail_on_error)
        stack.enter_context(quiet_harness(log.warn))
        plan = make_plan(options, log, cancel)
        log.note(f"Checking the weights of {plan.checkpoint.source.name}")
        check_weights(plan.checkpoint)

        folder = journal = None
        if options.output:
            folder = stack.enter_context(claim_folder(Path(options.output).expanduser(), overwrite=options.overwrite))
            settings = {task.name: task.settings for task in plan.tasks}
            journal = Journal(folder / JOURNAL, record.fingerprint(plan.checkpoint, plan.placements[0]), settings)
            stack.callback(journal.close)
        started = _announce(plan, journal, log)
        for warning in (warning for check in checks for warning in check(started)):
            log.warn(warning)

        session = Session(plan.tasks, journal.saved if journal else {}, journal, log.emit, partial(_fail, plan, log))
        about = {
            "model": started.model,
            "adaptor": started.adaptor,
            "environment": record.describe_environment(plan.placements),
        }
        extend = partial(conclude_recipe, plan)
        conclude = partial(conclude_run, session, plan.selection, options, about, log, folder, extend=extend)
        try:
            session.run(partial(_open_runner, plan, loader or Loader(), log), cancel)
        except (Exception, KeyboardInterrupt) as error:
            conclude(error)  # What was finished is written first.
            raise
        return conclude(None)


def _fail(plan: Plan, log: RunLog, task_name: str, error: Exception) -> None:
    log.fail(task_name, locate_error(plan.selection.leaves[task_name], error))


def _announce(plan: Plan, journal: Journal | None, log: RunLog) -> events.Started:
    documents = [document for task in plan.tasks for document in task.documents]
    started = events.Started(
        model=record.describe_model(plan.checkpoint, plan.placements[0]),
        adaptor=record.describe_adaptor(plan.checkpoint),
        settings={task.name: task.reported_settings for task in plan.tasks},
        documents=len(documents),
    )
    log.emit(started)
    saved = journal.saved if journal else {}
    requests = [item for document in documents for item in document.requests.items()]
    missing = [request for label, request in requests if label.key not in saved]
    if len(missing) < len(requests):
        log.note(f"Resuming: {len(requests) - len(missing):,} of {len(requests):,} answers are in the journal")
    if missing:
        passes = sum(request.most_passes for request in missing)
        log.note(f"To do: {len(missing):,} requests, in {passes:,} forward passes or fewer")
    return started


def _open_runner(plan: Plan, loader: Loader, log: RunLog) -> Runner:
    log.note(f"Loading the weights on {', '.join(map(str, plan.placements))}")
    return open_runner(plan.checkpoint, plan.options, plan.placements, loader)
