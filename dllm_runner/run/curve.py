"""A curve: a run for the base and for each checkpoint of one training, and their scores against the step."""

import json
import re
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

import dllm_runner
from dllm_runner import events, upgrade
from dllm_runner.analysis.checkpoints import checkpoint_curve
from dllm_runner.analysis.runs import read_run
from dllm_runner.atomic import replacing
from dllm_runner.distributed.coordinator import coordinated
from dllm_runner.errors import Stopped, UserError, explain
from dllm_runner.journal import JOURNAL, read_journal
from dllm_runner.lm_eval_internals import quiet_lm_eval
from dllm_runner.log import RunLog
from dllm_runner.models.loading import Loader
from dllm_runner.option_types import Trait
from dllm_runner.options import SPECS, Options, names_with
from dllm_runner.report.curve_views import write_curve_page
from dllm_runner.run.curve_checkpoints import Stage, find_stages
from dllm_runner.run.evaluate import Check, run_evaluation
from dllm_runner.run.finish import open_log
from dllm_runner.run.plan import Plan, make_plan, resuming
from dllm_runner.run.series import with_prompts_of
from dllm_runner.run.trackers import Trackers
from dllm_runner.scoring.scorer import as_json

FORMAT_VERSION = 1
SUMMARY, PAGE = "curve.json", "curve.html"

Finished = dict[int, dict[str, Any]]  # By step: its run's `folder`, and digests of its `work` and its `inputs`.


@coordinated
def curve(
    training: Path,
    options: Options,
    *,
    plots: str | None = None,
    listeners: Iterable[events.Listener] = (),
    cancel: threading.Event | None = None,
    checks: Sequence[Check] = (),
) -> dict[str, Any]:
    """Returns curve.json as a dict. `training` is the trainer's output folder. Listeners hear every run in turn."""
    if not options.output:
        raise UserError("A curve needs a folder for its runs. Pass --output.")
    training, folder, listeners = training.expanduser(), Path(options.output).expanduser(), list(listeners)
    if folder.resolve() == training.resolve():
        raise UserError(f"{folder} holds the checkpoints, which are never written to. Choose another --output.")
    cancel = cancel or threading.Event()
    options = resuming(options, *folder.glob("*/"))
    failures: dict[str, str] = {}
    with open_log(options, listeners) as log:
        earlier = {} if options.overwrite else _read_finished(folder, training)
        stages = find_stages(training, options, log)
        log.note(f"Checking the weights of {len(stages)} steps")
        inputs = _check_all(stages, failures, log)
        usable = [stage for stage in stages if stage.step in inputs]
        alike = with_prompts_of(usable[-1].options, [stage.options for stage in usable[:-1]])
        usable = [*(replace(stage, options=own) for stage, own in zip(usable, alike, strict=False)), usable[-1]]
        work, settings, plan = _describe_work(usable[-1].options, cancel)
        for step, run in earlier.items():
            earlier[step] = upgrade.curve_point(run, read_run(folder / run["folder"]).results, work, settings)
        wanted = {stage.step: {"folder": stage.name, "work": work, "inputs": inputs[stage.step]} for stage in usable}
        # A trainer deletes its older checkpoints, and their scores stay on the curve.
        finished = {step: run for step, run in earlier.items() if run["work"] == work and wanted.get(step, run) == run}
        for run in finished.values():
            _refuse_changed_sampler_files(plan, folder / run["folder"])
        if dropped := [run["folder"] for step, run in earlier.items() if step not in finished.keys() | wanted.keys()]:
            log.warn(f"Left out: {', '.join(dropped)}. Their weights are gone, and their runs had other settings.")
        new = [stage for stage in usable if stage.step not in finished]
        if finished:
            log.note(f"{len(finished)} steps are scored already, and {len(new)} are to do")

    runs = {step: folder / run["folder"] for step, run in finished.items()}
    loader, left = Loader(keep_base=any(stage.options.adaptor for stage in new)), len(new)

    def write_summary() -> dict[str, Any]:
        summary = checkpoint_curve(runs)
        statuses = {run["status"] for run in summary["runs"]}
        status = "failed" if failures or "failed" in statuses else "stopped" if left else "complete"
        summary = {"format_version": FORMAT_VERSION, "status": status, "training": str(training.resolve()), **summary}
        summary |= {"failures": failures, "finished": [{"step": step, **finished[step]} for step in sorted(finished)]}
        with replacing(folder / SUMMARY) as file:
            file.write(json.dumps(summary, indent=2, ensure_ascii=False) + "\n")
        write_curve_page(summary, folder / PAGE, plots)
        return summary

    with Trackers(options) as trackers:
        if new:
            trackers.hold_wandb_run()
        for number, stage in enumerate(new, start=1):
            with open_log(options, listeners) as log:
                log.note(f"Step {stage.step:,} ({number} of {len(new)}): {stage.name}")
            own = replace(stage.options, output=str(folder / stage.name))
            try:
                status = run_evaluation(own, listeners=listeners, cancel=cancel, checks=checks, loader=loader)["status"]
            except Stopped:
                status = "stopped"
            except UserError as error:  # Such as the NaN of a training that diverged.
                with open_log(options, listeners) as log:
                    _leave_out(stage, error, failures, log)
                status = "refused"
            if status == "stopped":
                break
            left -= 1
            if status != "refused":
                runs[stage.step] = folder / stage.name
                finished |= {stage.step: wanted[stage.step]} if status == "complete" else {}
                if left:  # So that a killed job keeps its curve, and a long one shows it early.
                    write_summary()
    if not runs:
        raise Stopped if left else UserError(f"No step could be scored. {new[0].name}: {failures[new[0].name]}")
    return write_summary()


def _check_all(stages: list[Stage], failures: dict[str, str], log: RunLog) -> dict[int, str]:
    """By usable step, a digest of its files and of the trackers that are to hear of it."""
    inputs, errors = {}, []
    for stage in stages:
        trackers = [getattr(stage.options, name) for name, spec in SPECS.items() if spec.section == "Tracking"]
        try:
            inputs[stage.step] = _digest([stage.check(), trackers])
        except UserError as error:
            errors.append((stage, error))
    if not inputs.keys() - {0} and errors:
        raise errors[0][1]
    for stage, cause in errors:
        _leave_out(stage, cause, failures, log)
    return inputs


def _leave_out(stage: Stage, error: UserError, failures: dict[str, str], log: RunLog) -> None:
    if stage.options.fail_on_error:
        raise UserError(f"{stage.name}: {error}") from error
    failures[stage.name] = str(error)
    log.warn(f"{stage.name} is left out. {error}")


def _describe_work(options: Options, cancel: threading.Event) -> tuple[str, dict[str, Any], Plan]:
    """A digest of all that decides a score apart from the weights, the settings by task, and their plan.

    Making them finds any mistake in the settings or the tasks.
    """
    log = RunLog([], fail_on_error=options.fail_on_error)
    with quiet_lm_eval(log.warn):
        plan = make_plan(options, log, cancel)
    ignored = names_with(Trait.NEUTRAL | Trait.CHECKPOINT)
    tasks = [
        [
            {name: value for name, value in task.options.given().items() if name not in ignored},
            re.sub(r" at 0x\w+", "", str(task.task.dump_config())),  # It has the source of the task's functions.
            _digest([[[label.key for label in doc.requests], doc.instances[0].doc] for doc in task.documents]),
        ]
        for task in plan.tasks
    ]
    digest = _digest([dllm_runner.__version__, [*plan.selection.tasks], [*plan.selection.groups], tasks])
    return digest, as_json({task.name: task.reported_settings for task in plan.tasks}), plan


def _refuse_changed_sampler_files(plan: Plan, run: Path) -> None:
    """The digest of the work lacks the files that a sampler reads only as it decodes. Its answers name them."""
    for task in plan.tasks:
        if task.sampler and task.sampler.digest and (run / JOURNAL).is_file():
            lines = (line for line in read_journal(run / JOURNAL) if "answer" in line and line["task"] == task.name)
            task.sampler.refuse_changed_files((line["answer"].get("sampler_files") for line in lines), run)


def _digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(as_json(value)).encode())


def _read_finished(folder: Path, training: Path) -> Finished:
    """What an earlier call finished for this training, as far as its runs are still there."""
    if not (folder / SUMMARY).exists():
        return {}
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        finished = {run.pop("step"): run for run in summary["finished"]}
        if summary["training"] != str(training.resolve()):  # Each run's journal tells if the weights only moved.
            return {}
        return {step: run for step, run in finished.items() if (folder / run["folder"] / "results.json").is_file()}
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot read {folder / SUMMARY} as a curve ({explain(error)}). Move it away, and its runs resume."
        ) from error
