"""Loads a checkpoint's weights and adaptor into a denoiser."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dllm_runner.errors import UserError
from dllm_runner.families.family import Architecture
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.models.denoiser import Denoiser
from dllm_runner.models.eight_bit import check_products
from dllm_runner.models.encoder_decoder import EncoderDecoder
from dllm_runner.models.fast_steps import fastest_steps
from dllm_runner.models.fitting import check_ways_to_fit, weights_do_not_fit
from dllm_runner.models.hub_kernels import import_bitsandbytes
from dllm_runner.models.kernels import prepare_products
from dllm_runner.models.linear import lighten_lora, set_lora_aside_for_drafts
from dllm_runner.models.masked_lm import MaskedLM
from dllm_runner.models.network import TransformerLayer, build_skeleton, stack_layers
from dllm_runner.models.own_class import OwnClass
from dllm_runner.models.placement import Placement, free_bytes, spread_layers
from dllm_runner.models.stacked_experts import split_experts
from dllm_runner.models.transformer import Transformer
from dllm_runner.models.weights import first_mismatch, read_shapes, read_tensors
from dllm_runner.wording import flag


def check_weights(checkpoint: Checkpoint) -> None:
    """Refuses weights that do not fit the config, the adaptor or the tokenizer. Reads only their shapes."""
    shapes = read_shapes(checkpoint.files)
    skeleton: Any
    if checkpoint.architecture:
        shapes = {name: list(tensor.shape) for name, tensor in split_experts(read_tensors(checkpoint.files))}
        architecture = _as_saved(checkpoint.architecture, shapes)
        skeleton = build_skeleton(architecture)
        if mismatch := first_mismatch(shapes, {name: list(slot.shape) for name, slot in skeleton.named_parameters()}):
            raise UserError(
                f"{checkpoint.source.name} has {mismatch}. "
                "Use the config.json and the weights of one whole model, with any adaptor merged in."
            )
        embedding, head = map(skeleton.get_submodule, (architecture.names.embedding, architecture.names.head))
        if checkpoint.adaptor and checkpoint.adaptor_drafts:
            checkpoint.adaptor.check_can_draft(architecture.names.attention_out)
    elif checkpoint.adaptor and not checkpoint.family.runs_own_class:
        from dllm_runner.models.pretrained import build_pretrained_skeleton  # Imports transformers, which is slow.

        skeleton = build_pretrained_skeleton(checkpoint)
        embedding, head = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    else:
        return
    if checkpoint.adaptor:
        checkpoint.adaptor.check_fits(skeleton, checkpoint.source.name)
    if len(embedding.weight) != len(head.weight):
        raise UserError(
            f"The embedding has {len(embedding.weight)} tokens and the head has {len(head.weight)}. "
            "If they were resized for training, save both, with save_embedding_layers=True or modules_to_save."
        )
    _check_tokenizer(checkpoint, len(embedding.weight))


def check_placement(checkpoint: Checkpoint, placement: Placement) -> None:
    check_ways_to_fit(checkpoint, placement)
    family = checkpoint.family
    if placement.eight_bits and (family.runs_own_class or family.transformers_class):
        raise UserError(
            f"dtype {placement.eight_bits} is not for {family.name} models. Choose another {flag('dtype')}."
        )
    if "graphs" in placement.experimental and not checkpoint.architecture:
        raise UserError(f"graphs is not for {family.name} models. Leave it out of {flag('experimental')}.")
    if "overlap" in placement.experimental and family.transformers_class:
        raise UserError(f"overlap is not for {family.name} models. Leave it out of {flag('experimental')}.")
    if placement.eight_bits and checkpoint.architecture and checkpoint.architecture.routing:
        raise UserError(
            f"dtype {placement.eight_bits} does not quantise experts, which are nearly all of a {family.name} model, "
            f"so it would gain nothing. Choose another {flag('dtype')}."
        )


class Loader:
    """Loads denoisers. With `keep_base`, the base stays in memory, and loading it again reads only the adaptor."""

    def __init__(self, keep_base: bool = False) -> None:
        self.keep_base = keep_base
        self._bases: dict[tuple[object, ...], nn.Module] = {}

    def load(self, checkpoint: Checkpoint, placement: Placement) -> Denoiser:
        check_placement(checkpoint, placement)
        if placement.eight_bits:
            check_products(placement.eight_bits, placement.devices[0], placement.dtype)
        try:
            network = self._base(checkpoint, placement)
            if checkpoint.adaptor and checkpoint.adaptor_drafts:
                checkpoint.adaptor.apply(network, merge=False)
                set_lora_aside_for_drafts(network, placement.dtype)
            elif checkpoint.adaptor:
                checkpoint.adaptor.apply(network, merge=placement.merges_adaptors)
                lighten_lora(network, placement.dtype)
        except torch.OutOfMemoryError as error:
            raise weights_do_not_fit(checkpoint, placement) from error
        for layer in network.modules():
            # On some CPUs bitsandbytes would repack the weights for a bfloat16 kernel, which fails on some widths.
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
        if not checkpoint.family.runs_own_class:  # A model's own class may rely on its layers being plain.
            prepare_products(network, placement)
        denoiser = make_denoiser(network, checkpoint)
        denoiser.overlaps_passes = "overlap" in placement.experimental
        denoiser.uses_graphs = "graphs" in placement.experimental
        return denoiser

    def _base(self, checkpoint: Checkpoint, placement: Placement) -> nn.Module:
        if not self.keep_base:
            return _load_base(checkpoint, placement)
        key = (checkpoint.digest, placement)
        if key not in self._bases:
            self._bases.clear()  # First, so that two bases are never in memory together.
            self._bases[key] = _load_base(checkpoint, placement)
        return _share(self._bases[key])


def make_denoiser(network: nn.Module, checkpoint: Checkpoint) -> Denoiser:
    denoiser: Denoiser
    if checkpoint.architecture:
        denoiser = layered_denoiser(network, checkpoint.architecture)
    elif checkpoint.family.runs_own_class:
        denoiser = OwnClass(
            network,
            (*checkpoint.special("pad"), checkpoint.tokenizer.mask_id)[0],
            is_bidirectional=not checkpoint.family.block_causal,
        )
    elif checkpoint.family.transformers_class:
        denoiser = EncoderDecoder(network)
    else:
        denoiser = MaskedLM(network, pad_id=checkpoint.special("pad", "mask")[0])
    _check_tokenizer(checkpoint, denoiser.vocabulary)
    return denoiser


def layered_denoiser(network: nn.Module, architecture: Architecture) -> Denoiser:
    # A live model's layers belong to another class and may mix dtypes, so they get the portable steps.
    if not any(isinstance(layer, TransformerLayer) for layer in network.modules()):
        return Transformer(network, architecture)
    devices = {weight.device for weight in network.parameters()}
    dtype = network.get_parameter(f"{architecture.names.final_norm}.weight").dtype
    return Transformer(network, architecture, fastest_steps(architecture, devices, dtype))


def _load_base(checkpoint: Checkpoint, placement: Placement) -> nn.Module:
    if not checkpoint.architecture:
        from dllm_runner.models.pretrained import load_network

        return load_network(checkpoint, placement)
    architecture = _as_saved(checkpoint.architecture, read_shapes(checkpoint.files))
    return fill_network(architecture, split_experts(read_tensors(checkpoint.files)), placement)


def fill_network(architecture: Architecture, tensors: Iterable[tuple[str, Tensor]], placement: Placement) -> nn.Module:
    """Builds the network. Each tensor goes straight to its device, in its final dtype or quantised."""
    network, devices = build_skeleton(architecture), placement.devices
    homes = spread_layers(network, TransformerLayer, list(map(free_bytes, devices))) if len(devices) > 1 else {"": 0}
    for name, tensor in tensors:
        device = next(devices[home] for path, home in homes.items() if not path or f"{name}.".startswith(f"{path}."))
        path, _, attribute = name.rpartition(".")
        layer = network.get_submodule(path)
        in_layer = path.startswith(architecture.names.layers)
        is_exact = getattr(layer, "keeps_float32", False)
        if (
            placement.load_in_4bit
            and in_layer
            and isinstance(layer, nn.Linear)
            and attribute == "weight"
            and not is_exact
        ):
            network.set_submodule(path, _quantised(layer, tensor.to(placement.dtype), device))
            continue
        # Swapping in place keeps a tied head tied. Copying unmaps the file, which a trainer may overwrite.
        weight = nn.Parameter(
            tensor.to(device, torch.float32 if is_exact else placement.dtype, copy=True), requires_grad=False
        )
        torch.utils.swap_tensors(network.get_parameter(name), weight)
    network.is_loaded_in_4bit = placement.load_in_4bit  # type: ignore[assignment]  # PEFT looks for this.
    stack_layers(network, architecture, projections=not placement.merges_adaptors)  # Merging replaces weights.
    return network


def _quantised(layer: nn.Linear, weight: Tensor, device: torch.device) -> nn.Module:
    """The layer in NF4 with double quantisation, as QLoRA trainers load their base."""
    import_bitsandbytes()
    from bitsandbytes.nn import Linear4bit, Params4bit

    nf4: dict[str, Any] = {"quant_type": "nf4", "compress_statistics": True}
    result = Linear4bit(layer.in_features, layer.out_features, False, compute_dtype=weight.dtype, device="meta", **nf4)
    result.weight = Params4bit(weight, requires_grad=False, module=result, **nf4).to(device)
    result.bias = layer.bias
    return result.eval()


def _as_saved(architecture: Architecture, shapes: dict[str, list[int]]) -> Architecture:
    """Takes the vocabulary and the tying from the weights, since trainers change those without updating the config."""
    names = architecture.names
    return replace(
        architecture,
        vocabulary=shapes.get(f"{names.embedding}.weight", [architecture.vocabulary])[0],
        tied_head=architecture.tied_head and f"{names.head}.weight" not in shapes,
    )


def _check_tokenizer(checkpoint: Checkpoint, vocabulary: int) -> None:
    if (highest := max(checkpoint.tokenizer.mask_id, *checkpoint.tokenizer.known_ids)) >= vocabulary:
        raise UserError(
            f"The {checkpoint.origins['tokenizer']}'s tokenizer has ids up to {highest}, and the embedding has only "
            f"{vocabulary} rows. If tokens were added in training, save the resized embedding and head too."
        )


def _share(network: nn.Module) -> nn.Module:
    """A copy of the network with new layers and parameters, which share the original's storage."""
    memo = {id(buffer): buffer for buffer in network.buffers()}
    for weight in network.parameters():  # A quantised weight is of its own class, and no adaptor replaces it.
        memo[id(weight)] = nn.Parameter(weight.data, requires_grad=False) if type(weight) is nn.Parameter else weight
    return copy.deepcopy(network, memo)
