"""A live model: one that is already in memory, such as during training. Evaluating it leaves it unchanged."""

import json
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dllm_runner.errors import UserError, explain
from dllm_runner.models.checkpoint import Checkpoint, open_checkpoint
from dllm_runner.models.denoiser import Denoiser, Feed
from dllm_runner.models.loading import make_denoiser
from dllm_runner.models.placement import Placement
from dllm_runner.models.sources import TRAINING_ARGUMENTS, Source
from dllm_runner.models.training import is_from_dllm, read_training_arguments
from dllm_runner.options import Options, names_with
from dllm_runner.options.declaring import Trait

LIVE_DIGEST = "live-"
_SAVE_IT = "Save a checkpoint, and evaluate that folder."


@dataclass(frozen=True)
class LiveModel:
    network: Any
    folder: Path  # Holds its config and tokenizer, so that they are read like any checkpoint's. It has no weights.

    @property
    def name(self) -> str:
        return f"a live {type(self.network).__name__}"

    @property
    def placement(self) -> Placement:
        weights = list(self.network.parameters())
        devices = tuple(dict.fromkeys(weight.device for weight in weights))
        return Placement(devices, weights[0].dtype, bool(getattr(self.network, "is_loaded_in_4bit", False)))

    def open_checkpoint(self, options: Options) -> Checkpoint:
        for name in names_with(Trait.WEIGHTS):
            if name in options.given():
                raise UserError(f"A live model is evaluated as it is, so {name} does not apply. Leave it out.")
        # The model's code is running already, so there is nothing left to trust.
        checkpoint = open_checkpoint(replace(options, trust_remote_code=True), Source(self.name, self.folder))
        checkpoint.digest = f"{LIVE_DIGEST}{uuid.uuid4().hex}"  # Its weights change, so no saved answer is reused.
        return checkpoint

    @torch.no_grad()
    def make_denoiser(self, checkpoint: Checkpoint) -> Denoiser:
        """We call the model's layers ourselves, so this first checks the result against its own forward pass."""
        if checkpoint.family.runs_own_class or checkpoint.family.transformers_class:  # Their own forward is used.
            return make_denoiser(self.network, checkpoint)
        ids = tuple(range(10, 26))
        try:
            denoiser = make_denoiser(self.network, checkpoint)
            ours = denoiser.logits(denoiser.encode([Feed(ids, list(range(len(ids))))])).float().cpu()
        except (AttributeError, TypeError) as error:
            raise UserError(f"{self.name} lacks a layer of its family ({explain(error)}). {_SAVE_IT}") from error
        inputs = {"input_ids": torch.tensor([ids], device=denoiser.device)}
        if checkpoint.architecture and checkpoint.architecture.needs_attention_mask:
            inputs["attention_mask"] = torch.zeros(
                1, 1, len(ids), len(ids), dtype=denoiser.dtype, device=denoiser.device
            )
        # The class's forward, since a trainer wraps the instance's in mixed precision.
        output = type(self.network).forward(self.network, **inputs)
        theirs = output.logits[0].float().cpu()
        if (ours - theirs).norm() > (1e-3 if denoiser.dtype == torch.float32 else 0.1) * theirs.norm():
            raise UserError(f"{self.name} does not compute what a {checkpoint.family.name} model does. {_SAVE_IT}")
        return denoiser


@contextmanager
def borrow(model: Any, tokenizer: Any, training_arguments: Any = None) -> Iterator[LiveModel]:
    """Puts a model in evaluation mode until the block ends. `training_arguments` are those of its Trainer, if any."""
    network = _unwrap(model)
    if not hasattr(tokenizer, "save_pretrained"):
        raise UserError("A live model needs its tokenizer. Pass tokenizer=.")
    modes = {layer: layer.training for layer in model.modules()}
    try:
        model.eval()
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "live")  # A folder's name counts as evidence of what kind of model it holds.
            folder.mkdir()
            tokenizer.save_pretrained(folder)
            config = network.config.to_dict() if hasattr(getattr(network, "config", None), "to_dict") else {}
            config.pop("quantization_config", None)  # Its own layers handle the quantisation.
            config["_name_or_path"] = getattr(network, "name_or_path", "")  # It may say that this is a chat model.
            (folder / "config.json").write_text(json.dumps(config, default=str))
            # Only dllm's trainers record the family, the block length and the shift.
            if is_from_dllm(record := _training_record(training_arguments, config["_name_or_path"])):
                torch.save(record, folder / TRAINING_ARGUMENTS)
            yield LiveModel(network, folder)
    finally:
        for layer, training in modes.items():
            layer.training = training


def _training_record(arguments: Any, loaded_from: str) -> dict[str, Any]:
    """As `read_training_arguments`: from dllm's trainer if it is running, else from the folder of the first weights."""
    values = {name: value for name, value in getattr(arguments, "__dict__", {}).items() if type(value) in (int, bool)}
    if is_from_dllm(values):
        return values | {"from_script": type(arguments).__module__ == "__main__"}
    return read_training_arguments(Source(loaded_from, Path(loaded_from))) if loaded_from else {}


def _unwrap(model: Any) -> Any:
    """Removes the wrappers of DDP, torch.compile and PEFT. LoRA stays applied, since PEFT puts it inside the layers."""
    if not isinstance(model, nn.Module):
        raise UserError(f"model must be a folder, a Hub id or a torch module, not {type(model).__name__}.")
    sharded = any(type(layer).__name__.startswith(("FullySharded", "FSDP")) for layer in model.modules())
    if sharded or any(weight.is_meta or hasattr(weight, "ds_id") for weight in model.parameters()):
        raise UserError(f"The live model's weights are sharded or offloaded. {_SAVE_IT}")
    from accelerate.utils import extract_model_from_parallel  # Slow to import.

    network = extract_model_from_parallel(model)
    network = getattr(network, "_orig_mod", network)
    if hasattr(network, "get_base_model"):
        settings = network.active_peft_config
        if settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None):
            raise UserError("The live model's adaptor acts outside its layers, which is not supported. Use plain LoRA.")
        network = network.get_base_model()
    return network
