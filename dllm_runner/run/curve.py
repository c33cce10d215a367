"""A curve: a run for the base and for each checkpoint of one training, and their scores against the step.

A trainer deletes its older checkpoints. Their run folders remain, and they are scored from the answers saved there.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from dllm_runner import events
from dllm_runner.engine.replicas.coordinator import coordinated
from dllm_runner.errors import OtherRunError, UserError
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.loading import check_weights
from dllm_runner.models.sources import EXPORT_FOLDERS, locate
from dllm_runner.models.trainer_folder import checkpoints_parent, numbered_folders, weights_folder
from dllm_runner.options import Options
from dllm_runner.report.checkpoints import checkpoint_curve
from dllm_runner.report.curve_views import write_curve_page
from dllm_runner.results import Results
from dllm_runner.results.answers import Answer
from dllm_runner.results.files import RESULTS
from dllm_runner.results.folder import claim_folder
from dllm_runner.results.journal import JOURNAL, SavedJournal
from dllm_runner.run.finish import open_log, run_and_finish
from dllm_runner.run.plan import Plan, make_plan, resuming
from dllm_runner.run.series import Caller, Point, Series, with_prompts_of, write_json
from dllm_runner.run.session import Session
from dllm_runner.run.training import (
    LOSS,
    base_options,
    checkpoint_options,
    find_checkpoints,
    is_adaptor,
    training_facts,
)
from dllm_runner.wording import flag

SUMMARY, PAGE = "curve.json", "curve.html"
BASE = "base"
# A file in each step's run folder. It has the step's `training_facts`, or says that a new training has replaced it.
_TRAINING_RECORD = "training.json"


@coordinated
def curve(
    training: Path, options: Options, *, plots: str | None = None, caller: Caller | None = None
) -> dict[str, Any]:
    """Returns curve.json as a dict.

    `training` is the trainer's output folder. `plots` is a format in which the plots are saved beside the page.
    """
    if not options.output:
        raise UserError("A curve needs a folder for its runs. Pass --output.")
    if options.adaptor or options.training_step is not None:
        raise UserError(
            "A curve takes each adaptor and its step from the folder. "
            f"Leave out {flag('adaptor')} and {flag('training_step')}."
        )
    training, folder = training.expanduser(), Path(options.output).expanduser()
    if folder.resolve() == training.resolve():
        raise UserError(f"{folder} holds the checkpoints, which are never written to. Choose another --output.")
    series = _Curve(resuming(options, *folder.glob("*/")), caller or Caller(), checkpoints_parent(training), plots)
    return series.run(series.points)


class _Curve(Series):
    shares_wandb_run = True

    def __init__(self, options: Options, caller: Caller, training: Path, plots: str | None) -> None:
        super().__init__(options, caller)
        self._training, self._folder, self._plots = training, Path(str(options.output)).expanduser(), plots
        self._dropped: dict[str, str] = {}  # By label, why a deleted checkpoint is not on the curve.
        checkpoints, scored = find_checkpoints(training, self.emit), self._scored_steps()
        self._checkpoints = checkpoints
        deleted = {step: training / run.name for step, run in scored.items() if step not in checkpoints}
        points = self._make_points(checkpoints, {} if options.overwrite else deleted, scored)

        loadable = self._loadable([point for point in points if _step(point) in checkpoints])
        self._latest = loadable[-1]
        self._latest_facts = self._facts_of(checkpoints[_step(self._latest)])
        self.check(self._latest)
        # Deleted checkpoints are scored on the latest one's prompts in any case, and broken ones are never run.
        earlier = [point for point in points if point.label == BASE or point in loadable[:-1]]
        prompted = {point.label: point for point in with_prompts_of(self._latest.options, earlier)}
        self.points = [prompted.get(point.label, point) for point in points]

        if options.overwrite:
            for step in deleted:
                with claim_folder(scored[step], overwrite=True):  # That discards the run.
                    pass
        elif scored:
            self._mark_replaced_training(loadable, scored)

    def _make_points(
        self, checkpoints: dict[int, Path], deleted: dict[int, Path], scored: dict[int, Path]
    ) -> list[Point]:
        adaptors = list(filter(is_adaptor, map(weights_folder, checkpoints.values())))
        base = base_options(self.options, adaptors)
        steps = {
            step: (path.name, checkpoint_options(weights_folder(path), self.options, base if adaptors else None))
            for step, path in (deleted | checkpoints).items()
        }
        if base:
            steps.setdefault(0, (BASE, base))
        else:
            self._warn(
                "Whole checkpoints do not record their base, so the curve has no step 0. "
                f"To add the base, name it as {flag('model')}."
            )
        points = []
        for step, (label, options) in sorted(steps.items()):
            # Named by step alone, so that a run is found again when the trainer has renamed or deleted its checkpoint.
            folder = scored.get(step) or self._folder / (BASE if label == BASE else f"checkpoint-{step}")
            points.append(Point(label, replace(options, training_step=step, output=str(folder))))
        return points

    def _loadable(self, points: list[Point]) -> list[Point]:
        """The points whose weights are whole. The others are refused again, and reported, when their turn comes."""
        self.emit(events.Note(f"Checking the weights of {len(points)} checkpoints"))
        loadable, errors = [], []
        for point in points:
            try:
                check_weights(open_checkpoint(point.options))
                loadable.append(point)
            except UserError as error:
                errors.append(error)
        if not loadable:
            raise errors[0]
        return loadable

    def _scored_steps(self) -> dict[int, Path]:
        return {step: run for step, run in numbered_folders(self._folder).items() if (run / RESULTS).is_file()}

    def _mark_replaced_training(self, loadable: list[Point], scored: dict[int, Path]) -> None:
        """Notices that a new training has begun in the same folder, and notes that in the run folders of the old one.

        One training only ever adds later steps. So a new one has begun if a scored step now has other weights, or if
        a checkpoint has appeared before the last scored step. The note is needed because both signs disappear
        as the new training goes on.
        """
        runs = {step: _weights_of(run) for step, run in scored.items() if not _training_record(run).get("replaced")}
        digests = {step: saved["digest"] for step, saved in runs.items() if self._is_in_training_folder(saved)}
        known = [point for point in loadable if _step(point) <= max(digests, default=-1)]
        unchanged = [_step(point) for point in known if digests.get(_step(point)) == _digest(point)]
        last_unchanged = max(unchanged, default=-1)
        if any(_step(point) > last_unchanged for point in known):
            for step in digests:
                if step > last_unchanged:
                    write_json(scored[step] / _TRAINING_RECORD, {"replaced": True})

    def _is_in_training_folder(self, weights: dict[str, Any]) -> bool:
        path = Path(weights["path"])
        step_folder = next((above for above in path.parents if above.parent == self._training.resolve()), path)
        inside = path.relative_to(step_folder).as_posix()
        return step_folder.parent == self._training.resolve() and inside in (".", *EXPORT_FOLDERS)

    def run_point(self, point: Point) -> str | None:
        checkpoint = self._checkpoints.get(_step(point), self._training / point.label)
        if point.label == BASE:
            return super().run_point(point)
        if not checkpoint.exists() and (point.folder / RESULTS).is_file():
            try:
                self._refuse_other_training(point)
                return self._score_saved_answers(point)
            except OtherRunError as error:
                self._dropped[point.label] = f"Its weights are gone. {error}"
                self._warn(f"{point.label} is left out. {self._dropped[point.label]}")
                return None
        facts = self._facts_of(checkpoint)
        status = super().run_point(point)
        write_json(point.folder / _TRAINING_RECORD, {"facts": facts})
        return status

    def _refuse_other_training(self, deleted: Point) -> None:
        if _step(deleted) > _step(self._latest):
            raise OtherRunError(
                "Its step is beyond every checkpoint that now exists, so it may be from another training."
            )
        record = _training_record(deleted.folder)
        if record.get("replaced"):
            raise OtherRunError("A new training has since begun in the same folder.")
        shared = {name: value for name, value in record.get("facts", {}).items() if name in self._latest_facts}
        for name, value in shared.items():
            if self._latest_facts[name] != value:
                raise OtherRunError(f"They came from another training than {self._latest.label}: the {name} differs.")
        has_same_losses = any(name.startswith(LOSS) for name in shared)  # Then the training has only been moved.
        if not (has_same_losses or self._is_in_training_folder(weights := _weights_of(deleted.folder))):
            raise OtherRunError(f"They were in another training's folder, {Path(weights['path']).parent}.")

    def _facts_of(self, checkpoint: Path) -> dict[str, str]:
        try:
            return training_facts(checkpoint)
        except UserError as error:  # The checkpoint's weights may still be whole.
            self._warn(f"Cannot tell which training {checkpoint.name} belongs to. {error}")
            return {}

    def _score_saved_answers(self, deleted: Point) -> str:
        """Scores a deleted checkpoint from its journal. The latest checkpoint lends its tokenizer for the prompts."""
        latest = self._latest.options
        with open_log(deleted.options, self.caller.listeners) as log, claim_folder(deleted.folder, overwrite=False):
            plan = make_plan(replace(latest, output=deleted.options.output), log, self.caller.cancel)
            answers = _saved_answers(plan, deleted.folder)
            saved = Results.load(deleted.folder)
            about = {"model": saved.model, "adaptor": saved.adaptor, "environment": saved.environment}
            plan = replace(plan, applied=replace(plan.applied, given=deleted.options))
            log.note("The checkpoint is gone, so its saved answers are scored")
            results = run_and_finish(Session(plan, log, answers), about, deleted.folder, cancel=self.caller.cancel)
        return results["status"]

    def write_summary(self, *, is_final: bool) -> dict[str, Any]:
        runs = {_step(point): point.folder for point in self.points if point.label in self.statuses}
        summary = super().write_summary(is_final=is_final) | {
            "training": str(self._training.resolve()),
            "dropped": self._dropped,
        }
        summary |= checkpoint_curve(runs)
        write_json(self._folder / SUMMARY, summary)
        write_curve_page(summary, self._folder / PAGE, self._plots if is_final else None)
        return summary

    def _warn(self, text: str) -> None:
        self.emit(events.Warned(text))


def _saved_answers(plan: Plan, folder: Path) -> dict[str, Answer]:
    """A journal's answers, by key. Refuses a journal that lacks some, or whose model differs in more than weights."""
    if not (journal := SavedJournal.read(folder / JOURNAL)).answers:
        raise OtherRunError("Its run has no saved answers.")
    trained = "adaptor" if plan.options.adaptor else "model"
    for name, value in plan.model.fingerprint().items():
        if name != trained and journal.fingerprint.get(name) != value:
            raise OtherRunError(f"Its run had another {name}.")
    answers = {saved.label.key: saved.answer for saved in journal.answers}
    for task in plan.tasks:
        keys = [label.key for document in task.documents for label in document.requests]
        if not answers.keys() >= set(keys):
            raise OtherRunError(f"Its run lacks answers to {task.name} under these settings.")
        if task.sampler:
            task.sampler.refuse_changed_files((answers[key].sampler_files for key in keys), folder)
    return answers


def _step(point: Point) -> int:
    return point.options.training_step or 0


def _digest(point: Point) -> str:
    checkpoint = open_checkpoint(point.options)
    return (checkpoint.adaptor or checkpoint).digest


def _weights_of(run: Path) -> dict[str, Any]:
    """What a run's results say of the checkpoint that it scored, such as its `path` and its `digest`."""
    results = Results.load(run)
    return results.adaptor or results.model


def _training_record(run: Path) -> dict[str, Any]:
    return locate(str(run), "run").read_json(_TRAINING_RECORD)
