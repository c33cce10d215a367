"""A series of runs, such as a sweep's settings, a training's checkpoints, or an adaptor and its base.

Each point of a series is an ordinary run in a folder of its own, and resumes from that folder's journal. The series
keeps no other record of what is done.
"""

import gc
import json
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dllm_runner import events
from dllm_runner.atomic import replacing
from dllm_runner.engine.model import Model
from dllm_runner.errors import OtherRunError, Stopped, UndecidedFamilyError, UserError
from dllm_runner.families.family import Family
from dllm_runner.lm_eval_internals import quiet_lm_eval
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.loading import Loader
from dllm_runner.models.training import is_from_dllm, read_training_arguments
from dllm_runner.options import SPECS, Options
from dllm_runner.options.declaring import SetBy
from dllm_runner.options.settings import Layer, resolve
from dllm_runner.results import Results, upgrade
from dllm_runner.results.files import RESULTS
from dllm_runner.run.evaluate import Check, run_evaluation
from dllm_runner.run.finish import open_log
from dllm_runner.run.log import RunLog
from dllm_runner.run.model import open_model
from dllm_runner.run.plan import make_plan
from dllm_runner.run.recipe_layers import apply_recipe
from dllm_runner.run.trackers import Trackers

TRACKING_OPTIONS = tuple(name for name, spec in SPECS.items() if spec.section == "Tracking")


@dataclass(frozen=True)
class Point:
    """One run of a series."""

    label: str
    options: Options  # Their `output` is the point's run folder.

    @property
    def folder(self) -> Path:
        return Path(str(self.options.output)).expanduser()


@dataclass(frozen=True, kw_only=True)
class Caller:
    """What the program that starts a series gives to each of its runs."""

    listeners: Sequence[events.Listener] = ()
    cancel: threading.Event = field(default_factory=threading.Event)
    checks: Sequence[Check] = ()
    # Whether a folder that holds answers of other weights or settings is started afresh. If not, its point is left out.
    restarts_changed_runs: bool = False
    # For a sweep: adds to one run's options what only the caller knows of that run's weights.
    add_training: Callable[[Options], Options] = lambda options: options


class Series:
    """Runs points one after another. A subclass adds a summary of their results.

    A point that is refused is left out, and the others still run. The series itself is refused only if no point could
    be run, or under `fail_on_error`.
    """

    shares_wandb_run = False  # Whether all points go to one W&B run, where they draw one line.

    def __init__(self, options: Options, caller: Caller) -> None:
        self.options, self.caller = options, caller
        self.statuses: dict[str, str] = {}  # By label, for the points that have written their results.
        self.failures: dict[str, str] = {}  # By label, why a point was left out.
        self._points_left = 0

    @property
    def status(self) -> str:
        if self.failures or "failed" in self.statuses.values():
            return "failed"
        return "stopped" if self._points_left else "complete"

    def run(self, points: Sequence[Point]) -> dict[str, Any]:
        """Returns the summary, which is written however the series ends."""
        self._points_left, self._loader = len(points), Loader(keep_base=len(points) > 1)
        try:
            with Trackers(self.options) as self._trackers:
                self._run_points(points)
        except Stopped:  # Between two runs.
            if not self.statuses:
                raise
        finally:
            summary = self.write_summary(is_final=True) if self.statuses else None
        if summary is None:
            label, cause = next(iter(self.failures.items()))
            raise UserError(f"Nothing could be scored. {label}: {cause}")
        return summary

    def _run_points(self, points: Sequence[Point]) -> None:
        for number, point in enumerate(points, start=1):
            if number > 1 and point.options.model != points[number - 2].options.model:
                self._free_the_last_model()
            if len(points) > 1:
                self.emit(events.Note(f"Run {number} of {len(points)}: {point.label}"))
            is_new = not (point.folder / RESULTS).exists()
            try:
                if status := self.run_point(point):
                    self.statuses[point.label] = status
            except UserError as error:  # Such as the NaN of a training that diverged.
                if len(points) == 1:
                    raise
                self._leave_out(point, error)
            if self.statuses.get(point.label) == "stopped":
                return
            self._points_left -= 1
            if is_new and self._points_left and self.statuses:
                # A long series shows its first results early, and keeps them if it is killed.
                self.write_summary(is_final=False)

    def _free_the_last_model(self) -> None:
        """Two models may not fit in memory together, and a finished run holds its model in a cycle of references."""
        self._loader = Loader(keep_base=True)
        gc.collect()

    def _leave_out(self, point: Point, error: UserError) -> None:
        if self.options.fail_on_error:
            raise UserError(f"{point.label}: {error}") from error
        remedy = " To discard this run alone, delete its folder." if isinstance(error, OtherRunError) else ""
        self.failures[point.label] = f"{error}{remedy}"
        self.emit(events.Warned(f"{point.label} is left out. {self.failures[point.label]}"))

    def run_point(self, point: Point) -> str | None:
        """Returns the status of the point's run. A subclass returns None for a point that it passes over."""
        try:
            return self._evaluate_and_track(point)
        except OtherRunError:
            if not self.caller.restarts_changed_runs:
                raise
        self.emit(events.Note("The weights or the tasks changed since the saved answers, so this run starts afresh."))
        return self._evaluate_and_track(replace(point, options=replace(point.options, overwrite=True)))

    def _evaluate_and_track(self, point: Point) -> str:
        """Resuming a series passes through its finished points. The trackers must not get their scores twice."""
        if (tracked := _tracked_scores(point)) is not None:
            results = self._evaluate(point.options, track=False)
            if results["status"] == "stopped" or results["results"] == tracked:
                return results["status"]
        if self.shares_wandb_run:
            self._trackers.hold_wandb_run()
        return self._evaluate(point.options, track=True)["status"]

    def _evaluate(self, options: Options, *, track: bool) -> dict[str, Any]:
        listeners, cancel, checks = self.caller.listeners, self.caller.cancel, self.caller.checks
        return run_evaluation(
            options, listeners=listeners, cancel=cancel, checks=checks, loader=self._loader, track=track
        )

    def check(self, point: Point) -> dict[str, str]:
        """Plans a point on one document, and raises what its run would refuse. Returns the tasks that cannot load."""
        log = RunLog([], fail_on_error=point.options.fail_on_error)
        with quiet_lm_eval(log.warn):
            plan = make_plan(replace(point.options, limit=1, max_samples=None), log, self.caller.cancel)
        plan.model.check_weights()
        return log.failures

    def write_summary(self, *, is_final: bool) -> dict[str, Any]:
        """Returns what the points have come to so far. A subclass adds to it, and writes it to its folder."""
        return {"format_version": upgrade.FORMAT_VERSION, "status": self.status, "failures": self.failures}

    def emit(self, event: events.Event) -> None:
        with open_log(self.options, self.caller.listeners) as log:
            log.emit(event)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def _tracked_scores(point: Point) -> dict[str, Any] | None:
    """The scores that an earlier call sent to this point's trackers. None if there are no such scores."""
    trackers = {name: getattr(point.options, name) for name in TRACKING_OPTIONS}
    if point.options.overwrite or not any(value for name, value in trackers.items() if name != "training_step"):
        return None
    try:
        earlier = Results.load(point.folder)
    except UserError:  # There are no results yet, or the run is about to replace damaged ones.
        return None
    has_same_trackers = all(earlier.options.get(name) == value for name, value in trackers.items())
    return earlier.to_json()["results"] if has_same_trackers and earlier.status == "complete" else None


def with_prompts_of(tuned: Options, points: Iterable[Point]) -> list[Point]:
    """Gives each point the prompts of the tuned weights (a chat or plain text, and the template) and their blocks.

    Otherwise the difference between a base and its adaptor would partly come from those settings.
    """
    model = _open(tuned)
    reason = f"the tuned weights get the same prompts ({model.tuning.reason})"
    tuning = replace(model.tuning, reason=reason, chat_template=model.chat_template)
    is_from_first_release = upgrade.has_first_defaults(apply_recipe(tuned).options)
    if model.family and not is_from_first_release:
        tuning = replace(tuning, block_length=model.family.block_length if model.family.block_causal else None)
        points = [replace(point, options=_in_family_of(model.family, point.options)) for point in points]
    return [
        point
        if is_from_first_release and _open(point.options).can_chat  # That release lent only a missing template.
        else replace(point, options=replace(point.options, tuning=tuning))
        for point in points
    ]


def _in_family_of(tuned: Family, options: Options) -> Options:
    """A base that dllm has only converted gets the family and the logit shift that its tuned weights record."""
    if not tuned.converted_from:
        return options
    try:
        base = open_checkpoint(apply_recipe(options).options)
        if base.family.name != tuned.name or any(map(is_from_dllm, map(read_training_arguments, base.sources))):
            return options
    except UndecidedFamilyError:
        pass
    except UserError:  # An autoregressive base is scored as it is, and a broken one is reported when its turn comes.
        return options
    values = {"model_type": tuned.name, "logit_shift": tuned.shift or None}
    return resolve(options, Layer(SetBy.MODEL, values, "the tuned weights were trained that way"))


def _open(options: Options) -> Model:
    return open_model(apply_recipe(options).options)
