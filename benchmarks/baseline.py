"""The published algorithms, written plainly: full logits, every step and every draw."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from dllm_runner.diffusion.likelihood import Span
from dllm_runner.diffusion.queries import Tokens
from dllm_runner.families.family import Architecture

Forward = Callable[[Tensor, Tensor | None], Tensor]  # Ids and attention mask to [batch, sequence, vocabulary].


@torch.no_grad()
def generate(
    forward: Forward,
    prompts: Sequence[Tokens],
    suffix: Tokens,
    *,
    mask_id: int,
    canvas: int,
    block: int,
    device: torch.device,
) -> list[list[int]]:
    """LLaDA's loop at temperature 0 and one token a step, on one batch, padded on the right."""
    rows = [torch.tensor([*prompt, *[mask_id] * canvas, *suffix]) for prompt in prompts]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)
    columns = torch.arange(ids.shape[1], device=device)
    starts = torch.tensor([len(prompt) for prompt in prompts], device=device)[:, None]
    real = columns < starts + canvas + len(suffix) if len(set(map(len, prompts))) > 1 else None
    for step in range(canvas):
        logits = forward(ids, real)
        proposals = logits.argmax(-1, keepdim=True)
        confidence = logits.softmax(-1).gather(-1, proposals)[..., 0]
        allowed = (ids == mask_id) & (columns < starts + (step // block + 1) * block)
        best = confidence.masked_fill(~allowed, -1).argmax(-1, keepdim=True)
        ids.scatter_(1, best, proposals[..., 0].gather(1, best))
    return [row[len(prompt) : len(prompt) + canvas] for row, prompt in zip(ids.tolist(), prompts, strict=True)]


@torch.no_grad()
def loglikelihood(forward: Forward, span: Span, *, mask_id: int, draws: int, batch: int) -> float:
    """LLaDA's estimator: each batch spreads its mask sizes evenly, and weighs a draw of k masks by n / k."""
    length, start = len(span.answer), len(span.prompt)
    answer = torch.tensor(span.answer).expand(batch, -1)
    total = 0.0
    for _ in range(draws // batch):
        sizes = (torch.randint(length, ()) + (torch.arange(batch) * length / batch).round().long()) % length + 1
        masked = torch.rand(batch, length).argsort(-1) < sizes[:, None]
        ids = torch.tensor([*span.prompt, *span.answer, *span.suffix]).repeat(batch, 1)
        ids[:, start : start + length][masked] = mask_id
        losses = functional.cross_entropy(
            forward(ids, None)[:, start : start + length][masked], answer[masked], reduction="none"
        )
        total -= float((losses * (length / sizes).repeat_interleave(sizes)).sum())
    return total / draws


def plain_llada(network: nn.Module, shape: Architecture) -> Forward:
    """A LLaDA network in ordinary batched PyTorch, with rotary positions in float32 as published."""
    model = network.get_submodule("model.transformer")
    frequencies = shape.rope_theta ** (-torch.arange(0, shape.head_width, 2) / shape.head_width)
    angles = torch.outer(torch.arange(shape.max_length), frequencies).repeat(1, 2).to(model.wte.weight.device)
    cosines, sines = angles.cos(), angles.sin()

    def split(states: Tensor) -> Tensor:
        return states.unflatten(-1, (-1, shape.head_width)).transpose(1, 2)

    def rotate(heads: Tensor) -> Tensor:
        exact, length = heads.float(), heads.shape[2]
        first, second = exact.chunk(2, dim=-1)
        return (exact * cosines[:length] + torch.cat([-second, first], dim=-1) * sines[:length]).to(heads.dtype)

    def forward(ids: Tensor, real: Tensor | None) -> Tensor:
        hidden, mask = model.wte(ids), None if real is None else real[:, None, None]
        for layer in model.blocks.children():
            normed = layer.attn_norm(hidden)
            queries, keys, values = (split(project(normed)) for project in (layer.q_proj, layer.k_proj, layer.v_proj))
            attended = functional.scaled_dot_product_attention(rotate(queries), rotate(keys), values, mask)
            hidden = hidden + layer.attn_out(attended.transpose(1, 2).flatten(2))
            normed = layer.ff_norm(hidden)
            hidden = hidden + layer.ff_out(functional.silu(layer.ff_proj(normed)) * layer.up_proj(normed))
        return model.ff_out(model.ln_f(hidden))

    return forward
