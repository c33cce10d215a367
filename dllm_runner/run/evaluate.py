"""Evaluates a model on some tasks, and writes the run folder."""

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from dllm_runner import events
from dllm_runner.engine.replicas.coordinator import coordinated
from dllm_runner.errors import UserError
from dllm_runner.lm_eval_internals import lm_eval_seeds
from dllm_runner.models.live import LIVE_DIGEST, LiveModel
from dllm_runner.models.loading import Loader
from dllm_runner.options import Options
from dllm_runner.results.folder import claim_folder
from dllm_runner.results.journal import JOURNAL, Journal, SavedJournal
from dllm_runner.run import record
from dllm_runner.run.finish import open_log, run_and_finish
from dllm_runner.run.log import RunLog
from dllm_runner.run.model import python_arguments
from dllm_runner.run.plan import Plan, make_plan
from dllm_runner.run.run_recipe import keep_samplers
from dllm_runner.run.session import Session
from dllm_runner.run.trackers import Trackers
from dllm_runner.tasks.tables.in_memory import saved_as_files

Check = Callable[[events.Started], Iterable[str]]


def evaluate(
    model: Any = None,
    tasks: Any = None,
    output: Any = None,
    *,
    tokenizer: Any = None,
    listeners: Iterable[events.Listener] = (),
    cancel: threading.Event | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Evaluate a model, and return results.json as a dict. docs/options.md lists the options.

    `model` is a folder, a Hub id, or a live model with its `tokenizer`. `tasks` has names, files, or tables in
    memory: a DataFrame, a Dataset or a list of rows, or a dict of those by name.

    Without `output`, nothing is written and nothing can be resumed. `listeners` are called with each event of
    `dllm_runner.events`. Setting `cancel` ends the run with the status "stopped", or raises Stopped if it has not
    begun. A task that fails gives the status "failed", or with `fail_on_error` raises TaskError. Bad input raises
    UserError. Under torchrun and its like, the other ranks serve rank 0, and return an empty dict.
    """
    with (
        saved_as_files(tasks, Options(output=output).output) as names,
        python_arguments(model, tokenizer, options | {"tasks": names, "output": output}) as (parsed, live),
    ):
        if not live:
            return run_evaluation(parsed, listeners=listeners, cancel=cancel)
        return evaluate_live(live, parsed, listeners, cancel)


def evaluate_live(
    live: LiveModel, options: Options, listeners: Iterable[events.Listener] = (), cancel: threading.Event | None = None
) -> dict[str, Any]:
    with lm_eval_seeds():  # This puts the trainer's random state back afterwards.
        return _run(options, listeners, cancel, live=live)


def check_live(live: LiveModel, options: Options) -> None:
    """Raises UserError for whatever would fail an evaluation of a live model. It scores and writes nothing."""
    with lm_eval_seeds(), Trackers(options), open_log(replace(options, show_progress=False), []) as log:
        plan = make_plan(options, log, threading.Event(), live)
        for task, cause in log.failures.items():
            raise UserError(f"{task} cannot be loaded. {cause}")
        plan.model.load()  # This compares our forward pass with the model's own.


@coordinated
def run_evaluation(
    options: Options,
    *,
    listeners: Iterable[events.Listener] = (),
    cancel: threading.Event | None = None,
    checks: Iterable[Check] = (),
    loader: Loader | None = None,
    track: bool = True,
) -> dict[str, Any]:
    """`checks` add warnings once the settings are resolved. A `loader` can keep a base model between runs.

    Without `track`, the run sends nothing to the history file, TensorBoard or Weights & Biases.
    """
    return _run(options, listeners, cancel, checks, loader, track=track)


def _run(
    options: Options,
    listeners: Iterable[events.Listener],
    cancel: threading.Event | None,
    checks: Iterable[Check] = (),
    loader: Loader | None = None,
    live: LiveModel | None = None,
    track: bool = True,
) -> dict[str, Any]:
    cancel = cancel or threading.Event()
    with ExitStack() as stack:
        trackers = stack.enter_context(Trackers(options if track else Options()))
        log = stack.enter_context(open_log(options, [*listeners, trackers]))
        if live and options.output and _holds_live_run(Path(options.output).expanduser()):
            options = replace(options, overwrite=True)
        plan = make_plan(options, log, cancel, live, loader)
        plan.model.check_weights()

        folder = journal = None
        if options.output:
            folder = Path(options.output).expanduser()
            stack.enter_context(claim_folder(folder, overwrite=options.overwrite))
            settings = {task.name: task.settings for task in plan.tasks}
            versions = plan.model.algorithm_versions(), plan.options.defaults_version
            journal = Journal(folder / JOURNAL, plan.model.fingerprint(), settings, *versions)
            stack.callback(journal.close)
            _refuse_changed_sampler_files(plan, journal)
            keep_samplers(folder, (task.sampler for task in plan.tasks if task.sampler))
        started = _announce(plan, journal, log)
        for warning in (warning for check in checks for warning in check(started)):
            log.warn(warning)

        session = Session(plan, log, journal.saved if journal else {}, journal)
        trackers.read_samples = session.samples
        about = {
            "model": started.model,
            "adaptor": started.adaptor,
            "environment": record.describe_environment(plan.model.placements, alone=live is not None),
        }
        return run_and_finish(session, about, folder, plan.model.load, cancel)


def _refuse_changed_sampler_files(plan: Plan, journal: Journal) -> None:
    for task in plan.tasks:
        if task.sampler:
            keys = {label.key for document in task.documents for label in document.requests} & journal.saved.keys()
            task.sampler.refuse_changed_files((journal.saved[key].sampler_files for key in keys), journal.path.parent)


def _announce(plan: Plan, journal: Journal | None, log: RunLog) -> events.Started:
    documents = [document for task in plan.tasks for document in task.documents]
    settings, origins, reasons = plan.choices
    started = events.Started(
        model=plan.model.describe(),
        adaptor=plan.model.describe_adaptor(),
        settings=settings,
        documents=len(documents),
        origins=origins,
        reasons=reasons,
    )
    log.emit(started)
    saved = journal.saved if journal else {}
    requests = [item for document in documents for item in document.requests.items()]
    missing = [request for label, request in requests if label.key not in saved]
    if len(missing) < len(requests):
        log.note(f"Resuming: {len(requests) - len(missing):,} of {len(requests):,} answers are in the journal")
    if journal and (outdated := sum(label.key in journal.outdated for label, _ in requests)):
        log.warn(f"{outdated:,} saved answers come from another version of their algorithm, and are computed again.")
    if missing:
        log.note(f"To do: {plan.model.describe_work(missing)}")
    return started


def _holds_live_run(folder: Path) -> bool:
    """Whether the folder holds a live model's run. Such a run cannot be resumed, so the next run replaces it."""
    saved = SavedJournal.read(folder / JOURNAL, first_answer_only=True)
    return str(saved.fingerprint.get("model")).startswith(LIVE_DIGEST)
