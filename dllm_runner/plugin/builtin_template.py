"""Templates saved by the app's built-in Diffusion LLM Evaluator, whose values did not all mean what they say."""

from typing import Any

from dllm_runner.plugin.fields import BUILTIN_FIELDS, FIELDS, TYPED_TASKS

_FAMILIES = ("bert", "dream", "llada")
_OUR_FIELDS = FIELDS.keys() - {"model", "adaptor", TYPED_TASKS, *BUILTIN_FIELDS}


def is_builtin_template(saved: dict[str, Any]) -> bool:
    """The built-in plugin saved all its fields and no others. Our form adds its own, even to such a template."""
    return saved.keys() >= set(BUILTIN_FIELDS) and saved["model_type"] in _FAMILIES and not saved.keys() & _OUR_FIELDS


def keep_builtin_meaning(saved: dict[str, Any], family: str) -> tuple[dict[str, Any], list[str]]:
    """Drops the values that the built-in plugin did not take literally. Also returns a log line for each."""
    reasons = {}
    if saved["model_type"] != family:
        reasons["model_type"] = f"this is a {family} model, and the built-in dropdown always saved its default"
    if _is_zero(saved["num_fewshot"]):
        reasons["num_fewshot"] = "it meant each task's own number of examples"
    if _is_zero(saved["limit"]):
        reasons["limit"] = "it meant everything"
    for name in ("block_length", "cfg_scale") if family == "dream" else ("temperature", "top_p"):
        reasons[name] = f"the built-in plugin did not use it for {family}"
    notes = [f"Old template: {name} {saved[name]} is ignored, as {reason}." for name, reason in reasons.items()]
    return {name: value for name, value in saved.items() if name not in reasons}, notes


def lost_builtin_meaning(saved: dict[str, Any]) -> str | None:
    """A warning for a built-in template that was saved again in our form, where 0 examples now means "none"."""
    was_builtin = saved.get("model_type") in _FAMILIES and isinstance(saved.get("apply_chat_template"), bool)
    if was_builtin and not is_builtin_template(saved) and _is_zero(saved.get("num_fewshot")):
        return '"Few-shot examples" 0 means none. For each task\'s own number, as in the built-in plugin, empty it.'
    return None


def _is_zero(value: Any) -> bool:
    return str(value) in ("0", "0.0")
