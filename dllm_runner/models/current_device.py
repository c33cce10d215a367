"""Sets which GPU the device "cuda" means when it has no number."""

from contextlib import AbstractContextManager, nullcontext

import torch


def as_current(device: torch.device) -> AbstractContextManager[object]:
    """Makes a GPU the current one, in this thread.

    Otherwise it is the first GPU: `.cuda()` in a sampler or in a model's own class would put tensors there, torch would
    ask that card which kernels it has, and every replica would take some of its memory.
    """
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
