"""The decoding options of one request."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dllm_runner.options import is_approximate


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The resolved decoding options. `Options` explains each."""

    max_new_tokens: int
    steps: int
    block_length: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    cfg_scale: float = 0.0
    remasking: str = "low_confidence"
    logits_eos_inf: bool = False
    confidence_eos_eot_inf: bool = False
    threshold: float | None = None
    factor: float | None = None
    cache: str = "none"
    mode: str | None = None
    sub_block_length: int | None = None
    editing_threshold: float | None = None
    max_post_steps: int | None = None
    entropy_bound: float | None = None
    t_max: float | None = None
    t_min: float | None = None
    stability_threshold: int | None = None
    confidence_threshold: float | None = None
    sampler: str | None = None  # The sampler's name, without its folder.
    sampler_args: dict[str, Any] | None = None
    sampler_digest: str | None = None  # A digest of the code of a user's sampler.

    @cached_property
    def adaptive(self) -> bool:
        """Whether confidence, rather than a schedule, decides how many masks a step fills."""
        return self.threshold is not None or self.factor is not None

    @property
    def exact(self) -> bool:
        return not is_approximate(vars(self))

    @property
    def varies(self) -> bool:
        """Whether another seed may give another reply. A user's sampler is assumed to be random."""
        draws_tokens = self.temperature > 0 and self.top_k != 1 and self.top_p > 0
        has_order = min(self.block_length, self.steps_per_block) > 1
        draws_order = has_order and self.remasking == "random" and not self.adaptive
        return bool(self.sampler_digest or self.t_max) or draws_tokens or draws_order

    @cached_property
    def steps_per_block(self) -> int:
        return math.ceil(self.steps / math.ceil(self.max_new_tokens / self.block_length))
