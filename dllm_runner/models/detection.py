"""Detects a checkpoint's family."""

import re
from dataclasses import replace
from importlib import metadata
from typing import Any

from packaging.version import Version

from dllm_runner.errors import AutoregressiveError, UndecidedFamilyError, UserError
from dllm_runner.families import FAMILIES
from dllm_runner.families.a2d import trained_as
from dllm_runner.families.configs import check_unknown_keys
from dllm_runner.families.custom import CUSTOM
from dllm_runner.families.family import Family
from dllm_runner.models.sources import TRAINING_ARGUMENTS, Source
from dllm_runner.models.training import ancestors, is_from_dllm, read_training_arguments
from dllm_runner.options import Options
from dllm_runner.wording import advice, flag, option


def choose_family(
    options: Options, config: dict[str, Any], sources: list[Source], notes: list[str], warnings: list[str]
) -> Family:
    """The checkpoint's family, adjusted for its config and training. `sources` has any adaptor, then the model."""
    model_type, name = str(config.get("model_type", "")).lower(), sources[-1].name
    wanted, names = options.model_type, [*(name for source in sources for name in source.names), *ancestors(sources)]
    generation_config = sources[-1].read_json("generation_config.json")
    saved_config, config = config, config | {"names": names, "generation_config": generation_config}
    # The adaptor's training arguments come first. If dllm did not train it, the base's still give blocks and shift.
    records = list(map(read_training_arguments, sources))
    training = next((record for record in records if is_from_dllm(record)), next(filter(None, records), {}))
    fitting = [family for family in FAMILIES.values() if model_type in (*family.config_types, *family.converted_from)]
    fitting = [family for family in fitting if family.claims(config)]
    native = [family for family in fitting if model_type in family.config_types]
    fitting, is_converted = native or fitting, bool(native)
    if wanted == CUSTOM.name or (
        options.trust_remote_code and wanted == "auto" and not is_converted and _is_foreign(config)
    ):
        return _custom(options, name, notes)
    can_shift = any(family.converted_from for family in fitting)  # dllm trains these with or without a shift.
    if options.attention or (options.logit_shift is not None and not can_shift):
        raise UserError(
            "logit_shift and attention describe a model's own class. "
            f"{flag('trust_remote_code', True, verb='Pass')}, or leave them out."
        )
    fitting = fitting or [_masked_lm(config, name)]
    choices = " or ".join(family.name for family in fitting)
    if wanted != "auto":
        if (family := FAMILIES[wanted]) not in fitting:
            subject = option("model_type")
            raise UserError(f"{subject} is {wanted}, but {name} is a {choices} model. Leave {subject} at auto.")
    elif len(fitting) == 1:
        (family,) = fitting
    else:
        family, reason = _tell_apart(fitting, training, sources if is_converted else [])
        if not (family or is_converted):
            remedy = f" If it was trained as one, say how with {flag('model_type', choices)}."
            raise _autoregressive(name, config, remedy)
        if not family:
            raise UndecidedFamilyError(
                f"Nothing in {name} says which family it belongs to. {flag('model_type', choices, verb='Pass')}."
            )
        notes.append(f"model_type is {family.name}, going by {reason}")
    if Version(metadata.version("transformers")) < Version(family.transformers_release):
        raise UserError(
            f"{name} needs transformers {family.transformers_release} or later, and this is "
            f"{metadata.version('transformers')}. Run: pip install 'transformers>={family.transformers_release}'"
        )
    if model_type in family.converted_from and len(sources) == 1:
        warnings.append(
            f"{name} is saved as an autoregressive model. Unless it was trained as {family.name}, it fails."
        )
    if family.config_keys:
        warnings += check_unknown_keys(saved_config, family.config_keys)
    family = replace(family, **family.variant(config, training))
    return family if options.logit_shift is None else replace(family, shift=options.logit_shift)


def own_class_name(config: dict[str, Any]) -> str:
    """The checkpoint's own class, as module.Class. AutoModel is the last choice, since it often has no head."""
    classes = config.get("auto_map") or {}
    name = next(filter(None, map(classes.get, ("AutoModelForMaskedLM", "AutoModelForCausalLM", "AutoModel"))), None)
    if not name or any("--" in str(reference) for reference in classes.values()):
        raise UserError(
            "The auto_map in config.json must name a model class in the checkpoint's own folder. Copy it there."
        )
    return str(name)


def _is_foreign(config: dict[str, Any]) -> bool:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES  # Slow to import.

    return "auto_map" in config or config.get("model_type") not in CONFIG_MAPPING_NAMES


def _trust_it() -> str:
    return flag("trust_remote_code", True, verb="pass")


def _custom(options: Options, name: str, notes: list[str]) -> Family:
    if not options.trust_remote_code:
        raise UserError(f"{option('model_type')} custom runs the Python in {name}. If you trust it, {_trust_it()}.")
    shift, attention = options.logit_shift or 0, options.attention or "full"
    notes.append(f"{name} runs as its own class, with {flag('logit_shift', shift)} and {flag('attention', attention)}")
    return replace(CUSTOM, shift=shift, block_causal="sequence" if attention == "block_causal" else None)


def _tell_apart(fitting: list[Family], training: dict[str, Any], sources: list[Source]) -> tuple[Any, str]:
    if (family := trained_as(training)) in fitting:
        return family, f"the trainer's {TRAINING_ARGUMENTS}"
    names = " ".join(name for source in sources for name in source.names)
    named = [family for family in fitting if re.search(rf"(?<![a-z]){re.escape(family.name)}(?![a-z])", names)]
    return named[0] if len(named) == 1 else None, "its name"


def _masked_lm(config: dict[str, Any], name: str) -> Family:
    from transformers.models.auto import modeling_auto  # Slow to import, and needed only from here on.

    model_type = str(config.get("model_type", ""))
    one_way = config.get("is_decoder") or config.get("is_encoder_decoder")
    if model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not one_way:
        return FAMILIES["bert"]
    if one_way or model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise _autoregressive(name, config)
    raise UserError(
        f"{name} has model_type {model_type!r}, which is not supported. "
        f"The families are {', '.join(FAMILIES)}; bert is any masked language model, such as ModernBERT. "
        f"If it is a masked diffusion model whose code you trust, {_trust_it()}."
    )


def _autoregressive(name: str, config: dict[str, Any], remedy: str = "") -> UserError:
    """The error for an autoregressive model_type. If the class is unknown, the model may have been converted."""
    import transformers  # Slow to import.

    model_type, known = config.get("model_type"), {name.lower() for name in dir(transformers)}
    own_code = [str(path) for role, path in (config.get("auto_map") or {}).items() if role.startswith("AutoModel")]
    for class_name in (path.rpartition(".")[2] for path in (*(config.get("architectures") or ()), *own_code)):
        if class_name.lower() not in known:
            return UserError(
                f"{name} has the model_type {model_type}, but its class is {class_name}, which we do not know. If it "
                f"is autoregressive, {flag('backend', 'hf', verb='pass')}. If it is a masked diffusion model whose "
                f"code you trust, {_trust_it()}."
            )
    return AutoregressiveError(
        f"{name} is an autoregressive model ({model_type}), not a diffusion model.{remedy} "
        f"To score it as it is, {advice('use dllm-eval run --backend hf', app=flag('backend', 'hf', verb='pass'))}."
    )
