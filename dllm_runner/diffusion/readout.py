"""Reduces logits of [rows, vocabulary] to a few numbers for each row, on the device and in float32."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dllm_runner.diffusion.queries import Lookup, Propose, Reading, Shortlists, Tokens

Nucleus = Callable[[Tensor, float], Tensor]  # `keep_nucleus`, or a kernel that does the same.

DRAW_LEVELS = 4
_DRAW_FANOUT = 32
_DIGIT_BITS, _DIGITS = 10, 3  # A float32 from 0 to 1 has 30 bits that vary.


def guide(conditional: Tensor, unconditional: Tensor, scale: float) -> Tensor:
    """Classifier-free guidance: u + (1 + w)(c - u)."""
    return unconditional + (scale + 1) * (conditional - unconditional)


def keep_nucleus(logits: Tensor, top_p: float) -> Tensor:
    return logits.masked_fill_(_outside_nucleus(logits.softmax(-1), top_p), -math.inf)


def read(logits: Tensor, readout: Propose | Lookup, operands: Tensor | None, nucleus: Nucleus = keep_nucleus) -> Tensor:
    """A table of each row's token, probability, score and any shortlist. Overwrites `logits`.

    A row whose logits are not finite is all NaN.
    """
    finite, shortlist = logits.sum(-1).isfinite(), list[Tensor]()
    if isinstance(readout, Lookup):
        assert operands is not None
        columns = _score(logits, readout, targets=operands)
    else:
        if readout.shortlist:
            probabilities, tokens = ban(logits, readout.banned_ids).softmax(-1).topk(readout.shortlist)
            shortlist = [*tokens.unbind(-1), *probabilities.unbind(-1)]
        columns = propose(logits, readout, operands, nucleus)
    return torch.stack([column.float() for column in (*columns, *shortlist)], dim=-1).where(finite[:, None], math.nan)


def split_table(table: np.ndarray, row_counts: Iterable[int]) -> Iterator[Reading | Shortlists]:
    """A table from `read`, on the host, as an answer for each of the queries whose rows it holds."""
    tokens, (probabilities, scores) = table[:, 0].astype(int).tolist(), table[:, 1:3].T.tolist()
    listed, start = (table.shape[1] - 3) // 2, 0
    for count in row_counts:
        rows, start = slice(start, start + count), start + count
        reading = Reading(tokens[rows], probabilities[rows], scores[rows])
        if listed:
            yield Shortlists(reading, table[rows, 3:-listed].astype(int).tolist(), table[rows, -listed:].tolist())
        else:
            yield reading


def _score(logits: Tensor, readout: Lookup, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    log_probabilities = logits.log_softmax(-1)
    scores = _pick(log_probabilities, targets)
    if not readout.greedy:
        return targets, scores.exp(), scores
    best, tokens = ban(log_probabilities, readout.banned_ids).max(-1)
    return tokens, best.exp(), scores


def propose(
    logits: Tensor, readout: Propose, uniforms: Tensor | None, nucleus: Nucleus = keep_nucleus
) -> tuple[Tensor, Tensor, Tensor]:
    ban(logits, readout.banned_ids)
    if uniforms is not None:
        filtered = _filter(logits / readout.temperature, readout, nucleus)
        tokens = draw(filtered.softmax(-1), uniforms)
    else:
        tokens = logits.argmax(-1)
        filtered = _filter(logits, readout, nucleus) if readout.confidence_after_filters else logits

    # As in LLaDA, delayed tokens are left out of the softmax after the choice, which raises the others' confidences.
    basis = filtered if readout.confidence_after_filters else logits
    distribution = ban(basis, readout.delayed_ids).softmax(-1)
    probabilities = _pick(distribution, tokens)
    if readout.remasking == "entropy":
        scores = -torch.special.entr(distribution).sum(-1)
    elif readout.remasking == "topk_margin":
        first, second = distribution.topk(2).values.unbind(-1)
        scores = first - second
    else:
        scores = probabilities
    if readout.delayed_ids:
        delayed = (tokens[:, None] == _on_device(readout.delayed_ids, tokens.device)).any(-1)
        return tokens, probabilities.masked_fill(delayed, 0), scores.masked_fill(delayed, -math.inf)
    return tokens, probabilities, scores


def _filter(logits: Tensor, readout: Propose, nucleus: Nucleus) -> Tensor:
    """Top-p, then top-k. Overwrites `logits`."""
    if readout.top_p < 1:
        logits = nucleus(logits, readout.top_p)
    if 0 < readout.top_k < logits.shape[-1]:
        logits.masked_fill_(logits < logits.topk(readout.top_k).values[:, -1:], -math.inf)
    return logits


def _outside_nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """Marks the tokens that top-p drops: those less likely than the token that takes the running sum past `top_p`.

    Sorting a whole vocabulary is slow, and sorting only the rows that need it would make the host wait. Positive floats
    are ordered as their bits are, so histograms can find that token's probability, a few bits at a time.
    """
    bits, weights = probabilities.view(torch.int32), probabilities.double()
    rows, last = len(bits), 2**_DIGIT_BITS - 1
    floor, room = bits.new_zeros(rows, 1), weights.new_full((rows, 1), top_p)
    for shift in range((_DIGITS - 1) * _DIGIT_BITS, -1, -_DIGIT_BITS):
        ranks = (last - (bits >> shift & last)).long()  # The likeliest first.
        sums = weights.new_zeros(rows, last + 1).scatter_add_(-1, ranks, weights)
        totals = sums.cumsum(-1)
        rank = (totals <= room).sum(-1, keepdim=True).clamp(max=last)
        floor |= (last - rank).int() << shift
        if shift:
            room = (room - (totals - sums).gather(-1, rank)).clamp(min=0)
            weights.masked_fill_(ranks != rank, 0)
    return bits < floor


def draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Samples a column of each row, from [rows, levels] uniform numbers: first a group of columns, then one of those.

    The request supplies the numbers, so they do not depend on the device or the batch. A single cumulative sum over the
    vocabulary would have its steps so close together that rounding would often change the draw.
    """
    if weights.shape[-1] <= _DRAW_FANOUT or uniforms.shape[-1] == 1:
        totals = weights.double().cumsum(-1)
        return (totals <= uniforms[:, :1] * totals[:, -1:]).sum(-1).clamp(max=weights.shape[-1] - 1)
    groups = functional.pad(weights, (0, -weights.shape[-1] % _DRAW_FANOUT)).unflatten(-1, (-1, _DRAW_FANOUT))
    group = draw(groups.sum(-1), uniforms[:, 1:])
    members = groups[torch.arange(len(group), device=group.device), group]
    return group * _DRAW_FANOUT + draw(members, uniforms[:, :1])


def _pick(values: Tensor, columns: Tensor) -> Tensor:
    return values.gather(-1, columns[:, None])[:, 0]


def ban(logits: Tensor, ids: Tokens) -> Tensor:
    return logits.index_fill_(-1, _on_device(ids, logits.device), -math.inf) if ids else logits


@lru_cache(maxsize=32)
def _on_device(ids: Tokens, device: torch.device) -> Tensor:
    return torch.tensor(ids, device=device)
