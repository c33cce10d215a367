"""Fast-dLLM v2: Qwen2.5 with block-causal attention, which still predicts each position from the one before it."""

from functools import partial

from dllm_runner.families.configs import read_as
from dllm_runner.families.family import Family

FAST_DLLM_V2 = Family(
    name="fast_dllm_v2",
    config_types=("fast_dllm_qwen",),
    converted_from=("qwen2",),
    read_architecture=partial(read_as, "qwen2"),
    variant=lambda config, _training: {"block_length": config.get("bd_size", 32)},
    end_of_turn=("<|im_end|>",),
    mask="|<MASK>|",
    adds_mask=True,
    is_chat=True,
    shift=1,
    block_causal="sequence",
    pads_last_block=True,
    schedule="sub_blocks",
    defaults={"sub_block_length": 8},
    unused=("steps",),
    confidence_after_filters=True,
)
