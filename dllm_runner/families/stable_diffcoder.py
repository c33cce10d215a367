"""Stable-DiffCoder: Llama with block-causal attention. Only the name of its class tells it from a plain Llama."""

from functools import partial
from typing import Any

from dllm_runner.families.configs import LLAMA_KEYS, read_as
from dllm_runner.families.family import Family


def _claims(config: dict[str, Any]) -> bool:
    classes = (*(config.get("architectures") or ()), *(config.get("auto_map") or {}).values())
    return any("stablediffcoder" in str(name).lower() for name in classes)


STABLE_DIFFCODER = Family(
    name="stable_diffcoder",
    config_types=("llama",),
    claims=_claims,
    config_keys=LLAMA_KEYS,
    read_architecture=partial(read_as, "llama"),
    follows_tokenizer=True,
    end_of_turn=(),
    mask="<[MASK_TOKEN]>",
    block_causal="sequence",
    block_length=4,
    unused=("cache",),
    trained_length=8192,
)
