"""An alias of `dllm_runner.plugin.supervisor`."""

from dllm_runner.plugin.supervisor import main

__all__ = ["main"]
