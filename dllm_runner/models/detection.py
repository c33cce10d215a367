"""Which family a checkpoint is of."""

import pickletools
import re
import zipfile
from dataclasses import replace
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from typing import Any

from packaging.version import Version

from dllm_runner.errors import AutoregressiveError, UserError, explain
from dllm_runner.families import FAMILIES
from dllm_runner.families.a2d import trained_as
from dllm_runner.families.custom import CUSTOM
from dllm_runner.families.family import Family
from dllm_runner.models.sources import TRAINING_ARGUMENTS, Source
from dllm_runner.options import Options

_NAMELESS_FOLDER = re.compile(r"checkpoint-\w+|[0-9a-f]{40}")


def choose_family(
    options: Options, config: dict[str, Any], sources: list[Source], notes: list[str], warnings: list[str]
) -> Family:
    """`sources` are the adaptor, if there is one, and then the model."""
    model_type, name = str(config.get("model_type", "")).lower(), sources[-1].name
    wanted, config = (
        options.model_type,
        config | {"name": Path(name).name, "generation_config": sources[-1].read_json("generation_config.json")},
    )
    training = next(filter(None, map(_training_arguments, sources)), {})
    fitting = [family for family in FAMILIES.values() if model_type in (*family.config_types, *family.converted_from)]
    fitting = [family for family in fitting if family.claims(config)]
    is_converted = any(model_type in family.config_types for family in fitting)
    if wanted == CUSTOM.name or (
        options.trust_remote_code and wanted == "auto" and not is_converted and _is_foreign(config)
    ):
        return _custom(options, name, notes)
    if options.logit_shift is not None or options.attention:
        raise UserError(
            "logit_shift and attention describe a model's own class. Add --trust-remote-code, or leave them out."
        )
    fitting = fitting or [_masked_lm(config, name)]
    choices = " or ".join(family.name for family in fitting)
    if wanted != "auto":
        if (family := FAMILIES[wanted]) not in fitting:
            raise UserError(f"model_type is {wanted}, but {name} is a {choices} model. Leave model_type at auto.")
    elif len(fitting) == 1:
        (family,) = fitting
    else:
        family, reason = _tell_apart(fitting, training, sources if is_converted else [])
        if not (family or is_converted):
            raise _autoregressive(name, model_type, f" If it was trained as one, say how with --model-type {choices}.")
        if not family:
            raise UserError(f"Nothing in {name} says which family it is of. Pass --model-type {choices}.")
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
    return replace(family, **family.variant(config, training))


def own_class_name(config: dict[str, Any]) -> str:
    """As module.Class. AutoModel comes last, since it often has no head."""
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


def _custom(options: Options, name: str, notes: list[str]) -> Family:
    if not options.trust_remote_code:
        raise UserError(f"model_type custom runs the Python in {name}. If you trust it, pass --trust-remote-code.")
    shift, attention = options.logit_shift or 0, options.attention or "full"
    notes.append(f"{name} runs as its own class, with --logit-shift {shift} and --attention {attention}")
    return replace(CUSTOM, shift=shift, block_causal="sequence" if attention == "block_causal" else None)


def _tell_apart(fitting: list[Family], training: dict[str, Any], sources: list[Source]) -> tuple[Any, str]:
    if (family := trained_as(training)) in fitting:
        return family, f"the trainer's {TRAINING_ARGUMENTS}"
    names = " ".join(map(_telling_name, sources))
    named = [family for family in fitting if re.search(rf"(?<![a-z]){re.escape(family.name)}(?![a-z])", names)]
    return named[0] if len(named) == 1 else None, "its name"


def _telling_name(source: Source) -> str:
    """A trainer's checkpoint, or a snapshot in the Hub's cache, is named by the folders above it."""
    parts = Path(source.name).parts if source.revision else source.folder.parts
    return "/".join(parts[-3:] if _NAMELESS_FOLDER.fullmatch(parts[-1]) else parts[-1:]).lower()


def _training_arguments(source: Source) -> dict[str, Any]:
    """The numbers and switches in transformers' pickle of them, which is read and never loaded."""
    if not zipfile.is_zipfile(path := source.folder / TRAINING_ARGUMENTS):
        return {}
    try:
        with zipfile.ZipFile(path) as archive:
            data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        items = [
            {"NEWTRUE": True, "NEWFALSE": False}.get(code.name, value if "GET" not in code.name else None)
            for code, value, _ in pickletools.genops(data)
            if "PUT" not in code.name and code.name != "MEMOIZE"
        ]
    except (StopIteration, ValueError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path} ({explain(error)}). Copy it again, or delete it.") from error
    return {key: value for key, value in pairwise(items) if isinstance(key, str) and isinstance(value, int)}


def _masked_lm(config: dict[str, Any], name: str) -> Family:
    from transformers.models.auto import modeling_auto  # Slow to import, and needed only from here on.

    model_type = str(config.get("model_type", ""))
    one_way = config.get("is_decoder") or config.get("is_encoder_decoder")
    if model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not one_way:
        return FAMILIES["bert"]
    if one_way or model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise _autoregressive(name, model_type)
    raise UserError(
        f"{name} has model_type {model_type!r}, which is not supported. "
        f"The families are {', '.join(FAMILIES)}; bert is any masked language model, such as ModernBERT. "
        "If it is a masked diffusion model whose code you trust, pass --trust-remote-code."
    )


def _autoregressive(name: str, model_type: str, advice: str = "") -> UserError:
    return AutoregressiveError(
        f"{name} is an autoregressive model ({model_type}), not a diffusion model.{advice} "
        "To score it as it is, use dllm-eval run --backend hf."
    )
