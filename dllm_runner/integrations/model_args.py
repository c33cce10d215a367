"""The model names and `model_args` of the LLaDA, Dream and dllm repositories, as our options."""

import json
from typing import Any

from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.integrations.responder import MODEL_OPTIONS
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.options import SPECS
from dllm_runner.options.declaring import Spec

_GREEDY = {"temperature": 0, "top_p": 1, "top_k": 0}
_LLADA = _GREEDY | {"model_type": "llada", "max_new_tokens": 1024, "steps": 1024, "block_length": 1024}
_SHORT = _GREEDY | {"max_new_tokens": 128, "steps": 128}
# The defaults of each of their model classes. None of these classes reads the task's own settings.
DEFAULTS: dict[str, dict[str, Any]] = {
    "dllm": {},
    "llada_dist": _LLADA,
    "llada": _LLADA,
    "dream": _SHORT | {"model_type": "dream"},
    "diffllm": _SHORT | {"model_type": "dream", "steps": 32, "temperature": 0.1, "top_p": 0.9},
    "bert": _SHORT | {"model_type": "bert", "block_length": 128},
}

_OTHER_NAMES = {
    "pretrained": "model",
    "model_path": "model",
    "model_name_or_path": "model",
    "peft": "adaptor",
    "parallelize": "model_parallel",
    "gen_length": "max_new_tokens",
    "diffusion_steps": "steps",
    "block_size": "block_length",
    "cfg": "cfg_scale",
    "alg": "remasking",
    "classifier_free_guidance": "cfg_scale",
    "escape_until": "until",
    "suppress_tokens": "logits_eos_inf",
    "begin_suppress_tokens": "confidence_eos_eot_inf",
}
# Arguments for which the engine has only one value. Every published command uses that value.
_ONLY = {
    "alg_temp": 0,
    "nll_type": "mc",
    "log_type": "ftb",
    "sampling_eps": 1e-3,
    "eps": 1e-3,
    "stochastic_transfer": False,
    "pad_to_max_len": False,
    "autogptq": False,
}
FAST_DLLM_NAMES = ("use_cache", "dual_cache", "show_speed", "save_dir")  # No other script has these.
# Arguments that are accepted but set no option. lm-eval still uses trust_remote_code, for data sets.
_CHECKED = ("mask_id", "right_shift_logits", "add_bos_token", "is_check_greedy", "trust_remote_code")
_SWITCH = Spec(kind="switch", help="", section="")


def translate(model_name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """The options that the arguments set, without the model name's defaults."""
    options: dict[str, Any] = {}
    typed_as: dict[str, str] = {}
    for name, value in arguments.items():
        option = _OTHER_NAMES.get(name, name)
        if name in _ONLY:
            if value not in (_ONLY[name], None):
                raise UserError(f"{name}={value} is not supported, only {name}={_ONLY[name]}. Leave it out.")
        elif option in typed_as:
            raise UserError(f"{typed_as[option]} and {name} set the same thing. Keep one of them.")
        elif option in SPECS and name not in _CHECKED:
            options[option], typed_as[option] = _convert(name, value), name
        elif name not in _CHECKED:
            known = (*MODEL_OPTIONS, *_OTHER_NAMES, *_ONLY, *_CHECKED, *FAST_DLLM_NAMES)
            raise UserError(f"model_args cannot set {name!r}.{did_you_mean(name, known)} See docs/integrations.md.")
    if model_name == "diffllm":  # This class uses its steps as the number of Monte Carlo samples too.
        options.setdefault("mc_num", options.get("steps") or DEFAULTS[model_name]["steps"])
    return {name: value for name, value in options.items() if value is not None}


def switch(arguments: dict[str, Any], name: str) -> bool | None:
    return _SWITCH.parse(name, arguments.get(name))


def check_claims(arguments: dict[str, Any], checkpoint: Checkpoint, chat: bool) -> None:
    """Refuses an argument, such as mask_id, that contradicts what we read from the checkpoint."""
    family, tokenizer = checkpoint.family, checkpoint.tokenizer
    conventions = checkpoint.conventions(max(tokenizer.known_ids) + 1)
    claims = {
        "mask_id": (arguments.get("mask_id"), tokenizer.mask_id),
        "right_shift_logits": (switch(arguments, "right_shift_logits"), bool(family.shift)),
        "add_bos_token": (switch(arguments, "add_bos_token"), family.opening == "bos" and not chat),
        "suppress_tokens": (_ids("suppress_tokens", arguments.get("suppress_tokens")), conventions.eos_ids),
        "begin_suppress_tokens": (
            _ids("begin_suppress_tokens", arguments.get("begin_suppress_tokens")),
            conventions.end_ids,
        ),
    }
    for name, (claimed, actual) in claims.items():
        if claimed not in (None, (), actual):
            shown = f"[{';'.join(map(str, actual))}]" if isinstance(actual, tuple) else actual
            where = f" {'with' if chat else 'without'} the chat template" if name == "add_bos_token" else ""
            raise UserError(
                f"{name}={arguments[name]} is not supported for {checkpoint.source.name}{where}. "
                f"Pass {name}={shown}, or leave it out."
            )


def _convert(name: str, value: Any) -> Any:
    if name == "classifier_free_guidance":  # Dream counts from 1, and ignores anything less.
        return max((SPECS["cfg_scale"].parse(name, value) or 0) - 1, 0)
    if name == "escape_until":
        return () if _SWITCH.parse(name, value) else None
    if name.endswith("suppress_tokens"):
        return bool(_ids(name, value))
    return _GREEDY[name] if name in ("top_p", "top_k") and value is None else value


def _ids(name: str, value: Any) -> tuple[int, ...]:
    """Reads token ids from dllm's form `[126081;126348]`, or from a list in a config file."""
    text = json.dumps(value) if isinstance(value, list) else "" if value is None else str(value)
    try:
        return tuple(sorted({int(part) for part in text.strip("[] ").replace(",", ";").split(";") if part}))
    except ValueError:
        raise UserError(f"{name} must be token ids such as [126081;126348], not {value!r}.") from None
