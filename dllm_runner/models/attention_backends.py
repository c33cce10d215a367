"""Which of torch's kernels may serve the attention of a network that is not ours."""

from contextlib import AbstractContextManager

from torch.nn.attention import SDPBackend, sdpa_kernel


def without_cudnn() -> AbstractContextManager[object]:
    """On recent GPUs torch prefers cuDNN, which stops to build a plan for each new shape. Most passes have one."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
