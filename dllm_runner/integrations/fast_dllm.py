"""The `model_args` of Fast-dLLM's scripts, which reuse LLaDA's and Dream's model names with other meanings."""

import logging
from typing import Any, NamedTuple

from dllm_runner.errors import UserError
from dllm_runner.integrations.model_args import FAST_DLLM_NAMES, switch

logger = logging.getLogger(__name__)
_DREAM_THRESHOLD = 0.9


class Habits(NamedTuple):
    """What those scripts do to a generation prompt on their own, without lm-eval's `--apply_chat_template`."""

    user_turn: bool = False  # The whole prompt, examples included, is one turn under the chat template.
    whole_humaneval: bool = False  # HumanEval's stop strings are ignored.


def habits(model_name: str, arguments: dict[str, Any], chat: bool) -> Habits:
    if chat:
        return Habits()
    if model_name == "dream":
        return Habits(user_turn=bool(switch(arguments, "apply_chat_template")))
    is_instruct = model_name == "llada_dist" and "instruct" in str(arguments.get("model_path")).lower()
    if not (is_instruct and arguments.keys() & set(FAST_DLLM_NAMES)):
        return Habits()
    logger.warning("As in Fast-dLLM's script, an instruct model gets each generation prompt as one user turn.")
    return Habits(user_turn=True, whole_humaneval=True)


def in_our_words(model_name: str, arguments: dict[str, Any], habits: Habits) -> dict[str, Any]:
    """Replaces the arguments that only Fast-dLLM has by ours. show_speed is dropped, since we always show it."""
    spent = (*FAST_DLLM_NAMES, *(("apply_chat_template", "add_bos_token") if habits.user_turn else ()))
    ours = {name: value for name, value in arguments.items() if name not in spent}
    cached, dual = switch(arguments, "use_cache"), switch(arguments, "dual_cache")
    if cached is not None and "cache" in ours:
        raise UserError("use_cache and cache set the same thing. Keep one of them.")
    if cached:
        ours["cache"] = "dual" if dual else "prefix"
    elif dual:
        logger.warning("As in Fast-dLLM, dual_cache does nothing without use_cache=True.")
    if arguments.get("save_dir"):
        logger.warning("Nothing is written to save_dir. To keep replies and resume, pass --use_cache PATH.")

    if ours.get("alg") == "confidence_threshold":
        ours = {"threshold": _DREAM_THRESHOLD} | ours | {"alg": "low_confidence"}
        if not cached:
            logger.warning("The threshold works in blocks here. Without a cache, Fast-dLLM's Dream has another rule.")
    elif model_name == "dream" and arguments.keys() & set(FAST_DLLM_NAMES):
        if ours.pop("threshold", None) is not None:
            logger.warning("As in Fast-dLLM's Dream, threshold does nothing without alg=confidence_threshold.")
        if cached and ours.pop("alg", "entropy") != "entropy":
            logger.warning("As in Fast-dLLM's Dream, a cache ranks by entropy whatever alg says.")
    return ours
