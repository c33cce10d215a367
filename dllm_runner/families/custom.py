"""Any other masked diffusion model, run by its own class. The user's options say how it attends and predicts."""

from dllm_runner.families.family import Family

CUSTOM = Family(
    name="custom", runs_own_class=True, end_of_turn=("<|eot_id|>", "<|im_end|>"), pads_last_block=True, can_cache=False
)
