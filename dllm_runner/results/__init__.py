"""What a run leaves behind: its results, its journal and its folder. docs/run-folder.md describes the files."""

from dllm_runner.results.results import Results, Sample
from dllm_runner.results.scores import Scale, Score
from dllm_runner.results.task_results import TaskResults

__all__ = ["Results", "Sample", "Scale", "Score", "TaskResults"]
