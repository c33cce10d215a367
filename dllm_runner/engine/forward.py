"""One pass: inputs through the body, wanted rows through the head, and a single transfer of readings back."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dllm_runner.diffusion import readout
from dllm_runner.diffusion.queries import Logits, Lookup, Propose, Query, Reading, Readout, Tokens
from dllm_runner.engine.jobs import Job
from dllm_runner.engine.prefixes import Wish
from dllm_runner.engine.scheduler import Input
from dllm_runner.errors import UserError
from dllm_runner.models.denoiser import Denoiser, Feed, upload
from dllm_runner.models.placement import dtype_name


class _Wanted(NamedTuple):
    job: Job
    query_index: int
    states: Sequence[int]  # Where the query's rows are among the pass's hidden states.
    twin_offset: int  # Under guidance, how much later those of the second sequence are.

    @property
    def query(self) -> Query:
        return self.job.queries[self.query_index]


@torch.no_grad()  # Not inference mode: what a live model caches in it could not be trained with afterwards.
def run_pass(
    denoiser: Denoiser, batch: list[Input], encode: Callable[[list[Wish]], Tensor], mask_id: int, logit_rows: int
) -> list[tuple[Job, int, Reading | Tensor]]:
    """A reading for every query that waits on the batch. Changes no job, so it can be tried again."""
    wishes: list[Wish] = []
    by_readout: dict[Readout, list[_Wanted]] = defaultdict(list)
    first_state = 0
    for entry in batch:
        rows = sorted(set().union(*(job.queries[index].rows for job, index in entry.waiting)))
        for twin in range(entry.sequences):
            tokens = _unconditional(entry.query, mask_id) if twin else entry.query.tokens
            wishes.append(Wish([(job, twin) for job, _ in entry.waiting], entry.query, tokens, rows))
        for job, index in entry.waiting:
            query, states = job.queries[index], range(first_state, first_state + len(rows))
            own = states if query.rows == rows else [states[bisect_left(rows, row)] for row in query.rows]
            by_readout[query.readout].append(_Wanted(job, index, own, len(rows)))
        first_state += len(rows) * entry.sequences

    hidden = encode(wishes)
    readings: list[tuple[Job, int, Reading | Tensor]] = []
    read: list[_Wanted] = []
    chunks: list[Tensor] = []
    checks: list[Tensor] = []
    for kind, wanted in by_readout.items():
        logits = _guided_logits(denoiser, hidden, kind, wanted, logit_rows)
        if isinstance(kind, Logits):
            for item, rows_of_logits in zip(wanted, _regrouped(logits, wanted), strict=True):
                checks.append((rows_of_logits.sum() * 0).expand(1, 3))  # NaN unless all are finite.
                readings.append((item.job, item.query_index, readout.ban(rows_of_logits, kind.banned_ids)))
        else:
            chunks += _read(logits, kind, wanted, hidden.device)
            read += wanted
    values = torch.cat([*chunks, *checks]).cpu().numpy()
    if np.isnan(values).any():
        remedy = "bfloat16 or float32" if denoiser.dtype == torch.float16 else "float32"
        raise UserError(
            f"The model's logits are NaN or infinite in {dtype_name(denoiser.dtype)}. "
            + ("" if denoiser.dtype == torch.float32 else f"Try --dtype {remedy}. ")
            + "If training diverged, the weights themselves are broken: evaluate an earlier checkpoint."
        )

    proposed, probabilities, scores = values[:, 0].astype(int).tolist(), values[:, 1].tolist(), values[:, 2].tolist()
    start = 0
    for job, index, its_states, _ in read:
        stop = start + len(its_states)
        readings.append((job, index, Reading(proposed[start:stop], probabilities[start:stop], scores[start:stop])))
        start = stop
    return readings


def whole_attention_feeds(batch: list[Input], wishes: list[Wish]) -> Iterator[Feed]:
    twins = ((entry.slot, twin) for entry in batch for twin in range(entry.sequences))
    for (slot, twin), (_, query, tokens, rows) in zip(twins, wishes, strict=True):
        window = query.window or range(len(tokens))
        slot = slot and slot[twin * len(tokens) : (twin + 1) * len(tokens)]
        yield Feed(
            tokens[window.start : window.stop], [row - window.start for row in rows], window.start, slot, query.grid
        )


def _unconditional(query: Query, mask_id: int) -> Tokens:
    tokens = [mask_id] * len(query.tokens[: query.prompt_length]) + list(query.tokens[query.prompt_length :])
    for position in query.fixed:
        tokens[position] = mask_id
    return tuple(tokens)


def _read(
    chunks: Iterator[Tensor], kind: Propose | Lookup, wanted: list[_Wanted], device: torch.device
) -> Iterator[Tensor]:
    """[rows, 3] for each chunk."""
    parts = [item.query.operands for item in wanted if item.query.operands is not None]
    operands, start = upload(np.concatenate(parts), device) if parts else None, 0
    for logits in chunks:
        yield readout.read(logits, kind, None if operands is None else operands[start : start + len(logits)])
        start += len(logits)


def _regrouped(chunks: Iterator[Tensor], wanted: list[_Wanted]) -> Iterator[Tensor]:
    """Each query's rows, in storage of their own, so that a sampler which keeps them holds no other request's."""
    rest = torch.empty(0)
    for item in wanted:
        pieces, missing = [], len(item.query.rows)
        while missing:
            rest = rest if len(rest) else next(chunks)
            pieces.append(rest[:missing])
            rest, missing = rest[missing:], missing - len(pieces[-1])
        yield torch.cat(pieces)


def _guided_logits(
    denoiser: Denoiser, hidden: Tensor, kind: Readout, wanted: list[_Wanted], most_rows: int
) -> Iterator[Tensor]:
    """[rows, vocabulary] for the queries of one readout, a chunk at a time."""
    states = np.fromiter(chain.from_iterable(item.states for item in wanted), dtype=np.int64)[None]  # [sequences, rows]
    if kind.cfg_scale:
        offsets = np.repeat([item.twin_offset for item in wanted], [len(item.states) for item in wanted])
        states = np.concatenate([states, states + offsets])
    chunks = -(-states.size // most_rows)
    size = -(-states.shape[1] // chunks)  # Even chunks: a short last one would read the whole head for a few rows.
    for start in range(0, states.shape[1], size):
        chunk = states[:, start : start + size].ravel()
        if (chunk[1:] > chunk[:-1]).all() or len(set(chunk.tolist())) == len(chunk):
            logits = denoiser.logits(hidden[upload(chunk, hidden.device)]).float()
        else:  # The choices of a question share their rows.
            distinct, repeats = np.unique(chunk, return_inverse=True)
            logits = denoiser.logits(hidden[upload(distinct, hidden.device)])[upload(repeats, hidden.device)].float()
        if kind.cfg_scale:
            conditional, unconditional = logits.chunk(2)
            logits = readout.guide(conditional, unconditional, kind.cfg_scale)
        yield logits
