"""Keeps bitsandbytes from downloading and running code that nobody asked for."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec

from dllm_runner.patching import patched


def import_bitsandbytes() -> None:
    """Call this before anything that may import bitsandbytes, such as PEFT.

    On some CPUs its first import fetches a kernel from the Hub through the `kernels` package, or warns that it cannot.
    We never use that kernel, so the package is hidden for the length of the import.
    """
    if "bitsandbytes" not in sys.modules and find_spec("bitsandbytes"):
        quiet = patched(logging.getLogger("bitsandbytes.backends.cpu.ops"), disabled=True)
        with quiet, patched(sys.modules, kernels=None):
            import_module("bitsandbytes")
