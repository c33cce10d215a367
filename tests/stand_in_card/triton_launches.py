"""Launching a Triton kernel without a card. Outside these two blocks a launch fails, for want of a driver."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.stand_in_card.tensors import card_of, tensors_in, without_python_checks


@contextmanager
def interpreting():
    """Within `cards`, kernels run in Triton's interpreter. Yields the list of their names, with an entry a launch.

    A program takes about a millisecond. The interpreter rounds to bfloat16 towards zero, and cannot compute in it.
    """
    from triton.runtime import JITFunction, interpreter

    launched, patches, patched_modules = [], ExitStack(), set()

    def launch(kernel, *arguments, **named):
        current = torch.device("cuda", torch.cuda.current_device())
        assert all(card_of(tensor) == current for tensor in tensors_in([arguments, list(named.values())]))
        launched.append(kernel.fn.__name__)
        with without_python_checks(), patch.object(interpreter, "_patch_lang", patch_language), patches:
            patched_modules.clear()
            interpreter.InterpretedFunction(kernel.fn).run(*arguments, **named)

    def patch_language(function, real=interpreter._patch_lang):
        """Triton's own leaves the language patched after a nested call, so that nothing compiles afterwards."""
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            patches.callback(real(function).restore)
        return SimpleNamespace(restore=lambda: None)

    def call_inside_a_kernel(helper, *arguments, **named):
        return interpreter.InterpretedFunction(helper.fn)(*arguments, **named)

    with patch.multiple(JITFunction, run=launch, __call__=call_inside_a_kernel):
        yield launched


@contextmanager
def compiling():
    """Within `cards`, a launch compiles its kernel for that card and runs nothing. Yields the list of what it made."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    compiled, run = [], JITFunction.run
    major, minor = torch.cuda.get_device_capability()
    target = GPUTarget("cuda", 10 * major + minor, 32)
    # A kernel keeps its binaries by device, so each kind of card has to be another.
    stand_in = SimpleNamespace(
        get_current_device=lambda: target, get_current_stream=lambda _: None, get_current_target=lambda: target
    )

    def launch(kernel, *arguments, **named):
        compiled.append(run(kernel, *arguments, **named | {"warmup": True}))

    with patch.object(driver, "_active", stand_in), patch.object(JITFunction, "run", launch):
        yield compiled
