"""Launching a Triton kernel without a card. Outside these two blocks a launch fails, for want of a driver."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.stand_in_card.tensors import card_of, tensors_in, without_python_checks


@contextmanager
def interpreting():
    """Within `cards`, kernels run in Triton's interpreter. Yields the list of their names, with an entry a launch.

    A program takes about a millisecond. The interpreter rounds to bfloat16 towards zero, and cannot compute in it.
    Triton 3.5's interpreter, which comes with torch 2.9, needs a NumPy before 2.4.
    """
    from triton.runtime import JITFunction, interpreter

    launched, patched_modules = [], set()

    def launch(kernel, *arguments, **named):
        current = torch.device("cuda", torch.cuda.current_device())
        assert all(card_of(tensor) == current for tensor in tensors_in([arguments, list(named.values())]))
        launched.append(kernel.fn.__name__)
        with without_python_checks(), patch.object(interpreter, "_patch_lang", patch_language), _language_restored():
            patched_modules.clear()
            interpreter.InterpretedFunction(kernel.fn).run(*arguments, **named)

    def patch_language(function, real=interpreter._patch_lang):
        """Patches once a launch, and not again at each nested call. `_language_restored` undoes the patches."""
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            real(function)
        return SimpleNamespace(restore=lambda: None)

    def call_inside_a_kernel(helper, *arguments, **named):
        return interpreter.InterpretedFunction(helper.fn)(*arguments, **named)

    # The tensors are on the CPU already. On torch 2.9, copying a tensor here would also drop its storage's `card` tag.
    without_copies = patch.multiple(
        interpreter.GridExecutor,
        _init_args_hst=lambda _, arguments, named: (arguments, named),
        _restore_args_dev=lambda *_: None,
    )
    with without_copies, patch.multiple(JITFunction, run=launch, __call__=call_inside_a_kernel):
        yield launched


@contextmanager
def _language_restored():
    """Undoes the interpreter's patches to `triton.language`. With the patches left in, no kernel would compile."""
    import triton.language as tl

    owners = tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base
    originals = {owner: dict(vars(owner)) for owner in owners}
    try:
        yield
    finally:
        for owner, original in originals.items():
            for name, value in list(vars(owner).items()):
                if name not in original:
                    delattr(owner, name)
                elif value is not original[name]:
                    setattr(owner, name, original[name])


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
