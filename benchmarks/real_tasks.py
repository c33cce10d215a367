"""The engine against a peer, on ModernBERT-base and real prompts: python -m benchmarks.real_tasks [--dllm CHECKOUT]

The peer is dllm, or else the published loop and estimator, written plainly. Both sides get the same tokens, on the CPU.
The peer runs at the batch size that is fastest on the first documents. Loading is not timed.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from benchmarks import baseline
from benchmarks.peers import Dllm
from benchmarks.timing import Limit, answer_all, timed
from dllm_runner.diffusion.likelihood import Span
from dllm_runner.engine.engine import Engine
from dllm_runner.engine.requests import Generation, Request
from dllm_runner.lm_eval_internals import quiet_lm_eval
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.loading import Loader
from dllm_runner.models.placement import choose_placements
from dllm_runner.options import Options
from dllm_runner.run.model import open_model
from dllm_runner.tasks.catalog.selection import select
from dllm_runner.tasks.prompts.preparation import prepare_task

TINY = Path(__file__).parents[1] / "tests" / "tiny-models"
MODEL = "answerdotai/ModernBERT-base"
DRAWS, CANVAS, SEEDS = 32, 4, 3
BLOCK_WEIGHTS = 110_297_088  # In its linear layers, without the head's.


def load_engine(options: Options) -> Engine:
    checkpoint = open_checkpoint(options)
    return Engine.for_checkpoint(Loader().load(checkpoint, choose_placements(options)[0]), checkpoint)


def requests_for(task: str, options: Options, **changes: object) -> list[list[Request]]:
    with quiet_lm_eval(print):
        prepared = prepare_task(select([task]).tasks[task], replace(options, **changes), open_model(options))
    return [list(document.requests.values()) for document in prepared.documents]


class Published:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._mask_id = model, tokenizer.mask_token_id

    def loglikelihood(self, span: Span, draws: int, batch: int) -> float:
        return baseline.loglikelihood(self._forward, span, mask_id=self._mask_id, draws=draws, batch=batch)

    def generate(self, requests: Sequence[Generation]) -> object:
        sizes = {"canvas": requests[0].sampling.max_new_tokens, "block": requests[0].sampling.block_length}
        prompts, cpu = [request.prompt for request in requests], torch.device("cpu")
        return baseline.generate(self._forward, prompts, (), mask_id=self._mask_id, device=cpu, **sizes)

    def _forward(self, ids: torch.Tensor, real: torch.Tensor | None) -> torch.Tensor:
        return self._model(input_ids=ids, attention_mask=real).logits


class Bench:
    def __init__(self, data_dir: str | None, dllm: Path | None, dtype: str) -> None:
        self._options = Options(model=MODEL, device="cpu", data_dir=data_dir, dtype=dtype)
        self.engine = load_engine(self._options)
        parts = AutoModelForMaskedLM.from_pretrained(MODEL, dtype=dtype).eval(), AutoTokenizer.from_pretrained(MODEL)
        self.peer = Dllm(dllm, *parts) if dllm else Published(*parts)
        self._limit = Limit(self.engine.denoiser.device, self.engine.denoiser.dtype)

    def requests(self, task: str, **changes: object) -> list[list[Any]]:
        """Without BERT's closing token, for which dllm has no place."""
        return [list(map(_unclosed, group)) for group in requests_for(task, self._options, **changes)]

    def describe(self, ours: float, theirs: float, tokens: float) -> str:
        share = self._limit.share(2 * BLOCK_WEIGHTS * tokens, ours)
        return f"{theirs / ours:.2f}x ({ours:.1f} s against {theirs:.1f} s), {share:.0%} of the limit"


def _unclosed(request: Request) -> Request:
    if isinstance(request, Generation):
        return replace(request, suffix=())
    return replace(request, spans=tuple(span._replace(suffix=()) for span in request.spans))


def fastest(batches: Sequence[int], trial: Callable[[int], object]) -> int:
    return min(batches, key=lambda batch: timed(trial, batch)[0])


def one_token_choices(bench: Bench, documents: int) -> str:
    """One draw is exact, so the peer needs a batch of 1."""
    groups = bench.requests("mmlu_anatomy", limit=documents)
    ours, answers = timed(answer_all, bench.engine, groups)
    theirs, values = timed(lambda: [bench.peer.loglikelihood(item.spans[0], 1, 1) for each in groups for item in each])
    gap = max(abs(answer.loglikelihood - value) for answer, value in zip(answers, values, strict=True))
    tokens = sum(answer.cost.tokens_fed for answer in answers)
    return f"{bench.describe(ours, theirs, tokens)}; likelihoods differ by at most {gap:.0e}"


def long_choices(bench: Bench, documents: int, *, task: str) -> str:
    """The difference between two choices decides a question. Both sides are unbiased, so its error is its spread
    between seeds, whose square falls as the time grows.
    """
    groups = bench.requests(task, max_samples=documents, mc_num=DRAWS)
    spans = [request.spans[0] for group in groups for request in group]
    batch = fastest((8, 16, DRAWS), lambda size: [bench.peer.loglikelihood(span, DRAWS, size) for span in spans[:4]])
    ours, theirs, tokens, our_values, their_values = 0.0, 0.0, 0.0, [], []
    for seed in range(SEEDS):
        seeded = [[replace(request, seed=request.seed + seed) for request in group] for group in groups]
        seconds, answers = timed(answer_all, bench.engine, seeded)
        ours, tokens = ours + seconds / SEEDS, tokens + sum(answer.cost.tokens_fed for answer in answers) / SEEDS
        our_values.append([answer.loglikelihood for answer in answers])
        torch.manual_seed(seed)
        seconds, values = timed(lambda: [bench.peer.loglikelihood(span, DRAWS, batch) for span in spans])
        theirs += seconds / SEEDS
        their_values.append(values)
    sizes = list(map(len, groups))
    our_variance, their_variance = (variance_of_differences(values, sizes) for values in (our_values, their_values))
    return (
        f"{bench.describe(ours, theirs, tokens)}, at {DRAWS} draws and batch {batch}; "
        f"error in a difference {our_variance**0.5:.2f} against {their_variance**0.5:.2f}, "
        f"so {theirs * their_variance / (ours * our_variance):.1f}x at equal error"
    )


def variance_of_differences(values: list[list[float]], sizes: list[int]) -> float:
    """Between seeds, of the difference between two choices of one question. `values` has a row for each seed."""
    questions = np.split(np.transpose(values), np.cumsum(sizes)[:-1])
    return float(np.mean([np.var(a - b, ddof=1) for choices in questions for a, b in combinations(choices, 2)]))


def full_canvas(bench: Bench, documents: int) -> str:
    groups = bench.requests("gsm8k", limit=documents, max_new_tokens=CANVAS, until=[], logits_eos_inf=True)
    ours, answers = timed(answer_all, bench.engine, groups)
    assert all(answer.cost.forward_passes == CANVAS for answer in answers), "a reply stopped early"

    def generate(count: int, batch: int) -> None:
        for start in range(0, count, batch):
            bench.peer.generate([request for (request,) in groups[start : start + batch]])

    batch = fastest((1, 2), partial(generate, 2))
    tokens = sum(answer.cost.tokens_fed for answer in answers)
    return f"{bench.describe(ours, timed(generate, documents, batch)[0], tokens)}, at batch {batch}"


ROWS = {
    "mmlu_anatomy": one_token_choices,
    "arc_easy": partial(long_choices, task="arc_easy"),
    "piqa": partial(long_choices, task="piqa"),
    "gsm8k": full_canvas,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"Any of {', '.join(ROWS)}.")
    parser.add_argument("--data-dir")
    parser.add_argument("--dllm", type=Path, help="A checkout of ZHZisZZ/dllm.")
    parser.add_argument("--dtype", default="float32", help="Of both sides.")
    parser.add_argument("--documents", type=int, default=30)
    arguments = parser.parse_args()
    shared_bench = Bench(arguments.data_dir, arguments.dllm, arguments.dtype)
    for row in arguments.rows:
        print(f"{row}, {arguments.documents} documents: {ROWS[row](shared_bench, arguments.documents)}", flush=True)
