"""What a checkpoint's folder says about its training."""

import pickletools
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from dllm_runner.errors import UserError, explain
from dllm_runner.families.family import Family
from dllm_runner.models.sources import ADAPTOR_CONFIG, TRAINING_ARGUMENTS, Source, telling_names
from dllm_runner.models.tokenizer import read_chat_template
from dllm_runner.models.trainer_folder import TRAINER_STATE
from dllm_runner.options.declaring import Tuning

PROVENANCE = "_tlab_provenance.json"  # Transformer Lab's record of where a model came from.

_CHAT_WORD = re.compile(r"instruct|chat|thinking|grpo|(?<![a-z])(?:sft|it|inst|dpo|rlhf)(?![a-z])")
_BASE_WORD = re.compile(r"(?<![a-z])(?:base|pt|pretrain(?:ed)?)(?![a-z])")
# Series of chat models whose names do not say so. A test checks this against every model of a shipped recipe.
_CHAT_SERIES = re.compile(
    r"llada-?1\.5|llada-?2\.\d|(?<![a-z])(?:sdar|trado|qwq|mercury)(?![a-z])|fast.dllm.v2|diffusiongemma"
    r"|nemotron.labs.diffusion"
    r"|qwen3(?:\.\d)?-[\d.]+b|smollm3|gpt-oss|gpt-[3-9]|deepseek-(?:r1|v3|reasoner)|magistral|kimi-k|glm-[4-9]|phi-4"
    r"|claude|gemini"
)
_THINKING_WORD = re.compile(r"think|reason|qwq|gpt-oss|magistral|(?<![a-z])r1(?!\d)|sdar.*-sci(?![a-z])")
_UNKNOWN = Tuning(None, "we could not tell whether this is a chat model")


def read_training_arguments(source: Source) -> dict[str, Any]:
    """The integers and booleans in training_args.bin. The pickle is parsed, and never executed.

    The extra key `from_script` says whether the training script defined the arguments' class itself.
    """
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
    arguments = {key: value for key, value in pairwise(items) if isinstance(key, str) and isinstance(value, int)}
    return {"from_script": "__main__ TrainingArguments" in items} | arguments


def is_from_dllm(arguments: Mapping[str, Any]) -> bool:
    """Whether these training arguments are those of dllm's MDLM or BD3LM trainer."""
    return "right_shift_logits" in arguments


def tuning_of(sources: Sequence[Source], family: Family | None) -> Tuning:
    """Whether a checkpoint is a chat model. `sources` are the adaptor, if there is one, and then the model.

    Base models ship chat templates too, so having one says nothing, unless a fine-tune saved it.
    """
    if recorded := _recorded_tuning(sources[0]):
        return recorded
    model, is_adapted = sources[-1], len(sources) > 1
    by_name = tuning_by_name(model.names)
    if by_name.is_chat is None:
        by_name = tuning_by_name(ancestors(sources), chat_only=True)
    if by_name.is_chat is None and family and family.is_chat:
        by_name = Tuning(True, f"{family.name} models are chat models")
    if is_adapted:
        for tuning in (tuning_by_name(sources[0].names, chat_only=True), _recorded_tuning(model)):
            if tuning and tuning.is_chat:
                return tuning
    if by_name.is_chat:
        return by_name

    tuned = [source for source in sources if source is not model or _was_trained(model)]
    if any(map(read_chat_template, tuned)):
        return Tuning(True, "a chat template was saved with the fine-tuned weights")
    if tuned:
        return _UNKNOWN
    if family and family.chat_template and model.revision and not read_chat_template(model):
        return Tuning(False, "this is an encoder without a chat template")
    return by_name


def tuning_by_name(names: Iterable[str], *, chat_only: bool = False) -> Tuning:
    """Goes by the first of the names that marks a chat model or a base model."""
    for name in names:
        for pattern, is_chat in ((_CHAT_WORD, True), (_BASE_WORD, False), (_CHAT_SERIES, True)):
            if found := pattern.search(name.lower()):
                kind = "chat" if is_chat else "base"
                tuning = Tuning(is_chat, f'"{found[0]}" in its name marks a {kind} model')
                return tuning if is_chat or not chat_only else _UNKNOWN
    return _UNKNOWN


def thinks_by_name(names: Iterable[str]) -> bool:
    return any(_THINKING_WORD.search(name.lower()) for name in names)


def tuning_of_lab_trainer(form: Any) -> Tuning | None:
    """Reads the form of a training job in Transformer Lab. Its Diffusion LLM Trainer always trains on chats."""
    plugin = str(form.get("plugin_name")) if isinstance(form, dict) else ""
    if "pretrain" in plugin:
        return Tuning(False, "Transformer Lab trained it on plain text")
    if not plugin.startswith("dllm_trainer"):
        return None
    # The trainer adds its system turn only to conversations that it builds from these two templates.
    builds_turns = form.get("input_template") or form.get("output_template")
    system = (form.get("instruction_template") or "").strip() if builds_turns else ""
    is_fixed_text = "{{" not in system and "{%" not in system
    return Tuning(True, "Transformer Lab trained it on chats", system if system and is_fixed_text else None)


def _recorded_tuning(source: Source) -> Tuning | None:
    if tuning := tuning_of_lab_trainer(source.read_json(PROVENANCE).get("parameters")):
        return tuning
    arguments = read_training_arguments(source)
    # dllm's scripts set `group_by_length` for chats, and not for plain text, which they cut into equal pieces.
    is_dllm_script = arguments.get("from_script") and is_from_dllm(arguments)
    grouped = arguments.get("group_by_length") if is_dllm_script else None
    if grouped or arguments.get("assistant_only_loss"):  # The second is TRL's.
        return Tuning(True, f"its {TRAINING_ARGUMENTS} records training on chats")
    if grouped is False:
        return Tuning(False, f"its {TRAINING_ARGUMENTS} records training on plain text")
    # Only the language-modelling scripts of transformers and LLaMA-Factory report this.
    if source.read_json("all_results.json").keys() & {"perplexity", "eval_perplexity"}:
        return Tuning(False, "its all_results.json records training on plain text")
    return None


def _was_trained(source: Source) -> bool:
    return source.has(TRAINING_ARGUMENTS) or source.has(TRAINER_STATE)


def ancestors(sources: Sequence[Source]) -> Iterator[str]:
    """The names of the checkpoints that `sources` were copied or trained from."""
    for source in sources:
        base = source.read_json(ADAPTOR_CONFIG).get("base_model_name_or_path")
        for name in filter(None, (base, source.read_json("config.json").get("_name_or_path"))):
            yield from telling_names(Path(str(name)))
