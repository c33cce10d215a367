"""Block diffusion: python -m benchmarks.block_causal

SDAR's shape with random weights and blocks of 4: about 100M in float32 on one thread of a CPU, by the process's CPU
time. `benchmarks.gpu` has the 8B. The authors' loop runs at batch size 1, so a few requests stand for all.
"""

import random
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from benchmarks.random_llada import MASK_ID, random_engine
from benchmarks.timing import answer_all, timed
from dllm_runner.diffusion.likelihood import Span
from dllm_runner.diffusion.queries import BlockGrid, Tokens
from dllm_runner.diffusion.sampling import Sampling
from dllm_runner.engine.engine import Engine
from dllm_runner.engine.requests import Generation, Likelihood
from dllm_runner.families.family import Architecture
from dllm_runner.models.attention_backends import without_cudnn
from dllm_runner.models.denoiser import Feed

BLOCK = 4
_rng = random.Random(0)


def seconds_of(engine: Engine, work: Callable[[], object]) -> float:
    started, (wall, _) = time.process_time(), timed(work)
    return wall if engine.denoiser.device.type == "cuda" else time.process_time() - started


def words(count: int) -> Tokens:
    return tuple(_rng.choices(range(2, 8192), k=count))


def ours(engine: Engine, prompts: list[Tokens], length: int) -> float:
    sampling = Sampling(max_new_tokens=length, steps=length, block_length=BLOCK)
    groups = [[Generation(prompt=prompt, sampling=sampling)] for prompt in prompts]
    return seconds_of(engine, lambda: answer_all(engine, groups)) / len(prompts)


@torch.no_grad()
def authors_loop(network: Any, prompt: Tokens, length: int) -> list[int]:
    """Static decoding: one pass stores the prompt, and each block takes a pass a token and one more to store it."""
    cache, weight, reply = DynamicCache(), network.model.norm.weight, []

    def run(ids: torch.Tensor, *, store: bool, rows: int = 0) -> torch.Tensor:
        start = cache.get_seq_length()
        blocks = torch.arange(start + len(ids), device=ids.device) // BLOCK
        mask = torch.where(blocks <= blocks[start:, None], 0, -torch.inf).to(weight.dtype)[None, None]
        logits = network(ids[None], mask, past_key_values=cache, use_cache=True, logits_to_keep=rows).logits[0]
        if not store:
            cache.crop(-len(ids))
        return logits

    run(torch.tensor(prompt, device=weight.device), store=True, rows=1)
    for _ in range(length // BLOCK):
        block = torch.full((BLOCK,), MASK_ID, device=weight.device)
        for _ in range(BLOCK):
            confidence, proposals = run(block, store=False).float().softmax(-1).max(-1)
            best = confidence.masked_fill(block != MASK_ID, -1).argmax()
            block[best] = proposals[best]
        run(block, store=True, rows=1)
        reply += block.tolist()
    return reply


def in_transformers(engine: Engine, shape: Architecture) -> Any:
    """Qwen3's or Llama's class, around our own embedding and linear layers, and with the same weights in its norms."""
    config = AutoConfig.for_model(
        "qwen3" if shape.has_qk_norms else "llama",
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_width,
        vocab_size=shape.vocabulary,
        max_position_embeddings=shape.max_length,
        rms_norm_eps=shape.norm_eps,
        rope_theta=shape.rope_theta,
    )
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(config)
    body = engine.denoiser.network.get_submodule(shape.names.layers.removesuffix(".layers"))
    network.lm_head = engine.denoiser.network.get_submodule(shape.names.head)
    for name, layer in list(network.model.named_modules()):
        if isinstance(layer, torch.nn.Linear | torch.nn.Embedding):
            network.model.set_submodule(name, body.get_submodule(name))
        elif name.endswith("norm"):
            layer.weight = body.get_submodule(name).weight
    network.model.rotary_emb = type(network.model.rotary_emb)(network.config).to(engine.denoiser.device)
    return network.eval()


def against_the_authors(engine: Engine, shape: Architecture, count: int, length: int, theirs: int = 2) -> str:
    prompts, network = [words(256) for _ in range(count)], in_transformers(engine, shape)
    sampling = Sampling(max_new_tokens=2 * BLOCK, steps=2 * BLOCK, block_length=BLOCK)
    (warm,) = answer_all(engine, [[Generation(prompt=prompts[0], sampling=sampling)]])
    same = warm.trace and warm.trace.tokens == authors_loop(network, prompts[0], 2 * BLOCK)
    mine = ours(engine, prompts, length)
    with without_cudnn():  # The authors use flash-attn, which has no plans to make.
        plain = seconds_of(engine, lambda: [authors_loop(network, each, length) for each in prompts[:theirs]]) / theirs
    return (
        f"{count} prompts of 256, {length} new: {mine:.2f} s a request, the authors' loop {plain:.2f} s, "
        f"{plain / mine:.1f}x; {'the same' if same else 'OTHER'} first tokens"
    )


def sharing(engine: Engine, count: int) -> None:
    common = words(512)
    shared, apart = (
        ours(engine, [start() + words(64) for _ in range(count)], 32) for start in (lambda: common, lambda: words(512))
    )
    print(
        f"512 of 576 tokens in common: {shared:.2f} s a request, with none {apart:.2f} s, {apart / shared:.1f}x",
        flush=True,
    )


@torch.no_grad()
def choices(engine: Engine) -> None:
    """Whole sequences end with the block that is scored. All masks of a block cost the same, so one is timed."""
    context, denoiser = words(256), engine.denoiser
    request = Likelihood(spans=(), mc_num=128, block_length=BLOCK)
    group = [replace(request, spans=(Span(context, words(16), ()),)) for _ in range(4)]
    answers: list[Any] = []
    mine = seconds_of(engine, lambda: answers.extend(answer_all(engine, [group])))
    masks = sum(answer.cost.forward_passes for answer in answers)
    feeds = [Feed(context + words(BLOCK * blocks), [256], grid=BlockGrid(BLOCK, 0)) for blocks in (1, 2, 3, 4)]
    whole = seconds_of(engine, lambda: denoiser.logits(denoiser.encode(feeds))) / len(feeds) * masks
    print(f"Four choices of 16 after 256: {mine:.2f} s, {masks} whole sequences {whole:.1f} s, {whole / mine:.0f}x")


if __name__ == "__main__":
    torch.set_num_threads(1)
    small = random_engine("SDAR-100M", torch.device("cpu"), torch.float32, packed=True)
    print(against_the_authors(*small, 32, 128), flush=True)
    sharing(small[0], 32)
    choices(small[0])
