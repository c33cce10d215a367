"""A whole run of GSM8K against the bare engine, on the CPU: python -m benchmarks.whole_run

The run has a rank-16 LoRA on every projection, the dual cache, the task's scoring, a journal and its folder. The
weights and the questions' words are random. It is timed from the end of loading. `benchmarks.gpu` has the 8B shape.
"""

import json
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.random_llada import write_model
from benchmarks.real_tasks import load_engine, requests_for
from benchmarks.timing import answer_all, timed
from dllm_runner.models.checkpoint import Checkpoint, open_checkpoint
from dllm_runner.models.denoiser import Denoiser
from dllm_runner.models.loading import Loader
from dllm_runner.models.network import build_skeleton
from dllm_runner.models.placement import Placement
from dllm_runner.options import Options
from dllm_runner.run.evaluate import run_evaluation

RANK, SHOTS = 16, 5


class TimedLoader(Loader):
    def load(self, checkpoint: Checkpoint, placement: Placement) -> Denoiser:
        denoiser = super().load(checkpoint, placement)
        self.loaded_at = time.perf_counter()
        return denoiser


def write_adaptor(folder: Path, model: Path) -> None:
    shape, factors = open_checkpoint(Options(model=model)).architecture, {}
    assert shape
    for path, layer in build_skeleton(shape).named_modules():
        if isinstance(layer, torch.nn.Linear) and path.startswith(shape.names.layers):
            factors[f"base_model.model.{path}.lora_A.weight"] = 0.02 * torch.randn(RANK, layer.in_features)
            factors[f"base_model.model.{path}.lora_B.weight"] = 0.001 * torch.randn(layer.out_features, RANK)
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}))


def write_questions(folder: Path, count: int, prompts: tuple[int, int]) -> None:
    rng, splits = random.Random(0), ("train", "test")

    def words() -> str:
        return " ".join(f"w{word}" for word in rng.choices(range(2, 8192), k=rng.randint(*prompts) // (2 * SHOTS + 2)))

    folder.mkdir(parents=True)
    for split in splits:
        rows = ({"question": words(), "answer": f"{words()}\n#### 7"} for _ in range(count + SHOTS))
        (folder / f"{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    files = [{"split": split, "path": f"{split}.jsonl"} for split in splits]
    (folder / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': 'main', 'data_files': files}])}\n---\n"
    )


def measure(size: str, device: str, dtype: str, count: int, canvas: int, prompts: tuple[int, int]) -> str:
    with tempfile.TemporaryDirectory() as name:
        model, adaptor, data, output = (Path(name) / part for part in ("model", "adaptor", "data", "run"))
        model.mkdir()
        write_model(model, size, torch.device(device))
        write_adaptor(adaptor, model)
        write_questions(data / "openai" / "gsm8k", count, prompts)
        options = Options(
            model=model, tasks="gsm8k", data_dir=data, limit=count, max_new_tokens=canvas, cache="dual", device=device,
            dtype=dtype, show_progress=False,
        )  # fmt: skip
        groups, engine = requests_for("gsm8k", options), load_engine(options)
        answer_all(engine, groups[:1])
        bare = timed(answer_all, engine, groups)[0]
        del engine
        loader = TimedLoader()
        results = run_evaluation(replace(options, adaptor=adaptor, output=output), loader=loader)
        whole = time.perf_counter() - loader.loaded_at
    return (
        f"{bare / whole:.0%} of the bare engine's rate without an adaptor ({whole:.1f} s against {bare:.1f} s); "
        f"its passes take {results['cost']['gsm8k']['seconds'] / whole:.0%} of it"
    )


if __name__ == "__main__":
    print(measure("100M", "cpu", "bfloat16", 30, 64, (300, 600)))
