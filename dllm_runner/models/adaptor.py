"""Applies a PEFT LoRA adaptor. An adaptor that cannot be applied in full is refused.

The weights file decides which layers are adapted. A config's `target_modules` can match more layers than were trained:
LLaDA's head and its down projections are both named `ff_out`. PEFT does the low-rank arithmetic.
"""

import re
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dllm_runner.errors import UserError
from dllm_runner.models.hub_kernels import import_bitsandbytes
from dllm_runner.models.sources import ADAPTOR_CONFIG, ADAPTOR_WEIGHTS, Source, digest_files
from dllm_runner.models.stacked_experts import add_lora_to_stack, take_stacked_lora
from dllm_runner.models.weights import first_mismatch, plain_name, read_shapes, read_tensors

_PREFIX = "base_model.model."
_LOW_RANK = re.compile(r"(.+)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector(\.weight)?)")
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save|original_module|token_adapter|default)(?=\.|$)")
_STARTS_AT_ZERO = re.compile(r"\.lora_(B|embedding_A)(\.|$)")
_NEW_ROWS = "trainable_tokens_delta"
_ARITHMETIC = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "lora_bias")
# Settings that we apply, that matter only in training, or that the weights reflect. Any other that is set is refused.
_UNDERSTOOD = {
    *_ARITHMETIC,
    *("auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "eva_config", "exclude_modules"),
    *("fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern", "layers_to_transform"),
    *("lora_dropout", "megatron_core", "modules_to_save", "peft_type", "peft_version", "qalora_group_size"),
    *("revision", "runtime_config", "target_modules", "target_parameters", "task_type", "trainable_token_indices"),
}
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")
_INITS_THAT_PEFT_REPEATS = ("pissa", "olora")  # These subtract from the base, and do so again on loading.


@dataclass
class Adaptor:
    source: Source

    def __post_init__(self) -> None:
        self.source.require(ADAPTOR_CONFIG, "an adaptor")
        self.config = self.source.read_json(ADAPTOR_CONFIG)
        for key in ("rank_pattern", "alpha_pattern"):
            # With `target_parameters`, a linear layer goes by the name of its weight.
            patterns = (self.config.get(key) or {}).items()
            self.config[key] = {plain_name(name).removesuffix(".weight"): value for name, value in patterns}
        if "_niter_" in str(init := self.config.get("init_lora_weights")):
            raise UserError(
                f"The adaptor {self.source.name} was initialised with {init}, which subtracts a randomised SVD from "
                "the base. That cannot be repeated, so the adaptor fits only the residual model of its training. "
                "Use that as the base model, with init_lora_weights set to true. Or save the adaptor as plain LoRA, "
                "with PEFT's save_pretrained(path_initial_model_for_weight_conversion=...)."
            )
        unsupported = {key: value for key, value in self.config.items() if value and key not in _UNDERSTOOD}
        if (kind := self.config.get("peft_type")) != "LORA":
            unsupported = {"peft_type": kind}
        if init not in _INITS_THAT_KEEP_THE_BASE + _INITS_THAT_PEFT_REPEATS:
            unsupported["init_lora_weights"] = init
        for key, value in unsupported.items():
            raise self._unsupported(f"sets {key} to {value!r}")
        self._repeated_init = init if init in _INITS_THAT_PEFT_REPEATS else None

    @property
    def base(self) -> str | None:
        return self.config.get("base_model_name_or_path")

    def describe(self) -> dict[str, Any]:
        """The adaptor's entry in results.json."""
        return {"name": self.source.name, "path": str(self.source.folder), "base": self.base, "digest": self.digest}

    @cached_property
    def files(self) -> list[Path]:
        return self.source.weight_files(ADAPTOR_WEIGHTS)

    @cached_property
    def digest(self) -> str:
        return digest_files([*self.files, self.source.folder / ADAPTOR_CONFIG])

    def untrained_warnings(self) -> list[str]:
        """Warns of an untrained adaptor. LoRA starts with one factor of each update at zero."""
        starts = [tensor for name, tensor in read_tensors(self.files) if _STARTS_AT_ZERO.search(name)]
        if not starts or self._repeated_init or any(tensor.any() for tensor in starts):
            return []
        return [
            f"The adaptor {self.source.name} changes nothing in its LoRA layers: every lora_B is zero, as before "
            "training. Check that it was trained, and that this is the right checkpoint."
        ]

    def check_fits(self, skeleton: nn.Module, model_name: str) -> None:
        """Refuses a weight that does not fit the network. It reads only shapes, and changes `skeleton`."""
        tensors = {key: torch.empty(shape, device="meta") for key, shape in read_shapes(self.files).items()}
        if not tensors:
            raise UserError(
                f"The adaptor {self.source.name} holds no weights. Save it again, from outside torch.compile."
            )
        try:
            self._put_in(skeleton, tensors, merge=False)
        except _Misfit as misfit:
            raise UserError(
                f"The adaptor {self.source.name} does not fit {model_name}: {misfit}. "
                f"It needs the base that it was trained on ({self.base or 'not recorded'}), and its own config."
            ) from None

    def check_can_draft(self, attention_out: str) -> None:
        """A draft adaptor is switched on token by token, which only plain LoRA on the attention's output allows."""
        allowed = tuple(f".{attention_out}.lora_{factor}.weight" for factor in "AB")
        others = [name for name in read_shapes(self.files) if not name.endswith(allowed)]
        if others or self._repeated_init:
            raise UserError(
                f"The adaptor {self.source.name} is named as a draft adaptor, which must be plain LoRA on "
                f"{attention_out} alone, and it has {others[0] if others else self._repeated_init}. To apply it in "
                "every pass, rename its folder."
            )

    def apply(self, network: nn.Module, *, merge: bool) -> None:
        """Changes the network's layers, but writes into none of its tensors, which another network may share."""
        try:
            if self._repeated_init and getattr(network, "is_loaded_in_4bit", False):
                raise _Misfit(f"{self._repeated_init} changes the base's weights")
            # With `lora_bias`, the layer may have no bias to merge into.
            self._put_in(network, dict(read_tensors(self.files)), merge=merge and not self.config.get("lora_bias"))
        except _Misfit as misfit:  # `check_fits` has passed, so the quantisation is the cause.
            raise UserError(
                f"The adaptor {self.source.name} does not fit a 4-bit base: {misfit}. Leave load_in_4bit off."
            ) from None

    def _put_in(self, network: nn.Module, tensors: dict[str, Tensor], *, merge: bool) -> None:
        try:
            stacked = take_stacked_lora(tensors, self.config, network)
        except ValueError as error:
            raise _Misfit(error) from None
        if stacked and self._repeated_init:
            raise self._unsupported(f"has {self._repeated_init} on target_parameters")
        if low_rank := self._set_whole_weights(network, tensors):
            self._add_lora_with_peft(network, low_rank, merge=merge)
        for name, lora in stacked.items():
            add_lora_to_stack(network, name, lora)

    def _add_lora_with_peft(self, network: nn.Module, low_rank: dict[tuple[str, str], Tensor], *, merge: bool) -> None:
        import_bitsandbytes()
        import peft  # Slow to import.

        layers = {path: _find(network, path, "layer") for path, _ in low_rank}
        uses = Counter(id(weight) for _, weight in network.named_parameters(remove_duplicate=False))
        for path, layer in layers.items():
            if not isinstance(layer, nn.Linear | nn.Embedding):
                raise _Misfit(f"{path} is not a layer that LoRA applies to")
            # An embedding's A has a column for each token, and a head's B has a row for each.
            key, axis = ("lora_embedding_A", 1) if isinstance(layer, nn.Embedding) else ("lora_B.weight", 0)
            factor, rows = low_rank.get((path, key)), len(layer.weight)
            if factor is not None and rows == _vocabulary(network) != factor.shape[axis]:
                raise _unsaved_resize(f"its {path} has {factor.shape[axis]} tokens", rows)
            if self._repeated_init and uses[id(layer.weight)] > 1:
                raise self._unsupported(f"changed the tied weight {path} when it was initialised")
            if merge or self._repeated_init:
                # A copy also unties the head from the embedding, so that an update to one does not reach the other.
                layer.weight = nn.Parameter(layer.weight.clone(), requires_grad=False)
        is_skeleton = next(network.parameters()).is_meta
        config = peft.LoraConfig(
            target_modules="|".join(map(re.escape, layers)),
            init_lora_weights=is_skeleton or self._repeated_init or True,
            **{key: self.config[key] for key in _ARITHMETIC if self.config.get(key) is not None},
        )
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.filterwarnings("ignore", message=".*tie_word_embeddings")
            warnings.filterwarnings("ignore", message=".*_pattern keys did not match")  # They may name stacks.
            adapted = peft.get_peft_model(network, config)
            _fill_low_rank(network, low_rank)
            if merge:
                adapted.merge_and_unload()
        network.eval().requires_grad_(False)

    def _set_whole_weights(self, network: nn.Module, tensors: dict[str, Tensor]) -> dict[tuple[str, str], Tensor]:
        """Sets the weights that were saved whole, such as embeddings. Returns the LoRA factors, by layer and name."""
        low_rank, whole = {}, {}
        # Where PEFT saved a frozen original beside its trained copy, the copy comes later and wins.
        for key in sorted(tensors, key=lambda key: (".modules_to_save." in key, ".original_module." not in key)):
            name = _WRAPPERS.sub("", key).removeprefix(_PREFIX)
            if match := _LOW_RANK.fullmatch(name):
                low_rank[match[1], match[2]] = tensors[key]
            else:
                whole[name] = tensors[key]

        vocabulary = _vocabulary(network)
        # A module in `modules_to_save` was trained as a copy, tied to nothing. Any other weight keeps its ties.
        for name in sorted(whole, key=lambda name: (name.endswith(_NEW_ROWS), self._was_copied(name))):
            path, _, attribute = name.rpartition(".")
            layer = _find(network, path, "layer")
            if attribute == _NEW_ROWS:
                if (last := max(self._trained_rows(path))) >= len(layer.weight):
                    raise _unsaved_resize(f"it trained token {last}", len(layer.weight))
                rows = torch.tensor(self._trained_rows(path), device=layer.weight.device)
                layer.weight.data = layer.weight.index_copy(0, rows, whole[name].to(layer.weight))
                continue
            old = _find(network, name, "weight")
            new = whole[name].to(old)
            if new.shape != old.shape and (new.shape[1:] != old.shape[1:] or len(old) != vocabulary):
                raise _Misfit(f"its {name} is {list(new.shape)}, and the model's is {list(old.shape)}")
            if self._was_copied(name):
                setattr(layer, attribute, nn.Parameter(new, requires_grad=False))
            else:
                old.data = new

        for layer in network.modules():  # PEFT sizes its matrices from these.
            if isinstance(layer, nn.Embedding):
                layer.num_embeddings = len(layer.weight)
            elif type(layer) is nn.Linear:
                layer.out_features = len(layer.weight)
        return low_rank

    def _unsupported(self, what: str) -> UserError:
        return UserError(
            f"The adaptor {self.source.name} {what}, which is not supported. "
            "Merge it into its base with PEFT, and evaluate the merged model."
        )

    def _was_copied(self, weight_name: str) -> bool:
        return any(f"{module}." in weight_name for module in self.config.get("modules_to_save") or ())

    def _trained_rows(self, path: str) -> list[int]:
        rows = self.config["trainable_token_indices"]
        if isinstance(rows, dict):  # A tied head is saved too, under its own name, with the embedding's rows.
            return next((value for name, value in rows.items() if path.endswith(name)), next(iter(rows.values())))
        return rows


class _Misfit(Exception):
    """A saved weight does not fit the network."""


def _unsaved_resize(what: str, vocabulary: int) -> _Misfit:
    return _Misfit(
        f"{what}, and the model has {vocabulary}. If the embeddings were resized for training, the adaptor lacks "
        "them: save it with save_embedding_layers=True, or use the resized model as the base"
    )


def _vocabulary(network: nn.Module) -> int:
    return max(len(layer.weight) for layer in network.modules() if isinstance(layer, nn.Embedding))


def _fill_low_rank(network: nn.Module, low_rank: dict[tuple[str, str], Tensor]) -> None:
    def plain(name: str) -> str:
        return _WRAPPERS.sub("", name).removesuffix(".weight")

    slots = {plain(name): slot.data for name, slot in network.named_parameters() if ".lora_" in name}
    saved = {plain(f"{path}.{part}"): tensor for (path, part), tensor in low_rank.items()}
    shapes = ({name: list(tensor.shape) for name, tensor in side.items()} for side in (saved, slots))
    if mismatch := first_mismatch(*shapes):
        raise _Misfit(f"it has {mismatch}")
    for name, slot in slots.items():
        slot.copy_(saved[name])


def _find(network: nn.Module, path: str, what: str) -> Any:
    try:
        return attrgetter(path)(network)
    except AttributeError:
        raise _Misfit(f"the model has no {what} {path}") from None
