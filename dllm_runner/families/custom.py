"""Any other masked diffusion model, run by its own class. The user says what its config does not."""

from dllm_runner.families.family import Family

CUSTOM = Family(name="custom", end_of_turn=("<|eot_id|>", "<|im_end|>"), can_cache=False, runs_own_class=True)
