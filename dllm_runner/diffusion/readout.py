"""From logits to readings: [rows, vocabulary] in, [rows, 3] out, all in float32."""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from dllm_runner.diffusion.queries import Lookup, Propose, Tokens

DRAW_LEVELS = 4
_DRAW_FANOUT = 32
_USUAL_NUCLEUS = 512


def guide(conditional: Tensor, unconditional: Tensor, scale: float) -> Tensor:
    """Classifier-free guidance: u + (1 + w)(c - u)."""
    return unconditional + (scale + 1) * (conditional - unconditional)


def read(logits: Tensor, readout: Propose | Lookup, operands: Tensor | None) -> Tensor:
    """Each row's token, probability and score; NaN for a row that is not finite. Overwrites `logits`."""
    finite = logits.sum(-1).isfinite()
    if isinstance(readout, Lookup):
        assert operands is not None
        columns = _score(logits, readout, targets=operands)
    else:
        columns = propose(logits, readout, uniforms=operands)
    return torch.stack([column.float() for column in columns], dim=-1).where(finite[:, None], math.nan)


def _score(logits: Tensor, readout: Lookup, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    log_probabilities = logits.log_softmax(-1)
    scores = _pick(log_probabilities, targets)
    if not readout.greedy:
        return targets, scores.exp(), scores
    best, tokens = ban(log_probabilities, readout.banned_ids).max(-1)
    return tokens, best.exp(), scores


def propose(logits: Tensor, readout: Propose, uniforms: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    ban(logits, readout.banned_ids)
    if uniforms is not None:
        filtered = _filter(logits / readout.temperature, readout.top_p, readout.top_k)
        tokens = draw(filtered.softmax(-1), uniforms)
    else:
        tokens = logits.argmax(-1)
        filtered = _filter(logits, readout.top_p, readout.top_k) if readout.confidence_after_filters else logits

    # Delayed tokens leave the softmax after the choice is made, as in LLaDA: the others' confidences grow.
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


def _filter(logits: Tensor, top_p: float, top_k: int) -> Tensor:
    """Top-p, then top-k."""
    if top_p < 1:
        logits = logits.masked_fill(logits < _nucleus_floor(logits, top_p, _USUAL_NUCLEUS), -math.inf)
    if 0 < top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -math.inf)
    return logits


def _nucleus_floor(logits: Tensor, top_p: float, candidates: int) -> Tensor:
    """[rows, 1]: the logit of the token that takes the running probability past top_p.

    Sorting a whole vocabulary is slow, so only the rows whose nucleus outgrows the candidates pay for it.
    """
    vocabulary = logits.shape[-1]
    top = logits.topk(min(candidates, vocabulary)).values
    inside = ((top - logits.logsumexp(-1, keepdim=True)).exp().cumsum(-1) <= top_p).sum(-1)
    floor = _pick(top, inside.clamp(max=top.shape[-1] - 1))[:, None]
    if candidates < vocabulary and len(flat := (inside == candidates).nonzero()[:, 0]):
        floor[flat] = _nucleus_floor(logits[flat], top_p, vocabulary)
    return floor


def draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Sample a column of each row, given [rows, levels] uniform numbers: first a group, then one of its members.

    The request supplies the numbers, so they do not depend on the device or the batch. One running sum over a whole
    vocabulary would put so many boundaries near each number that rounding would change draws.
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
