"""Nemotron's modes: python -m benchmarks.nemotron

About 100M random weights in float32 on one thread of a CPU, by the process's CPU time: 32 prompts of 256 tokens, and
128 new. The baselines run transformers' Llama with the same weights, once on torch's own linear layers, as their users
do, and once on our packed ones, which leaves only what batching and the loop gain.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache

from benchmarks.block_causal import in_transformers, seconds_of, words
from benchmarks.random_llada import MASK_ID, random_engine
from benchmarks.timing import answer_all
from dllm_runner.diffusion.queries import Tokens
from dllm_runner.diffusion.sampling import Sampling
from dllm_runner.engine.engine import Engine
from dllm_runner.engine.requests import Generation

Replies = list[list[int]]


def ours(engine: Engine, prompts: list[Tokens], length: int, mode: str, block: int) -> list[Any]:
    sampling = Sampling(max_new_tokens=length, steps=length, block_length=block, mode=mode)
    answers = answer_all(engine, [[Generation(prompt=prompt, sampling=sampling)] for prompt in prompts])
    return [answer.trace and answer.trace.tokens for answer in answers]


@torch.no_grad()
def authors_loop(network: Any, prompts: list[Tokens], length: int, block_length: int) -> Replies:
    """One prompt at a time. A causal pass gives each block's first token, and every other token takes a pass."""
    replies = []
    for prompt in prompts:
        cache, block, reply = DynamicCache(), torch.tensor(prompt), []
        for _ in range(length // block_length):
            first = network(block[None], past_key_values=cache, use_cache=True, logits_to_keep=1).logits[0, 0].argmax()
            block = torch.tensor([first, *[MASK_ID] * (block_length - 1)])
            both_ways = torch.zeros(1, 1, block_length, cache.get_seq_length() + block_length)
            for _ in range(block_length - 1):
                logits = network(block[None], both_ways, past_key_values=cache, use_cache=True).logits[0]
                cache.crop(-block_length)
                confidence, proposals = logits.softmax(-1).max(-1)
                best = confidence.masked_fill(block != MASK_ID, -1).argmax()
                block[best] = proposals[best]
            reply += block.tolist()
        replies.append(reply)
    return replies


def transformers_generate(network: Any, prompts: list[Tokens], length: int) -> Replies:
    """All the prompts as one batch."""
    ids = torch.tensor(prompts)
    settings = {"max_new_tokens": length, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return network.generate(ids, attention_mask=torch.ones_like(ids), **settings)[:, ids.shape[1] :].tolist()


def per_request(engine: Engine, work: Callable[[], list[Any]]) -> tuple[float, list[Any]]:
    replies: list[Any] = []
    return seconds_of(engine, lambda: replies.extend(work())) / len(replies), replies


def main(count: int = 32, length: int = 128) -> None:
    torch.set_num_threads(1)
    engine, shape = random_engine("Nemotron-100M", torch.device("cpu"), torch.float32, packed=True)
    unpacked = random_engine("Nemotron-100M", torch.device("cpu"), torch.float32)[0]
    networks = {"torch's layers": in_transformers(unpacked, shape), "our layers": in_transformers(engine, shape)}
    prompts = [words(256) for _ in range(count)]
    ours(engine, prompts[:1], 2, "autoregressive", 1)

    def report(name: str, mine: tuple[float, list[Any]], work: Callable[[], Replies]) -> None:
        seconds, replies = per_request(engine, work)
        same = sum(a == b for a, b in zip(mine[1], replies, strict=False))
        print(
            f"  {name}: {seconds:.2f} s, {seconds / mine[0]:.2f}x; {same} of {len(replies)} replies equal", flush=True
        )

    mine = per_request(engine, partial(ours, engine, prompts, length, "autoregressive", 1))
    print(f"Autoregressive: {mine[0]:.2f} s a request", flush=True)
    for layers, network in networks.items():
        for batch in (8, 16, count):
            work = partial(transformers_generate, network, prompts[:batch], length)
            report(f"generate on {layers}, at batch {batch}", mine, work)
    for block in (8, 32):  # That of the authors' evaluation scripts, and the default.
        mine = per_request(engine, partial(ours, engine, prompts, length, "diffusion", block))
        print(f"Diffusion in blocks of {block}: {mine[0]:.2f} s a request", flush=True)
        for layers, network in networks.items():
            report(f"the authors' loop on {layers}", mine, partial(authors_loop, network, prompts[:2], length, block))


if __name__ == "__main__":
    main()
