"""A training in the shape that dllm's scripts give it (examples/a2d, commit ca17675), on a tiny model."""

import json
import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny


class A2DConfig(transformers.Qwen3Config):
    model_type = "a2d-qwen3"


class A2DModel(transformers.Qwen3ForCausalLM):
    """Qwen3 with full attention."""

    def forward(self, input_ids, labels=None, attention_mask=None):
        everything = torch.zeros(len(input_ids), 1, *[input_ids.shape[1]] * 2)
        return super().forward(input_ids, attention_mask=everything, labels=labels)


def load(folder):
    model = A2DModel.from_pretrained(folder, config=A2DConfig.from_pretrained(folder), dtype=torch.float32)
    return model, transformers.Qwen2TokenizerFast.from_pretrained(folder)


def trainer(folder, **of_dllm):
    """Two steps, then an evaluation and a checkpoint. `of_dllm` are the fields that dllm adds to the arguments."""
    model, tokenizer = load(tiny.model("a2d-qwen3"))
    schedule = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "save_only_model": True}
    arguments = transformers.TrainingArguments(str(folder), use_cpu=True, report_to="none", **schedule)
    vars(arguments).update(of_dllm)
    rows = [dict.fromkeys(("input_ids", "labels"), tokenizer("Q: What colour is the fox?").input_ids)] * 2
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer)


def save_arguments(folder, **arguments):
    """training_args.bin. A script defines the class itself, and sets `group_by_length` only for chats."""
    kind = type("TrainingArguments", (SimpleNamespace,), {"__module__": "__main__"})
    with mock.patch.object(sys.modules["__main__"], "TrainingArguments", kind, create=True):
        values = {"group_by_length": False, "right_shift_logits": False} | arguments
        torch.save(kind(**values), folder / "training_args.bin")


def save(folder, steps=(10, 20), max_steps=20, model="a2d-qwen3", **arguments):
    """checkpoint-N for each step, and then checkpoint-final, which has no trainer_state.json. Steps differ a little."""
    for name, step in [*((step, step) for step in steps), ("final", max_steps)]:
        checkpoint = shutil.copytree(tiny.model(model), folder / f"checkpoint-{name}", dirs_exist_ok=True)
        weights = load_file(f"{tiny.model(model)}/model.safetensors")
        scaled = {key: weight * (1 - step / 1000) for key, weight in weights.items()}
        save_file(scaled, checkpoint / "model.safetensors", metadata={"format": "pt"})
        save_arguments(checkpoint, **arguments)
        if name != "final":
            (checkpoint / "trainer_state.json").write_text(json.dumps({"global_step": step, "max_steps": max_steps}))
    return folder
