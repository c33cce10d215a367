"""The simple kind of sampler: a function that is called once for each pass, and returns the block's new tokens."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from dllm_runner.diffusion.canvas import Canvas, Passes
from dllm_runner.diffusion.queries import Reading
from dllm_runner.errors import UserError
from dllm_runner.models.denoiser import upload

Function = TypeVar("Function", bound=Callable[..., Any])
_INTEGERS = (torch.int64, torch.int32)


class Step:
    """One pass over one block of one request."""

    tokens: Tensor  # [block], with masks.
    logits: Tensor  # [block, vocabulary] in float32: guided, with banned ids at minus infinity.

    def __init__(self, canvas: Canvas, block: range, number: int, state: dict[str, Any]) -> None:
        self.canvas, self.block = canvas, block
        self.number = number  # The number of this pass within the block, from 0.
        self.state = state  # For the sampler's own use. It lasts for the whole request.
        self.mask_id, self.rng, self.options = canvas.mask_id, canvas.rng, canvas.options
        self.masks = [position - block.start for position in canvas.masks(block)]  # As indices into `tokens`.
        self.stays = False  # Set this to get another pass, even if the block has no mask left.
        self.finish = canvas.finish
        self.other_logits: Tensor | None = None  # The rows that `declare(reads=...)` named, in that order.

    def propose(self) -> Reading:
        """For each of `masks`: a token, its probability and its rank score, as plain decoding would have them."""
        return self.canvas.propose(self.at_masks(self.logits))

    def propose_with(self, values: Tensor) -> tuple[Reading, list[float]]:
        """Returns `propose()`, and `values` (one for each of `masks`) as a list, with only one wait for the device."""
        return self.canvas.propose_with(self.at_masks(self.logits), values)

    def at_masks(self, rows: Tensor) -> Tensor:
        """`rows[masks]`, without the wait for the device that a list as an index causes."""
        return rows[_upload_ids(self.masks, rows.device)]

    def with_proposals(self, proposals: Reading, chosen: Iterable[int]) -> Tensor:
        """The block's tokens, with the chosen proposals committed. `chosen` has indexes into `masks`."""
        committed = {self.masks[index]: proposals.tokens[index] for index in chosen}
        places, tokens = _upload_ids([list(committed), list(committed.values())], self.tokens.device)
        return self.tokens.index_put((places,), tokens.to(self.tokens.dtype))


class Declaration(NamedTuple):
    takes_back: bool = True
    reads: Callable[[Step], Iterable[int]] | None = None
    check: Callable[..., None] | None = None
    curve: str = ""
    cache: bool = False
    group: bool = False


def declare(
    *,
    takes_back: bool = True,
    reads: Callable[[Step], Iterable[int]] | None = None,
    check: Callable[..., None] | None = None,
    curve: str = "",
    cache: bool = False,
    group: bool = False,
) -> Callable[[Function], Function]:
    """A decorator that tells the engine more about a sampler.

    takes_back: False promises that a committed token stays, so a request can end in the middle of a block.
    reads: called before each pass, it names further positions of the canvas, whose rows become `other_logits`.
    check: called before the weights load with the options and all the arguments, it raises UserError for bad ones.
    curve: the argument and the values that `sweep --curve` tries by default, such as "gamma=0.01,0.1".
    cache: each canvas gets a cache of keys and values, which asks with `fed` write and read.
    group: one call fills all the samples of a question. Their canvases are `canvas.group`.
    """

    def attach(function: Function) -> Function:
        vars(function)["declaration"] = Declaration(takes_back, reads, check, curve, cache, group)
        return function

    return attach


def block_by_block(canvas: Canvas, function: Callable[[Step], Any], declared: Declaration) -> Passes:
    """Runs a step function over the canvas, block by block, as a generator of passes."""
    state: dict[str, Any] = {}
    for block in canvas.blocks():
        number, stays = 0, False
        while stays or canvas.masks(block):
            step = Step(canvas, block, number, state)
            others = list(declared.reads(step)) if declared.reads else []
            logits = yield canvas.ask_logits([*block, *others], block)
            before = canvas.tokens[block.start : block.stop]
            step.tokens = _upload_ids(before, logits.device)
            step.logits, step.other_logits = logits[: len(block)], logits[len(block) :]
            after = _with_confidences(_checked(function(step), len(block)), logits[: len(block)])
            for position, old, (new, confidence) in zip(block, before, after, strict=True):
                if new != old:
                    if old != canvas.mask_id and not declared.takes_back:
                        raise UserError("It changed a committed token. Remove its `takes_back=False`.")
                    canvas.commit(position, new, confidence)
            if not declared.takes_back:
                canvas.settle()
            number, stays = number + 1, step.stays
        canvas.settle(block.stop)


def _upload_ids(ids: Sequence[Any], device: torch.device) -> Tensor:
    return upload(np.array(ids, dtype=np.int64), device)


def _with_confidences(tokens: Tensor, logits: Tensor) -> list[tuple[int, float]]:
    """Each token and its probability, in one wait for the device. The canvas refuses ids outside the vocabulary."""
    tokens = tokens.to(logits.device, torch.int64)
    probabilities = logits.softmax(-1).gather(-1, tokens.clamp(0, logits.shape[-1] - 1)[:, None])[:, 0]
    pairs = torch.stack([tokens.double(), probabilities.double()], dim=-1).tolist()
    return [(int(token), probability) for token, probability in pairs]


def _checked(tokens: Any, length: int) -> Tensor:
    if isinstance(tokens, Tensor) and tokens.shape == (length,) and tokens.dtype in _INTEGERS:
        return tokens
    found = f"{tokens.dtype} of shape {list(tokens.shape)}" if isinstance(tokens, Tensor) else type(tokens).__name__
    raise UserError(f"It returned {found}. Return the block's tokens: a tensor of integers, of shape [{length}].")
