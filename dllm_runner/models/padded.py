"""A network that takes padded batches, where ours take sequences end to end."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from dllm_runner.diffusion.queries import BlockGrid
from dllm_runner.models.attention_backends import without_cudnn
from dllm_runner.models.denoiser import Cache, Denoiser, Feed, upload

# What a call costs before its first token, in tokens. A CPU reads the weights and runs Python, which weighs the more
# the narrower the model. A GPU waits for its kernels to be launched.
_CALL_TOKENS = {"cpu": 24, "cuda": 2048}
_CALL_TOKENS_TIMES_WIDTH = 2**14


def cheapest_batches(lengths: Sequence[int], call_tokens: float) -> list[range]:
    """Of lengths in falling order, the runs with the fewest tokens in all, counting the padding and each call."""
    starts = np.flatnonzero(np.diff(lengths, prepend=-1))  # Equal lengths never gain by parting.
    bounds, longest = np.append(starts, len(lengths)), np.asarray(lengths)[starts]
    costs, previous = np.zeros(len(bounds)), [0] * len(bounds)
    for stop in range(1, len(bounds)):
        choices = costs[:stop] + longest[:stop] * (bounds[stop] - bounds[:stop]) + call_tokens
        previous[stop] = int(choices.argmin())
        costs[stop] = choices[previous[stop]]
    batches, stop = [], len(starts)
    while stop:
        batches.append(range(bounds[previous[stop]], bounds[stop]))
        stop = previous[stop]
    return batches[::-1]


class PaddedDenoiser(Denoiser):
    _pad_id: int
    call_tokens = 0.0  # At 0, only equal lengths share a call.

    @abstractmethod
    def _call(self, ids: Tensor, real: Tensor, grid: BlockGrid | None) -> Tensor:
        """[sequences, longest] in, and [sequences, longest, width] out. `real` is 0 at the padding."""

    def _allow_padding_if_hidden(self) -> None:
        if self._hides_padding():
            width = next(self.network.parameters()).shape[-1]
            self.call_tokens = _CALL_TOKENS[self.device.type] + _CALL_TOKENS_TIMES_WIDTH / width

    def encode(self, feeds: Sequence[Feed], cache: Cache | None = None) -> Tensor:
        states: dict[int, Tensor] = {}
        for batch in self._similar_lengths(feeds):
            hidden = self._run_body([feeds[index].tokens for index in batch], feeds[batch[0]].grid)
            sequences = np.repeat(np.arange(len(batch)), [len(feeds[index].rows) for index in batch])
            rows = [row for index in batch for row in feeds[index].rows]
            wanted = hidden[upload(sequences, hidden.device), upload(rows, hidden.device)]
            states.update(zip(batch, wanted.split([len(feeds[index].rows) for index in batch]), strict=True))
        return torch.cat([states[index] for index in range(len(feeds))])

    def _similar_lengths(self, feeds: Sequence[Feed]) -> Iterator[list[int]]:
        """Batches of indices, longest first."""
        order = sorted(range(len(feeds)), key=lambda index: (feeds[index].grid or (), -len(feeds[index].tokens)))
        for _, alike in groupby(order, lambda index: feeds[index].grid):
            members = list(alike)
            for batch in cheapest_batches([len(feeds[index].tokens) for index in members], self.call_tokens):
                yield members[batch.start : batch.stop]

    def _run_body(self, sequences: Sequence[Sequence[int]], grid: BlockGrid | None = None) -> Tensor:
        """[sequences, longest, width]. Padding goes on the right, so that positions stay as they are."""
        lengths = np.array(list(map(len, sequences)))
        real = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(real.shape, self._pad_id)
        ids[real] = np.concatenate(sequences)
        mask = upload(real.astype(np.int64), self.device)
        with without_cudnn():
            return self._call(upload(ids, self.device), mask, grid)

    def _hides_padding(self) -> bool:
        """Some classes ignore the attention mask, and some mix positions by convolution or Fourier transform."""
        short, long = list(range(10, 18)), list(range(10, 34))
        alone, padded = self._run_body([short])[0].float(), self._run_body([short, long])[0, : len(short)].float()
        tolerance = 1e-4 if self.dtype == torch.float32 else 5e-2
        return bool((alone - padded).norm() <= tolerance * alone.norm())
