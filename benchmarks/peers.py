"""Other projects' own code, from a checkout, on our weights and tokens."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from benchmarks.random_llada import MASK_ID
from dllm_runner.diffusion.likelihood import Span
from dllm_runner.engine.requests import Generation
from dllm_runner.families.family import Architecture


class Dllm:
    """dllm's estimator and sampler, around a masked language model from transformers."""

    def __init__(self, checkout: Path, model: nn.Module, tokenizer: Any) -> None:
        # Its packages import every trainer and pipeline, and those need libraries that clash with ours.
        for name in ("dllm", "dllm.core", "dllm.utils"):
            sys.modules[name] = ModuleType(name)
            sys.modules[name].__path__ = [str(checkout.joinpath(*name.split(".")))]
        sys.modules["dllm.utils.configs"] = SimpleNamespace(ModelArguments=object)  # Only its loading needs them.
        harness = importlib.import_module("dllm.core.eval").MDLMEvalHarness
        self._harness = object.__new__(type("Harness", (harness,), {"device": torch.device("cpu")}))
        self._harness.model, self._harness.mask_id = model, tokenizer.mask_token_id
        tokenizer.eos_token = tokenizer.sep_token  # It pads with this.
        self._sampler = importlib.import_module("dllm.core.samplers").MDLMSampler(model, tokenizer)

    def loglikelihood(self, span: Span, draws: int, batch: int) -> float:
        """It has no place for tokens after the answer, so it is spared BERT's closing one."""
        self._harness.mc_num, self._harness.batch_size = draws, batch
        return self._harness._get_loglikelihood(torch.tensor(span.prompt), torch.tensor(span.answer))

    def generate(self, requests: Sequence[Generation]) -> object:
        sampling = requests[0].sampling
        sizes = {"max_new_tokens": sampling.max_new_tokens, "steps": sampling.steps}
        prompts = [list(request.prompt) for request in requests]
        return self._sampler.sample(prompts, block_size=sampling.block_length, **sizes)


class FastDllm:
    """Fast-dLLM's LLaDA and its loops, which decode one request at a time. They need einops."""

    def __init__(self, checkout: Path, network: nn.Module, shape: Architecture) -> None:
        folder = next(checkout.glob("**/llada/generate.py")).parent
        sys.path.insert(0, str(folder))
        self._loops, modeling = map(importlib.import_module, ("generate", "model.modeling_llada"))
        self._model = _authors_llada(modeling, network, shape)

    def generate(self, request: Generation) -> list[int]:
        def forward(ids: torch.Tensor, **arguments: Any) -> object:
            output = self._model(ids, **arguments)
            return SimpleNamespace(logits=output.logits, past_key_values=output.attn_key_values)

        sampling, forward.device = request.sampling, self._model.device
        loop = "generate" if sampling.cache == "none" else f"generate_with_{sampling.cache}_cache"
        prompt = torch.tensor([request.prompt], device=forward.device)
        sizes = {"steps": sampling.steps, "gen_length": sampling.max_new_tokens, "block_length": sampling.block_length}
        tokens, _ = getattr(self._loops, loop)(forward, prompt, mask_id=MASK_ID, **sizes)
        return tokens[0, len(request.prompt) :].tolist()


class DkvCache:
    """dKV-Cache's LLaDA and its Decode loop, which takes a batch of prompts of one length."""

    class _Enough(Exception):
        pass

    def __init__(self, checkout: Path, network: nn.Module, shape: Architecture) -> None:
        sys.path.insert(0, str(checkout))
        self._loop = importlib.import_module("generation_utils.llada_dkv_cache_decode")
        self.network = _authors_llada(importlib.import_module("models.modeling_llada_dkv_cache_decode"), network, shape)

    def generate(self, requests: Sequence[Generation], passes: int) -> list[list[int]]:
        """The canvases after some passes."""
        inputs: list[torch.Tensor] = []  # The first is the loop's whole sequence, which it fills in place.

        def forward(ids: torch.Tensor, **arguments: Any) -> object:
            if len(inputs) == passes:
                raise self._Enough
            inputs.append(ids)
            output = self.network(ids, **arguments)
            return SimpleNamespace(logits=output.logits, past_key_values=output.attn_key_values)

        for name in ("device", "set_qkv_cache", "get_pos_rotary_embedding_cache", "reset_pos_rotary_embedding_cache"):
            setattr(forward, name, getattr(self.network, name))
        sampling, prompts = requests[0].sampling, torch.tensor([request.prompt for request in requests])
        sizes = {"steps": sampling.steps, "gen_length": sampling.max_new_tokens, "block_length": sampling.block_length}
        with suppress(self._Enough):
            self._loop.generate(
                forward, None, prompts, mask_id=MASK_ID, enable_cache=True, cache_reloading_step=8, **sizes
            )
        return inputs[0][:, prompts.shape[1] :].tolist()


def _authors_llada(modeling: ModuleType, network: nn.Module, shape: Architecture) -> Any:
    """The LLaDA class of a project's copy of LLaDA's code, with our network's weights."""
    sizes = {"d_model": shape.width, "n_heads": shape.width // shape.head_width, "n_kv_heads": shape.kv_heads}
    sizes |= {"n_layers": shape.layers, "mlp_hidden_size": shape.mlp_width, "max_sequence_length": shape.max_length}
    sizes |= {"vocab_size": shape.vocabulary, "embedding_size": shape.vocabulary}
    dropouts = dict.fromkeys(("attention_dropout", "residual_dropout", "embedding_dropout"), 0.0)
    config = modeling.ModelConfig(
        **sizes, **dropouts, block_type="llama", activation_type="silu", layer_norm_type="rms", rope=True,
        rope_theta=shape.rope_theta, rms_norm_eps=shape.norm_eps, weight_tying=False, include_bias=False,
        init_device="meta",
    )  # fmt: skip
    model = modeling.LLaDAModel(config, init_params=False).eval()
    model.load_state_dict(network.get_submodule("model").state_dict(), assign=True)
    return model
