"""One forward pass: the inputs go through the body, the wanted rows through the head, and the readings to the host."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dllm_runner.diffusion import readout
from dllm_runner.diffusion.queries import Logits, Lookup, Propose, Query, Reading, Readout, Shortlists, Tokens
from dllm_runner.engine.jobs import Job
from dllm_runner.engine.prefixes import Wish
from dllm_runner.engine.scheduler import Input
from dllm_runner.errors import UserError
from dllm_runner.models.denoiser import Cache, Denoiser, Feed, upload
from dllm_runner.models.placement import dtype_name
from dllm_runner.wording import flag


class _Wanted(NamedTuple):
    job: Job
    query_index: int
    states: Sequence[int]  # Where the query's rows are among the pass's hidden states.
    twin_offset: int  # Under guidance, the distance from those states to the unconditional sequence's.

    @property
    def query(self) -> Query:
        return self.job.queries[self.query_index]


class Transfer:
    """The copy of a pass's readings from the device to the host."""

    def __init__(self, values: Tensor, *, is_queued: bool) -> None:
        """With `is_queued`, the copy is queued on the GPU now, so that it does not wait behind a later pass."""
        self._values, self._copied = values, None
        if is_queued and values.is_cuda:
            self._values, self._copied = values.to("cpu", non_blocking=True), torch.cuda.Event()
            self._copied.record(torch.cuda.current_stream(values.device))

    def wait(self) -> np.ndarray:
        if self._copied:
            self._copied.synchronize()
        return self._values.cpu().numpy()


class Pass:
    """The constructor queues the pass on the device. It changes no job, so a failed pass can be tried again."""

    @torch.no_grad()  # Not inference mode, since a live model could not train with tensors that it cached in that.
    def __init__(
        self,
        denoiser: Denoiser,
        batch: list[Input],
        encode: Callable[[list[Wish]], Tensor],
        mask_id: int,
        logit_rows: int,
    ) -> None:
        self.batch, self._dtype = batch, denoiser.dtype
        wishes, by_readout = _plan(batch, mask_id)
        # A model's own class runs its head together with its body.
        with denoiser.float32_head(at_any_cost=any(isinstance(kind, Lookup) for kind in by_readout)):
            hidden = encode(wishes)
        self._logits: list[tuple[Job, int, Tensor]] = []
        self._tables: list[tuple[tuple[int, int], list[_Wanted]]] = []  # For each readout: its shape, and its queries.
        chunks: list[Tensor] = []
        checks: list[Tensor] = []
        for kind, wanted in by_readout.items():
            logits = _guided_logits(denoiser, hidden, kind, wanted, logit_rows)
            if isinstance(kind, Logits):
                for item, rows_of_logits in zip(wanted, _regrouped(logits, wanted), strict=True):
                    checks.append((rows_of_logits.sum() * 0)[None])  # NaN unless all are finite.
                    self._logits.append((item.job, item.query_index, readout.ban(rows_of_logits, kind.banned_ids)))
            else:
                parts = list(_read(denoiser, logits, kind, wanted, hidden.device))
                chunks += (part.flatten() for part in parts)
                self._tables.append(((sum(map(len, parts)), parts[0].shape[1]), wanted))
        self.transfer = Transfer(torch.cat([*chunks, *checks]), is_queued=denoiser.overlaps_passes)

    def readings(self, values: np.ndarray) -> Iterator[tuple[Job, int, Reading | Shortlists | Tensor]]:
        """Splits the transferred values into a reading for each query that waited for this batch."""
        if np.isnan(values).any():
            is_hooked = any(entry.query.inside and entry.query.inside.hooks for entry in self.batch)
            remedy = "bfloat16 or float32" if self._dtype == torch.float16 else "float32"
            raise UserError(
                f"The model's logits are NaN or infinite in {dtype_name(self._dtype)}. "
                + ("Check that the sampler's hooks leave `layer.hidden` finite. " if is_hooked else "")
                + ("" if self._dtype == torch.float32 else f"Try {flag('dtype', remedy)}. ")
                + "If training diverged, the weights themselves are broken: evaluate an earlier checkpoint."
            )
        yield from self._logits
        for (rows, columns), wanted in self._tables:
            table, values = values[: rows * columns].reshape(rows, columns), values[rows * columns :]
            readings = readout.split_table(table, (len(item.states) for item in wanted))
            yield from ((item.job, item.query_index, reading) for item, reading in zip(wanted, readings, strict=True))


def _plan(batch: list[Input], mask_id: int) -> tuple[list[Wish], dict[Readout, list[_Wanted]]]:
    wishes: list[Wish] = []
    by_readout: dict[Readout, list[_Wanted]] = defaultdict(list)
    first_state, kind, alike = 0, None, list[_Wanted]()
    for entry in batch:
        rows = entry.query.rows
        if len(entry.waiting) > 1:
            rows = sorted({row for job, index in entry.waiting for row in job.queries[index].rows})
        wishes.append(Wish(entry.waiting, 0, entry.query, entry.query.tokens, rows))
        if entry.sequences > 1:
            wishes.append(Wish(entry.waiting, 1, entry.query, _unconditional(entry.query, mask_id), rows))
        states = range(first_state, first_state + len(rows))
        for job, index in entry.waiting:
            query = job.queries[index]
            own = states if query.rows is rows else [states[bisect_left(rows, row)] for row in query.rows]
            if query.readout is not kind:
                kind, alike = query.readout, by_readout[query.readout]
            alike.append(_Wanted(job, index, own, len(rows)))
        first_state += len(rows) * entry.sequences
    return wishes, by_readout


def whole_attention_feeds(wishes: list[Wish]) -> Iterator[Feed]:
    for waiting, twin, query, tokens, rows in wishes:
        slot = waiting[0][0].slots[query.member] if query.window else None
        if inside := query.inside:
            assert inside.keys is not None and inside.fed is not None
            indices = inside.keys[inside.fed]
            fed = tuple(map(tokens.__getitem__, indices.tolist()))
            yield Feed(fed, indices.searchsorted(rows).tolist(), 0, slot and slot[: len(inside.keys)], inside=inside)
        elif (window := query.window) and slot:
            start, offset, length = window.start, len(query.before), len(query.before) + len(tokens)
            fed = tokens[start - offset : window.stop - offset]
            yield Feed(fed, [row - start for row in rows], start, slot[twin * length : (twin + 1) * length], query.grid)
        else:
            yield Feed(query.before + tokens, rows, grid=query.grid)


def encode_in_pieces(denoiser: Denoiser, feeds: list[Feed], cache: Cache, most_tokens: int) -> Tensor:
    """Encodes block-causal feeds at most `most_tokens` at a time, so a long prompt needs no more working memory."""
    if sum(len(feed.tokens) for feed in feeds) <= most_tokens:
        return denoiser.encode(feeds, cache)
    calls: list[list[Feed]] = []
    room = 0
    for feed in feeds:  # In order, since a feed may read the keys of an earlier one.
        for piece in _pieces(feed, most_tokens):
            if len(piece.tokens) > room:
                calls.append([])
                room = most_tokens
            calls[-1].append(piece)
            room -= len(piece.tokens)
    states = []
    for call in calls:
        wanted = sum(len(piece.rows) for piece in call)
        call[-1] = call[-1]._replace(rows=[*call[-1].rows, 0])  # `encode` needs at least one wanted row.
        states.append(denoiser.encode(call, cache)[:wanted].clone())  # The next call may overwrite its result.
    return torch.cat(states)


def _pieces(feed: Feed, most_tokens: int) -> Iterator[Feed]:
    """Cuts a feed between blocks. The wanted rows, and those that hooks see, all stay in the last piece."""
    assert feed.grid and feed.slot is not None
    while len(feed.tokens) > most_tokens:
        stop = max(feed.grid.start_of(feed.start + most_tokens), feed.grid.stop_of(feed.start))
        if (cut := min(stop, feed.grid.start_of(feed.start + min(feed.rows))) - feed.start) <= 0:
            break
        yield feed._replace(tokens=feed.tokens[:cut], rows=[], slot=feed.slot[: feed.start + cut], inside=None)
        feed = feed._replace(tokens=feed.tokens[cut:], rows=[row - cut for row in feed.rows], start=feed.start + cut)
    yield feed


def _unconditional(query: Query, mask_id: int) -> Tokens:
    tokens = [mask_id] * len(query.tokens[: query.prompt_length]) + list(query.tokens[query.prompt_length :])
    for position in query.fixed:
        tokens[position] = mask_id
    return tuple(tokens)


def _read(
    denoiser: Denoiser, chunks: Iterator[Tensor], kind: Propose | Lookup, wanted: list[_Wanted], device: torch.device
) -> Iterator[Tensor]:
    """For each chunk, the table that `readout.read` makes of it."""
    parts = [item.query.operands for item in wanted if item.query.operands is not None]
    operands, start = upload(np.concatenate(parts), device) if parts else None, 0
    for logits in chunks:
        own = None if operands is None else operands[start : start + len(logits)]
        yield readout.read(logits, kind, own, denoiser.steps.keep_nucleus)
        start += len(logits)


def _regrouped(chunks: Iterator[Tensor], wanted: list[_Wanted]) -> Iterator[Tensor]:
    """Each query's logits as a separate tensor, so that a sampler which keeps them keeps no other request's alive."""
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
    """The logits for the queries of one readout, in chunks of [rows, vocabulary]."""
    states = np.fromiter(chain.from_iterable(item.states for item in wanted), dtype=np.int64)[None]  # [sequences, rows]
    if kind.cfg_scale:
        offsets = np.repeat([item.twin_offset for item in wanted], [len(item.states) for item in wanted])
        states = np.concatenate([states, states + offsets])
    chunks = -(-states.size // most_rows)
    size = -(-states.shape[1] // chunks)  # Even chunks: a short last one would read the whole head for a few rows.
    for start in range(0, states.shape[1], size):
        chunk = states[:, start : start + size].ravel()
        if (chunk[1:] > chunk[:-1]).all() or len(set(chunk.tolist())) == len(chunk):
            logits = _head(denoiser, hidden, chunk, kind)
        else:  # The choices of a question share their rows.
            distinct, repeats = np.unique(chunk, return_inverse=True)
            logits = _head(denoiser, hidden, distinct, kind)[upload(repeats, hidden.device)]
        if kind.cfg_scale:
            conditional, unconditional = logits.chunk(2)
            logits = readout.guide(conditional, unconditional, kind.cfg_scale)
        yield logits


def _head(denoiser: Denoiser, hidden: Tensor, states: np.ndarray, kind: Readout) -> Tensor:
    """A likelihood always gets float32 logits. In 16 bits a question's choices often tie, and the first would win."""
    with denoiser.float32_head(at_any_cost=isinstance(kind, Lookup)):
        return denoiser.logits(hidden[upload(states, hidden.device)]).float()
