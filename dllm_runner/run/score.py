"""Scoring with no model: a run's saved answers again, or replies that were made elsewhere."""

import json
import shutil
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from dllm_runner import events
from dllm_runner.answers import Answer
from dllm_runner.errors import UserError, explain
from dllm_runner.journal import JOURNAL, START_AFRESH, check_version, read_journal
from dllm_runner.lm_eval_internals import quiet_lm_eval
from dllm_runner.log import RunLog
from dllm_runner.option_types import Trait
from dllm_runner.options import SPECS, Options, names_with
from dllm_runner.recipes.applying import AppliedRecipe, apply_recipe
from dllm_runner.recipes.reading import PER_TASK, RUN_WIDE
from dllm_runner.recipes.suites import add_summaries
from dllm_runner.recipes.writing import RECIPE
from dllm_runner.report.console import console_listener
from dllm_runner.run import record
from dllm_runner.run.finish import finish_run
from dllm_runner.run.folder import claim_folder
from dllm_runner.run.plan import check_primary_metric
from dllm_runner.run.rescoring import Answers, from_replies_file, from_samples
from dllm_runner.run.session import Session
from dllm_runner.scoring.documents import PreparedTask
from dllm_runner.scoring.judge import SAVED_VERDICTS
from dllm_runner.tasks.catalog.selection import SelectedTask, Selection, select
from dllm_runner.tasks.loading import check_task


def score_replies(replies: Path, options: Options, listeners: Iterable[events.Listener] = ()) -> dict[str, Any]:
    """Scores a file of replies to the one task in `options`, and returns results.json as a dict."""
    with _logging(options, listeners) as log:
        selection = select(options.tasks, options.include_path)
        if len(selection.tasks) != 1:
            some = ", ".join(list(selection.tasks)[:3])
            raise UserError(f"A file of replies answers one task, and this names several: {some}. Choose one.")
        (selected,) = selection.tasks.values()
        with _loading(selected, options):
            task, answers = from_replies_file(selected, options, replies)
        about = {"model": {"name": replies.name}, "adaptor": None, "scored_from": str(replies)}
        about["environment"] = record.describe_environment([])
        return _score([task], answers, replace(selection, groups={}), options, about, log, source=None)


def score_run(run: Path, given: dict[str, Any], listeners: Iterable[events.Listener] = ()) -> dict[str, Any]:
    """Scores a run's answers again, under its own options but for those `given`."""
    saved, samples, journal = _read_run(run)
    applied = _apply_saved_recipe(run, saved, given)
    options = replace(applied.options, recipe=None, tasks=applied.names)
    if options.output and Path(options.output).expanduser().resolve() == run.resolve():
        raise UserError(f"{run} is the run to score, which is never written to. Choose another --output.")

    with _logging(options, listeners) as log:
        selection = select(applied.options.tasks, options.include_path)
        tasks = []
        answers: Answers = {}
        for name, selected in selection.tasks.items():
            if name not in samples:
                log.warn(f"{name} has no scored answers in {run}, and is left out. The run's own command resumes it.")
                continue
            with _loading(selected, options):
                task, task_answers = from_samples(selected, applied.options_for(selected), samples[name], journal)
            task.settings = {key: value for key, value in saved["settings"][name].items() if key != "sandbox"}
            primary_metric = given.get("primary_metric") or saved["primary_metrics"].get(name)
            task.options = replace(task.options, primary_metric=primary_metric)
            tasks.append(task)
            answers |= task_answers
        if not tasks:
            raise UserError(f"{run} has answers for {', '.join(samples) or 'no task'}. Check the run and --task.")
        about = {part: saved[part] for part in ("model", "adaptor", "environment")} | {"scored_from": str(run)}
        return _score(tasks, answers, selection, options, about, log, source=run)


def _apply_saved_recipe(run: Path, saved: dict[str, Any], given: dict[str, Any]) -> AppliedRecipe:
    """The run's own recipe has its paths made absolute, so it serves from any working folder."""
    inherited = {
        name: value
        for name, value in saved["options"].items()
        if name in SPECS.keys() - set(names_with(Trait.THIS_CALL))
    }
    if (run / RECIPE).exists():
        inherited = {name: value for name, value in inherited.items() if name not in (*RUN_WIDE, *PER_TASK)}
        inherited["recipe"] = str(run / RECIPE)
    return apply_recipe(Options.parse(inherited | given))


def _read_run(run: Path) -> tuple[dict[str, Any], dict[str, list[dict[str, Any]]], Answers]:
    """Its results, its samples by task, and the answers in its journal."""
    if (run / JOURNAL).exists() and not (run / "results.json").exists():
        raise UserError(f"{run} was killed before it wrote its results. Run its command again to finish it.")
    samples = defaultdict(list)
    try:
        results = dict(json.loads((run / "results.json").read_bytes()))
        with (run / "samples.jsonl").open("rb") as file:
            for sample in map(json.loads, filter(bytes.strip, file)):
                samples[sample["task"]].append(sample)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{run} is not a whole run folder ({explain(error)}). For a file of replies, pass --task and --replies."
        ) from None
    check_version(results.get("format_version"), run / "results.json")
    lines = read_journal(run / JOURNAL) if (run / JOURNAL).exists() else ()
    return results, dict(samples), {line["key"]: Answer.from_dict(line["answer"]) for line in lines if "answer" in line}


@contextmanager
def _logging(options: Options, listeners: Iterable[events.Listener]) -> Iterator[RunLog]:
    with ExitStack() as stack:
        console = [stack.enter_context(console_listener())] if options.show_progress else []
        log = RunLog([*console, *listeners], fail_on_error=options.fail_on_error)
        stack.enter_context(quiet_lm_eval(log.warn))
        yield log


@contextmanager
def _loading(selected: SelectedTask, options: Options) -> Iterator[None]:
    check_task(selected, options)
    try:
        yield
    except UserError as error:
        raise UserError(f"{selected.task_name}: {error}") from error
    except Exception as error:
        raise UserError(
            f"{selected.task_name} could not be loaded: {explain(error)}\n"
            "Check the task, and the network or --data-dir."
        ) from error


def _score(
    tasks: list[PreparedTask],
    answers: Answers,
    selection: Selection,
    options: Options,
    about: dict[str, Any],
    log: RunLog,
    source: Path | None,
) -> dict[str, Any]:
    def add_suites(results: dict[str, Any], _folder: Path | None) -> None:
        add_summaries(results, options.tasks)
        results["recipe"] = None

    check_primary_metric(options.primary_metric, tasks, log)
    for warning in (warning for task in tasks for warning in task.warnings):
        log.warn(warning)
    with ExitStack() as stack:
        folder = stack.enter_context(_new_folder(options, source)) if options.output else None
        log.note(f"Scoring {len(answers):,} answers")
        session = Session(tasks, answers, None, log.emit, log.fail)
        finish = partial(finish_run, session, selection, options, about, log, folder, extend=add_suites)
        try:
            session.run(_no_model, threading.Event())
        except (Exception, KeyboardInterrupt) as error:
            finish(error)
            raise
        return finish(None)


@contextmanager
def _new_folder(options: Options, source: Path | None) -> Iterator[Path]:
    """With the source's journal, for the report's replays, and its judge's verdicts."""
    path = Path(str(options.output)).expanduser()
    if not options.overwrite and any((path / name).exists() for name in (JOURNAL, "results.json")):
        raise UserError(f"{path} holds a run already. {START_AFRESH}")
    with claim_folder(path, overwrite=options.overwrite) as folder:
        for name in (JOURNAL, SAVED_VERDICTS):
            if source and (source / name).exists():
                shutil.copyfile(source / name, folder / name)
        yield folder


def _no_model() -> NoReturn:
    raise AssertionError("Every answer is known, so no model is opened.")
