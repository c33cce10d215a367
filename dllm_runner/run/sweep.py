"""A sweep: a run for each combination of some options' values. Each model is loaded once."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dllm_runner import events
from dllm_runner.engine.replicas.coordinator import coordinated
from dllm_runner.errors import UserError
from dllm_runner.options import SPECS, Options
from dllm_runner.options.recipes.reading import Recipe, absolute, load_recipe
from dllm_runner.report.run_sets import saved_series
from dllm_runner.report.statistics import grouped
from dllm_runner.report.sweep_views import write_sweep_page
from dllm_runner.report.tradeoff import Setting, Varied, label, summarise_sweep
from dllm_runner.run.plan import resuming
from dllm_runner.run.series import Caller, Point, Series, with_prompts_of, write_json
from dllm_runner.run.sweep_grid import Grid, folder_name, options_of, with_short_paths
from dllm_runner.run.sweep_recipe import with_options_of_varied, write_sweep_recipe
from dllm_runner.wording import advice

SUMMARY, PAGE = "sweep.json", "sweep.html"


@coordinated
def sweep(
    options: Options,
    vary: Sequence[str],
    *,
    curves: Sequence[Sequence[str]] = (),
    y_max: float | None = None,
    plots: str | None = None,
    caller: Caller | None = None,
) -> dict[str, Any]:
    """Runs the sweep, and returns sweep.json as a dict.

    Each of `vary` is like "threshold=0.5,0.9". Each of `curves` is a sampler, followed by arguments like "count=2,4".
    Both add to what the recipe in `options` varies. `plots` is a format in which the plots are saved beside the page.
    """
    if not options.output:
        raise UserError("A sweep needs a folder for its runs. Pass --output.")
    recipe = load_recipe(options.recipe) if options.recipe else Recipe()
    grid, y_max = Grid.of(vary, curves, recipe, options), recipe.y_max if y_max is None else y_max
    if y_max is not None and not 1 < y_max <= 100:
        raise UserError(f"y_max is an accuracy in percent, above 1 and up to 100, not {y_max}.")
    if grid.curves and (options.sampler or options.sampler_args):
        raise UserError("--curve names its own sampler and arguments. Leave --sampler and --sampler-args out.")
    if not (grid.axes or grid.curves):
        raise UserError("Nothing is varied. Pass --vary, as in --vary threshold=0.5,0.9, or --curve SAMPLER.")
    series = _Sweep(with_options_of_varied(options, recipe, grid), caller or Caller(), grid.settings(), y_max, plots)
    series.check_all()
    try:
        series.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        remedy = advice("Choose another --output.", app="Check the workspace's disk.")
        raise UserError(f"Cannot write to {series.folder}: {error.strerror}. {remedy}") from None
    if reason := write_sweep_recipe(series.folder, series.options, recipe, grid, y_max):
        series.emit(events.Note(reason))
    return series.run(series.points)


class _Sweep(Series):
    def __init__(
        self, options: Options, caller: Caller, settings: list[Varied], y_max: float | None, plots: str | None
    ) -> None:
        self.folder, self._y_max, self._plots = Path(str(options.output)).expanduser(), y_max, plots
        super().__init__(resuming(options, *self.folder.glob("*/")), caller)
        self._shown, self._keys = with_short_paths(settings), list(map(_key, settings))
        earlier = _earlier_folders(self.folder)
        folders = [earlier.get(key) or folder_name(values) for key, values in zip(self._keys, settings, strict=True)]
        points = [
            Point(label(shown), caller.add_training(options_of(values, self.options, self.folder / folder)))
            for shown, values, folder in zip(self._shown, settings, folders, strict=True)
        ]
        by_model = grouped((point.options.model, point) for point in points)
        self.points = [point for own in by_model.values() for point in _with_bases_prompted_alike(own)]

    def check_all(self) -> None:
        """Refuses a mistake in any setting now, so that it does not show only after the other settings have run."""
        self.emit(events.Note(f"Checking all {len(self.points)} settings"))
        unloadable = {}
        for point in self.points:
            try:
                unloadable[point.label] = self.check(point)
            except UserError as error:
                raise UserError(f"With {point.label}: {error}") from error
        for setting, tasks in unloadable.items():
            for task, cause in tasks.items():
                # A task that fails under every setting is no setting's fault. It fails alone, as in any run.
                if not all(task in others for others in unloadable.values()):
                    raise UserError(f"With {setting}: {task} cannot load. {cause}")

    def write_summary(self, *, is_final: bool) -> dict[str, Any]:
        runs, scored = [], []
        for values, key, point in zip(self._shown, self._keys, self.points, strict=True):
            status = self.statuses.get(point.label, "unfinished")
            runs.append(
                {"setting": point.label, "values": values, "key": key, "folder": point.folder.name, "status": status}
            )
            if point.label in self.statuses:
                scored.append(Setting(values, point.folder))
        summary = super().write_summary(is_final=is_final) | {"runs": runs} | summarise_sweep(scored, self._y_max)
        write_json(self.folder / SUMMARY, summary)
        write_sweep_page(summary, self.folder / PAGE, self._plots if is_final else None)
        return summary


def _key(setting: Varied) -> str:
    """Identifies a setting however its paths are spelled. The sweep's recipe has them as absolute paths."""
    return folder_name({name: absolute(name, value) if name in SPECS else value for name, value in setting.items()})


def _earlier_folders(folder: Path) -> dict[str, str]:
    """By `_key`, the name of each run folder that an earlier call of this sweep made."""
    try:
        runs = (saved_series(folder / SUMMARY) or {}).get("runs", [])
    except UserError:  # A damaged summary is about to be written again.
        return {}
    return {run["key"]: Path(run["folder"]).name for run in runs if "key" in run}


def _with_bases_prompted_alike(points: list[Point]) -> list[Point]:
    """Where adaptors are varied, the points without an adaptor get the prompts of the first adaptor."""
    tuned = next((point for point in points if point.options.adaptor), None)
    bases = [point for point in points if not point.options.adaptor]
    if not (tuned and bases):
        return points
    prompted = {point.label: point for point in with_prompts_of(tuned.options, bases)}
    return [prompted.get(point.label, point) for point in points]
