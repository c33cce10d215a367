"""Copies what a job's runs have written to the job: tables for the app's viewers, and the run folder as artifacts."""

import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

from dllm_runner.plugin.base_run import BASE_FOLDER
from dllm_runner.plugin.charts import Points, wide_chart
from dllm_runner.plugin.job_input import JobInput
from dllm_runner.plugin.jobs import LabJob
from dllm_runner.plugin.labels import BASE_NAME, MARK_SYMBOLS
from dllm_runner.plugin.scores import chart_table, details_table, scores_table, series_table
from dllm_runner.report.tables import write_csv
from dllm_runner.results import Results
from dllm_runner.results.files import RESULTS
from dllm_runner.wording import short_name

ARCHIVE = "subfolders.zip"  # The apps cannot download a folder, such as the base's run or a sweep's runs.


class Attachments:
    """Make it before the first run starts. `update` copies only what has changed since its last call."""

    def __init__(self, job: LabJob, given: JobInput) -> None:
        self._job, self._given, self._folder = job, given, given.folder
        self._left_by_earlier_jobs = self._results_files()
        self._copied: dict[object, object] = {}  # By an artifact's name, the state in which it was copied.
        self.saved: dict[str, str] = {}  # By an artifact's name, its path on the job.

    def runs(self) -> list[Results]:
        """The runs whose results this job has written, in that order, each named by what sets it apart."""
        runs = [Results.load(file.parent) for file in self._written()]
        names = [self._name(run) for run in runs]
        if len(set(names)) < len(names):  # Two adaptors have one name. Their runs' folders tell them apart.
            names = [run.folder.name for run in runs]
        return [replace(run, name=name) for run, name in zip(runs, names, strict=True)]

    def update(self, points: Points | None = None) -> None:
        """The tables go first and the folders last, since 0.40 kills a job three seconds after Stop."""
        if not (written := self._written()):
            return
        with tempfile.TemporaryDirectory() as scratch:
            if self._copied.get("tables") != (state := (written, bool(points))):
                self._show_tables(self.runs(), points or {}, Path(scratch))
                self._copied["tables"] = state
            entries = sorted(self._folder.glob("[!.]*"))
            for file in filter(Path.is_file, entries):
                self._attach(file)
            if [folder for folder in entries if folder.is_dir() and self._attach(folder)]:
                with zipfile.ZipFile(Path(scratch, ARCHIVE), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                    for file in sorted(self._folder.glob("[!.]*/**/[!.]*")):
                        archive.write(file, file.relative_to(self._folder))
                self._attach(Path(scratch, ARCHIVE))

    def _attach(self, path: Path) -> bool:
        """Returns whether the file or the folder had changed."""
        state = [file.stat().st_mtime_ns for file in (path, *sorted(path.rglob("[!.]*")))]
        if has_changed := self._copied.get(path) != state:
            self.saved[path.name] = self._job.attach(path)
            self._copied[path] = state
        return has_changed

    def _show_tables(self, runs: list[Results], points: Points, scratch: Path) -> None:
        bars = wide_chart(runs, points)
        # 0.40 shows the file's name above the chart. So the name says what the labels must not: weights and marks.
        marks = [mark for mark in MARK_SYMBOLS if any(mark in bar.score.marks for bar in bars.values())]
        title = f"scores of {self._given.weights(runs)}" + (f" ({', '.join(marks)})" if marks else "")
        tables = {title: chart_table(bars), "details": details_table(runs), "metrics": scores_table(runs)}
        if points:
            tables["checkpoints" if self._given.is_curve else "settings"] = series_table(runs, points)
        files = [scratch / f"{name}.csv" for name in tables]
        for file, table in zip(files, tables.values(), strict=True):
            write_csv(file, table)
        self._job.show_tables(files, report=files[-1 if points else 1])

    def _results_files(self) -> dict[Path, int]:
        """By results file, when it was written. A run's results are on disk before its page, which is slow to make."""
        files = [*self._folder.glob(RESULTS), *self._folder.glob(f"*/{RESULTS}")]
        return {file: file.stat().st_mtime_ns for file in files}

    def _written(self) -> dict[Path, int]:
        changed = self._results_files().items() - self._left_by_earlier_jobs.items()
        return dict(sorted(changed, key=lambda item: item[1]))

    def _name(self, run: Results) -> str:
        name = run.folder.name
        if self._given.is_curve:
            return f"step={0 if name == BASE_FOLDER else int(name.removeprefix('checkpoint-'))}"
        if not self._given.vary:
            return BASE_NAME if name == BASE_FOLDER else ""
        # A sweep's folder is named like adaptor=mine-1f2e3d4c+cache=dual.
        model, adaptor = (short_name(path or "none") for path in run.weights)
        readable = {"model": f"model={model}", "adaptor": f"adaptor={adaptor}"}
        return "+".join(readable.get(part.partition("=")[0], part) for part in name.split("+"))
