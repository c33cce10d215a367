"""The engine against the published loop, on ModernBERT-base and real prompts: python -m benchmarks.real_tasks

Both sides get the same tokens, in float32 on the CPU. Loading is not timed.
"""

import argparse
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForMaskedLM

from benchmarks import baseline
from benchmarks.timing import answer_all, timed
from dllm_runner import evaluate
from dllm_runner.engine.engine import Engine
from dllm_runner.engine.requests import Generation, Likelihood, Request
from dllm_runner.lm_eval_internals import quiet_lm_eval
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.loading import Loader
from dllm_runner.models.placement import choose_placements
from dllm_runner.options import Options
from dllm_runner.prompts.preparation import prepare_task
from dllm_runner.tasks.catalog.selection import select

TINY = Path(__file__).parents[1] / "tests" / "tiny-models"
DRAWS, DRAWS_A_PASS = 128, 32


class Bench:
    def __init__(self, data_dir: str | None) -> None:
        self.options = Options(model="answerdotai/ModernBERT-base", device="cpu", data_dir=data_dir)
        self.checkpoint = open_checkpoint(self.options)
        denoiser = Loader().load(self.checkpoint, choose_placements(self.options)[0])
        self.engine = Engine.for_checkpoint(denoiser, self.checkpoint)
        self._plain = AutoModelForMaskedLM.from_pretrained(self.options.model, dtype=torch.float32).eval()
        self._mask_id = self.checkpoint.tokenizer.mask_id

    def requests(self, task: str, **options: object) -> list[list[Request]]:
        with quiet_lm_eval(print):
            prepared = prepare_task(select([task]).tasks[task], replace(self.options, **options), self.checkpoint)
        return [list(document.requests.values()) for document in prepared.documents]

    def published_likelihood(self, request: Likelihood, draws: int) -> float:
        batch = min(draws, DRAWS_A_PASS)
        return baseline.loglikelihood(self._forward, request.spans[0], mask_id=self._mask_id, draws=draws, batch=batch)

    def published_replies(self, requests: list[Generation]) -> list[list[int]]:
        first, prompts = requests[0], [request.prompt for request in requests]
        sizes = {"canvas": first.sampling.max_new_tokens, "block": first.sampling.block_length}
        return baseline.generate(
            self._forward, prompts, first.suffix, mask_id=self._mask_id, device=torch.device("cpu"), **sizes
        )

    def _forward(self, ids: torch.Tensor, real: torch.Tensor | None) -> torch.Tensor:
        return self._plain(input_ids=ids, attention_mask=real).logits


def one_token_choices(bench: Bench, documents: int) -> str:
    groups = bench.requests("mmlu_anatomy", limit=documents)
    ours, answers = timed(answer_all, bench.engine, groups)
    theirs, values = timed(lambda: [bench.published_likelihood(request, 1) for group in groups for request in group])
    gap = max(abs(answer.loglikelihood - value) for answer, value in zip(answers, values, strict=True))
    return f"{theirs / ours:.1f}x ({ours:.1f} s against {theirs:.1f} s); likelihoods differ by at most {gap:.0e}"


def long_choices(bench: Bench, documents: int, *, task: str, mc_num: int, seeds: int = 4) -> str:
    """Both sides are unbiased, so their error is their spread: ours between seeds, theirs between their passes."""
    groups = bench.requests(task, max_samples=documents, mc_num=mc_num)
    ours, our_values = 0.0, []
    for seed in range(seeds):
        seeded = [[replace(request, seed=request.seed + seed) for request in group] for group in groups]
        seconds, answers = timed(answer_all, bench.engine, seeded)
        ours += seconds / seeds
        our_values.append([answer.loglikelihood for answer in answers])
    torch.manual_seed(0)
    passes, requests = DRAWS // DRAWS_A_PASS, [request for group in groups for request in group]
    theirs, their_values = timed(
        lambda: [[bench.published_likelihood(request, DRAWS_A_PASS) for _ in range(passes)] for request in requests]
    )
    our_error = statistics.mean(map(statistics.variance, zip(*our_values, strict=True))) ** 0.5
    their_error = (statistics.mean(map(statistics.variance, their_values)) / passes) ** 0.5
    return (
        f"{theirs / ours:.1f}x ({ours:.1f} s at mc_num {mc_num} against {theirs:.1f} s at {DRAWS}); "
        f"error {our_error:.2f} against {their_error:.2f}"
    )


def full_canvas(bench: Bench, documents: int) -> str:
    groups = bench.requests("gsm8k", limit=documents, max_new_tokens=16, until=[], logits_eos_inf=True)
    ours, answers = timed(answer_all, bench.engine, groups)
    assert all(answer.cost.forward_passes == 16 for answer in answers), "a reply stopped early"
    requests = [request for (request,) in groups]
    alone, _ = timed(lambda: [bench.published_replies([request]) for request in requests])
    together, _ = timed(bench.published_replies, requests)
    return (
        f"{min(alone, together) / ours:.2f}x ({ours:.1f} s against {alone:.1f} s at batch 1, {together:.1f} s batched)"
    )


def early_stop(_: Bench, documents: int) -> str:
    task = TINY / "tasks" / "toy_add.yaml"
    results = evaluate(
        TINY / "tiny-llada", task, limit=documents, max_new_tokens=32, block_length=8, show_progress=False
    )
    cost = results["cost"]["toy_add"]
    return f"{(cost['forward_passes'] + cost['shared_passes']) / documents:.1f} passes a document against 32"


ROWS = {
    "mmlu_anatomy": (one_token_choices, 135),
    "arc_easy": (partial(long_choices, task="arc_easy", mc_num=128), 6),
    "piqa": (partial(long_choices, task="piqa", mc_num=112), 6),
    "gsm8k": (full_canvas, 2),
    "toy_add": (early_stop, 100),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"Any of {', '.join(ROWS)}.")
    parser.add_argument("--data-dir")
    arguments = parser.parse_args()
    shared_bench = Bench(arguments.data_dir)
    for row in arguments.rows:
        measure, count = ROWS[row]
        print(f"{row}, {count} documents: {measure(shared_bench, count)}", flush=True)
