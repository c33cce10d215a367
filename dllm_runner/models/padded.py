"""A network that takes padded batches, where ours take sequences end to end."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from dllm_runner.diffusion.queries import BlockGrid
from dllm_runner.models.denoiser import Cache, Denoiser, Feed, upload

_MOST_PADDING = 0.03


class PaddedDenoiser(Denoiser):
    _pad_id: int
    _most_padding = 0.0

    @abstractmethod
    def _call(self, ids: Tensor, real: Tensor, grid: BlockGrid | None) -> Tensor:
        """[sequences, longest] in, and [sequences, longest, width] out. `real` is 0 at the padding."""

    def _allow_padding_if_hidden(self) -> None:
        self._most_padding = _MOST_PADDING if self._hides_padding() else 0.0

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
        """Batches of indices, longest first, each with only a few percent of padding."""
        batch: list[int] = []
        longest = tokens = 0
        for index in sorted(range(len(feeds)), key=lambda index: (feeds[index].grid or (), -len(feeds[index].tokens))):
            length = len(feeds[index].tokens)
            is_wasteful = longest * (len(batch) + 1) > (tokens + length) * (1 + self._most_padding)
            if batch and (is_wasteful or feeds[index].grid != feeds[batch[0]].grid):
                yield batch
                batch, longest, tokens = [], 0, 0
            batch.append(index)
            longest, tokens = max(longest, length), tokens + length
        yield batch

    def _run_body(self, sequences: Sequence[Sequence[int]], grid: BlockGrid | None = None) -> Tensor:
        """[sequences, longest, width]. Padding goes on the right, so that positions stay as they are."""
        lengths = np.array(list(map(len, sequences)))
        real = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(real.shape, self._pad_id)
        ids[real] = np.concatenate(sequences)
        mask = upload(real.astype(np.int64), self.device)
        return self._call(upload(ids, self.device), mask, grid)

    def _hides_padding(self) -> bool:
        """Some classes ignore the attention mask, and some mix positions by convolution or Fourier transform."""
        short, long = list(range(10, 18)), list(range(10, 34))
        alone, padded = self._run_body([short])[0].float(), self._run_body([short, long])[0, : len(short)].float()
        tolerance = 1e-4 if self.dtype == torch.float32 else 5e-2
        return bool((alone - padded).norm() <= tolerance * alone.norm())
