"""A diffusion model for Lighteval, with the decoding settings that LLaDA-8B-Instruct has for GSM8K.

lighteval custom GSAI-ML/LLaDA-8B-Instruct examples/lighteval_model.py "gsm8k|4"
"""

from typing import Any, ClassVar

# The module, and not its class: Lighteval takes the first model class that it finds in this file.
from dllm_runner.integrations import lighteval


class Model(lighteval.DiffusionModel):
    options: ClassVar[dict[str, Any]] = {"recipe": "llada-8b-instruct", "recipe_task": "gsm8k_cot"}
