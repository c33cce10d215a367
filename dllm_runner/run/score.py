"""Scoring with no model: a run's saved answers again, or replies that were made elsewhere."""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from dllm_runner import events
from dllm_runner.errors import UserError
from dllm_runner.options import SPECS, Options, names_with
from dllm_runner.options.declaring import SetBy, Trait
from dllm_runner.options.recipes.reading import PER_TASK, RUN_WIDE, Publication, Recipe, load_recipe
from dllm_runner.options.settings import Layer, resolve
from dllm_runner.results import Results, Sample, TaskResults, upgrade
from dllm_runner.results.files import RESULTS
from dllm_runner.results.folder import RECIPE, SAVED_VERDICTS, claim_folder
from dllm_runner.results.journal import JOURNAL, START_AFRESH, SavedJournal
from dllm_runner.run import record
from dllm_runner.run.finish import open_log, run_and_finish
from dllm_runner.run.log import RunLog
from dllm_runner.run.plan import Work, failing_alone, review_tasks
from dllm_runner.run.recipe_layers import AppliedRecipe, apply_recipe
from dllm_runner.run.rescoring import Answers, from_replies_file, from_samples
from dllm_runner.run.session import Session
from dllm_runner.tasks.catalog.selection import select
from dllm_runner.tasks.loading import check_task


def score_replies(replies: Path, options: Options, listeners: Iterable[events.Listener] = ()) -> dict[str, Any]:
    """Scores a file of replies to the one task in `options`, and returns results.json as a dict."""
    with open_log(options, listeners) as log:
        selection = select(options.tasks, options.include_path)
        if len(selection.tasks) != 1:
            some = ", ".join(list(selection.tasks)[:3])
            raise UserError(f"A file of replies answers one task, and this names several: {some}. Choose one.")
        (selected,) = selection.tasks.values()
        tasks = []
        answers: Answers = {}
        with failing_alone(selected.task_name, log):
            check_task(selected, options)
            task, answers = from_replies_file(selected, options, replies)
            tasks.append(task)
        about = {"model": {"name": replies.name}, "adaptor": None, "scored_from": str(replies)}
        about["environment"] = record.describe_environment([])
        return _score(Work(apply_recipe(options), replace(selection, groups={}), tasks), answers, about, log)


def score_run(run: Path, given: dict[str, Any], listeners: Iterable[events.Listener] = ()) -> dict[str, Any]:
    """Scores a run's answers again, with the run's own options and those `given`."""
    saved, samples, journal = _read_run(run)
    applied = _apply_saved_recipe(run, saved, given)
    options = replace(applied.options, recipe=None, tasks=applied.names)
    if options.output and Path(options.output).expanduser().resolve() == run.resolve():
        raise UserError(f"{run} is the run to score, which is never written to. Choose another --output.")

    with open_log(options, listeners) as log:
        selection = applied.select()
        tasks = []
        answers: Answers = {}
        for name, selected in selection.tasks.items():
            if name not in samples:
                log.warn(f"{name} has no scored answers in {run}, and is left out. Resume the run to get them.")
                continue
            with failing_alone(name, log):
                check_task(selected, options)
                own = _as_it_ran(applied.options_for(selected), saved.tasks[name])
                task, task_answers = from_samples(selected, own, samples[name], journal)
            if name in log.failures:
                continue
            task.settings = {key: value for key, value in saved.tasks[name].settings.items() if key != "sandbox"}
            primary_metric = given.get("primary_metric") or saved.tasks[name].primary_metric
            task.options = replace(task.options, primary_metric=primary_metric)
            tasks.append(task)
            answers |= task_answers
        if not tasks and not log.failures:
            raise UserError(f"{run} has answers for {', '.join(samples) or 'no task'}. Check the run and --task.")
        about = {
            "model": saved.model,
            "adaptor": saved.adaptor,
            "environment": saved.environment,
            "scored_from": str(run),
        }
        return _score(Work(replace(applied, given=options), selection, tasks), answers, about, log, source=saved)


def _apply_saved_recipe(run: Path, saved: Results, given: dict[str, Any]) -> AppliedRecipe:
    """The run's options come back as a recipe, so that the folder gives no consent. Its paths are absolute."""
    if (run / RECIPE).exists():
        recipe = load_recipe(str(run / RECIPE))
    else:
        values = {name: value for name, value in saved.options.items() if name in (*RUN_WIDE, *PER_TASK)}
        recipe = Recipe(publication=Publication(options=values), defaults_version=saved.defaults_version)
    others = SPECS.keys() - {*names_with(Trait.THIS_CALL), *RUN_WIDE, *PER_TASK, "recipe"}
    inherited = {name: value for name, value in saved.options.items() if name in others}
    return apply_recipe(Options.parse(inherited | given), recipe)


def _as_it_ran(options: Options, saved: TaskResults) -> Options:
    """Adds the settings that the run resolved for a task, with the origins that they had."""
    settings, origins, reasons = saved.settings, saved.origins, saved.reasons
    names = (name for name in settings if name in PER_TASK and name not in ("repeats", "sampler", "sampler_args"))
    options = resolve(options, Layer(SetBy.DEFAULT, {name: settings[name] for name in names}))
    choices = {
        name: choice._replace(set_by=SetBy(origins[name]), reason=reasons.get(name, ""))
        for name, choice in options.choices.items()
        if name in origins and choice.set_by != SetBy.USER
    }
    return replace(options, choices={**options.choices, **choices})


def _read_run(run: Path) -> tuple[Results, dict[str, list[Sample]], Answers]:
    """Its results, its samples by task, and the answers in its journal."""
    if (run / JOURNAL).exists() and not (run / RESULTS).exists():
        raise UserError(f"{run} was killed before it wrote its results. Resume it, with this folder as --output.")
    if not (run / RESULTS).is_file():
        raise UserError(f"{run} is not a whole run folder. For a file of replies, pass --task and --replies.")
    saved, samples = Results.load(run), defaultdict(list)
    upgrade.check_version(saved.format_version, run / RESULTS)  # A run of lm-eval loads, but cannot be scored again.
    for sample in saved.samples():
        samples[sample["task"]].append(sample)
    return saved, samples, {each.label.key: each.answer for each in SavedJournal.read(run / JOURNAL).answers}


def _score(
    work: Work, answers: Answers, about: dict[str, Any], log: RunLog, source: Results | None = None
) -> dict[str, Any]:
    review_tasks(work.tasks, work.options.primary_metric, log)
    with _new_folder(work.options, source) if work.options.output else nullcontext() as folder:
        log.note(f"Scoring {len(answers):,} answers")
        return run_and_finish(Session(work, log, answers), about, folder, source=source)


@contextmanager
def _new_folder(options: Options, source: Results | None) -> Iterator[Path]:
    """Claims the output folder, and copies in the source run's journal (for the replays) and its judge's verdicts."""
    path = Path(str(options.output)).expanduser()
    if not options.overwrite and any((path / name).exists() for name in (JOURNAL, RESULTS)):
        raise UserError(f"{path} holds a run already. {START_AFRESH}")
    with claim_folder(path, overwrite=options.overwrite) as folder:
        for name in (JOURNAL, SAVED_VERDICTS):
            if source and (source.folder / name).exists():
                shutil.copyfile(source.folder / name, folder / name)
        yield folder
