"""Any transformers masked language model as a denoiser."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dllm_runner.models.denoiser import Cache, Denoiser, Feed, upload
from dllm_runner.patching import patched

_MOST_PADDING = 0.03


class MaskedLM(Denoiser):
    def __init__(self, network: Any, pad_id: int) -> None:
        super().__init__(network, network.get_input_embeddings())
        self._model, self._body, self._pad_id = network, network.base_model, pad_id
        with torch.no_grad():
            ids = torch.arange(1, 9, device=self.device)[None]
            self._body_output = self._body(input_ids=ids)
            self._most_padding = _MOST_PADDING if self._hides_padding() else 0.0

    @property
    def working_bytes_per_token(self) -> int:
        return 4 * 32 * self._body_output[0].shape[-1]

    def encode(self, feeds: Sequence[Feed], cache: Cache | None = None) -> Tensor:
        states: dict[int, Tensor] = {}
        for batch in self._similar_lengths(feeds):
            hidden = self._run_body([feeds[index].tokens for index in batch])
            sequences = np.repeat(np.arange(len(batch)), [len(feeds[index].rows) for index in batch])
            rows = [row for index in batch for row in feeds[index].rows]
            wanted = hidden[upload(sequences, hidden.device), upload(rows, hidden.device)]
            states.update(zip(batch, wanted.split([len(feeds[index].rows) for index in batch]), strict=True))
        return torch.cat([states[index] for index in range(len(feeds))])

    def logits(self, hidden: Tensor) -> Tensor:
        # Each model class assembles its head in its own way. Running the whole model, with the body's answer given
        # in advance, works for all of them.
        given = replace(self._body_output, last_hidden_state=hidden[None])
        placeholder = torch.zeros(1, len(hidden), dtype=torch.long, device=self.device)
        with (
            patched(self._body, forward=lambda *_, **__: given),
            # No attention runs here, but under flash-attn an older ModernBERT would pad the rows again.
            patched(self._model.config, _attn_implementation_internal="eager"),
        ):
            # The class's forward, since a trainer wraps the instance's in mixed precision.
            return type(self._model).forward(self._model, input_ids=placeholder).logits[0]

    def _similar_lengths(self, feeds: Sequence[Feed]) -> Iterator[list[int]]:
        """Batches of indices, longest first, each with only a few percent of padding."""
        batch: list[int] = []
        longest = tokens = 0
        for index in sorted(range(len(feeds)), key=lambda index: -len(feeds[index].tokens)):
            length = len(feeds[index].tokens)
            if batch and longest * (len(batch) + 1) > (tokens + length) * (1 + self._most_padding):
                yield batch
                batch, longest, tokens = [], 0, 0
            batch.append(index)
            longest, tokens = max(longest, length), tokens + length
        yield batch

    def _run_body(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """[sequences, longest, width]. Padding goes on the right, so that positions stay as they are."""
        lengths = np.array(list(map(len, sequences)))
        real = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(real.shape, self._pad_id)
        ids[real] = np.concatenate(sequences)
        mask = upload(real.astype(np.int64), self.device)
        return self._body(input_ids=upload(ids, self.device), attention_mask=mask)[0]

    def _hides_padding(self) -> bool:
        """Some models mix positions outside attention, by convolution or Fourier transform, and see the padding."""
        short, long = list(range(10, 18)), list(range(10, 34))
        alone, padded = self._run_body([short])[0].float(), self._run_body([short, long])[0, : len(short)].float()
        tolerance = 1e-4 if self.dtype == torch.float32 else 5e-2
        return bool((alone - padded).norm() <= tolerance * alone.norm())
