"""What a run leaves behind: its results, its journal and its folder. docs/run-folder.md describes the files."""

from dllm_runner.results.results import Results, Sample, TaskResults
from dllm_runner.results.scores import Scale, Score

__all__ = ["Results", "Sample", "Scale", "Score", "TaskResults"]
