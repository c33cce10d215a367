"""The engine's requests. A request holds everything that decides its answer, apart from the model."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from dllm_runner.diffusion.likelihood import Span
from dllm_runner.diffusion.queries import Tokens
from dllm_runner.diffusion.sampling import Sampling


@dataclass(frozen=True, kw_only=True, slots=True)
class Generation:
    prompt: Tokens
    suffix: Tokens = ()
    sampling: Sampling
    stops: tuple[str, ...] = ()
    seed: int = 0
    # If its sampler fills a question's samples together: the seed of each sample, and this one's place among them.
    group_seeds: tuple[int, ...] = ()
    member: int = 0
    # The fields below do not affect the reply.
    sampler_source: str | None = None  # The `sampler` option, by which a replica finds the sampler.
    off_grid: bool = False  # Its first block begins within the prompt, so it may take one block more.
    origin: str = "a request"  # For messages.
    watched: bool = False  # Report the canvas after each pass, and keep each token's runners-up.

    @property
    def length(self) -> int:
        return len(self.prompt) + self.sampling.max_new_tokens + len(self.suffix)

    @property
    def seeds(self) -> tuple[int, ...]:
        """A seed for each canvas that has to be filled to answer it."""
        return self.group_seeds or (self.seed,)

    @property
    def cache_length(self) -> int:
        """The positions of cache that one of its canvases holds while it is in flight, if it uses a cache."""
        return self.length * (2 if self.sampling.cfg_scale else 1)

    @property
    def most_passes(self) -> int:
        """The most passes that it can take. With a custom sampler or LLaDA2.2's splits, this is only an estimate."""
        sampling = self.sampling
        length = sampling.max_new_tokens + self.off_grid * sampling.block_length
        blocks = -(-length // sampling.block_length)
        if sampling.mode == "self_speculation":  # At worst, every draft is rejected.
            return 2 * sampling.max_new_tokens
        if sampling.mode == "diffusion":  # A causal pass opens each block, and the last block is decoded whole.
            steps = sampling.block_length if sampling.adaptive or sampling.sampler else sampling.steps_per_block + 1
            return blocks * min(steps, sampling.block_length)
        # Cached Dream opens a block with a pass that commits one token, so it needs a second.
        steps_per_block = max(sampling.steps_per_block, 1 if sampling.cache == "none" else 2)
        steps = length if sampling.adaptive or sampling.sampler else blocks * steps_per_block
        if sampling.t_max:  # DiffusionGemma commits nothing, so it can take more steps than tokens.
            return steps
        return (min(steps, length) + blocks * (sampling.max_post_steps or 0)) * (2 if sampling.cfg_scale else 1)


@dataclass(frozen=True, kw_only=True, slots=True)
class Likelihood:
    spans: tuple[Span, ...]
    mc_num: int
    cfg_scale: float = 0.0
    check_greedy: bool = False
    seed: int = 0
    block_length: int | None = None  # For a block-causal model, whose every block gets `mc_num` masks.
    blocks_from_start: bool = False  # Blocks begin at the prompt's first token, whatever the family does in decoding.

    @property
    def length(self) -> int:
        return max((sum(map(len, span)) for span in self.spans), default=0)

    @property
    def most_passes(self) -> int:
        """The most passes that it can take, before any are shared, and without those that `is_greedy` needs."""
        masks = 0
        for length in (len(span.answer) for span in self.spans if span.answer):
            size = min(self.block_length or length, length)
            blocks = (length - 2) // size + 2 if self.block_length else 1  # The most that it can overlap.
            masks += blocks * min(2**size - 1, self.mc_num)
        return masks * (2 if self.cfg_scale else 1)


Request = Generation | Likelihood


def request_to_dict(request: Request) -> dict[str, Any]:
    values = {field.name: getattr(request, field.name) for field in fields(request)}
    return values | {"sampling": asdict(request.sampling)} if isinstance(request, Generation) else values


def request_from_dict(values: dict[str, Any]) -> Request:
    """The inverse of `request_to_dict`, for values that have been through JSON."""
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
    if "spans" in values:
        return Likelihood(spans=tuple(Span(*map(tuple, span)) for span in values.pop("spans")), **values)
    return Generation(sampling=Sampling(**values.pop("sampling")), **values)
