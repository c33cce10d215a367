"""SDAR, and TraDo, which is trained from it: Qwen3 with block-causal attention."""

import re
from functools import partial
from typing import Any

from dllm_runner.families.family import Family
from dllm_runner.families.llama_like import read_as

_BLOCK = 4
# After the model's own name, or at the end. In "run-b16-lr2e-4" it is more likely a batch size.
_BLOCK_IN_NAME = re.compile(r"(?:(?:sdar|trado|chat).*?[-_.]|-(?=b\d+$))b(\d{1,3})(?![a-z\d])")


def _variant(config: dict[str, Any], _training: dict[str, Any]) -> dict[str, Any]:
    """Those that were trained on longer blocks are named like SDAR-8B-Chat-b32."""
    named = next(filter(None, map(_BLOCK_IN_NAME.search, config["names"])), None)
    return {"block_length": int(named[1]) if named else config.get("block_size", _BLOCK)}


SDAR = Family(
    name="sdar",
    config_types=("sdar",),
    converted_from=("qwen3",),
    read_architecture=partial(read_as, "qwen3"),
    variant=_variant,
    end_of_turn=("<|im_end|>",),
    padding="<|endoftext|>",
    mask="<|MASK|>",
    adds_mask=True,
    is_chat=True,
    block_causal="sequence",
    block_length=_BLOCK,
    schedule="at_least_even",
    unused=("cache",),
    confidence_after_filters=True,
)
