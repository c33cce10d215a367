"""An alias of `dllm_runner.tasks.reversal`."""

from dllm_runner.tasks.reversal import ask_next, ask_previous, contains, load_pairs

__all__ = ["ask_next", "ask_previous", "contains", "load_pairs"]
