"""What commands share in how they end: their exit status, and their last lines."""

from collections.abc import Mapping
from typing import Any

from dllm_runner import events
from dllm_runner.options import Options
from dllm_runner.report.plain_text import show

EXIT_STATUS = {"complete": 0, "failed": 1, "refused": 2, "stopped": 130}


def conclude(results: dict[str, Any], options: Options) -> int:
    """Returns a run's exit status. A run that showed no progress has its warnings, failures and scores printed now."""
    if not options.show_progress:
        from dllm_runner.report.console import console_listener  # Too slow to import for `--help`.

        for warning in results["warnings"]:
            show(f"dllm-eval: warning: {warning}", to_stderr=True)
        for task, message in results["failures"].items():
            show(f"dllm-eval: {task} failed: {message}", to_stderr=True)
        with console_listener() as console:
            console(events.Finished(results, options.output))
    return EXIT_STATUS[results["status"]]


def listing(descriptions: Mapping[str, str]) -> str:
    """A line for each name, with its description in a column that starts after the longest name."""
    width = max(map(len, descriptions))
    return "\n".join(f"  {name:<{width}}  {description}" for name, description in descriptions.items())
