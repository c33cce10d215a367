"""Everything about a model that can be known, and checked, before its weights load."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dllm_runner.diffusion.queries import Conventions, Tokens
from dllm_runner.errors import UserError, explain, hub_trouble
from dllm_runner.families.family import Architecture, Family
from dllm_runner.models.adaptor import Adaptor
from dllm_runner.models.detection import choose_family
from dllm_runner.models.sources import ADAPTOR_CONFIG, ADAPTOR_WEIGHTS, MODEL_WEIGHTS, Source, digest_files, locate
from dllm_runner.models.tokenizer import Tokenizer, has_tokenizer, load_tokenizer, read_chat_template
from dllm_runner.models.trainer_folder import holds_a_model, last_checkpoint
from dllm_runner.models.training import is_from_dllm, read_training_arguments, tuning_of
from dllm_runner.options import Options
from dllm_runner.options.declaring import Tuning
from dllm_runner.user_files import decode
from dllm_runner.wording import flag, short_name

# These models number their positions from after the padding id, so the first two rows of their table are never used.
_OFFSET_POSITIONS = ("roberta", "camembert", "longformer", "mpnet", "data2vec", "xmod", "ibert", "luke", "esm")


@dataclass(kw_only=True)
class Checkpoint:
    source: Source
    adaptor: Adaptor | None
    adaptor_drafts: bool = False  # The adaptor acts only in the draft passes of self-speculation.
    config: dict[str, Any]
    family: Family
    architecture: Architecture | None  # None where transformers builds the network.
    tokenizer: Tokenizer
    max_length: int
    origins: dict[str, str | None]  # Where the tokenizer and the chat template came from.
    warnings: list[str]
    notes: list[str]  # Lines for the log, on what was chosen automatically.

    @property
    def sources(self) -> list[Source]:
        """The adaptor, if there is one that can change a reply, and then the model."""
        return [self.adaptor.source, self.source] if self.adaptor and not self.adaptor_drafts else [self.source]

    @property
    def tuning(self) -> Tuning:
        return tuning_of(self.sources, self.family)

    @property
    def has_bare_text(self) -> bool:
        """Whether dllm converted or trained it. Its scripts put no special tokens around plain text."""
        return bool(self.family.converted_from) or any(map(is_from_dllm, map(read_training_arguments, self.sources)))

    @cached_property
    def files(self) -> list[Path]:
        return self.source.weight_files(MODEL_WEIGHTS)

    @cached_property
    def digest(self) -> str:
        return digest_files([*self.files, self.source.folder / "config.json", *self._code])

    @property
    def _code(self) -> list[Path]:
        return self.source.python_files() if self.family.runs_own_class else []

    @cached_property
    def chat_openings(self) -> tuple[str, ...]:
        """The texts that can begin a rendered chat, and that no plain prompt begins with."""
        template = self.tokenizer.chat_template or ""
        markers = tuple(text for text in self.tokenizer.special_ids if text in template)
        return markers + (self.family.chat_openings if template == self.family.chat_template else ())

    @property
    def padding_ids(self) -> Tokens:
        """The family's padding token, where this checkpoint has it."""
        id_ = self.tokenizer.backend.token_to_id(self.family.padding) if self.family.padding else None
        return () if id_ is None else (id_,)

    @property
    def reading(self) -> str | None:
        """The family, shift and blocks in words, where the files allow a choice. A journal is tied to this text."""
        family = self.family
        if self.adaptor_drafts:
            return f"{family.name}, with its adaptor in draft passes only"
        is_open = family.converted_from or family.runs_own_class
        return f"{family.name}, shift {family.shift}, blocks from {family.block_causal}" if is_open else None

    def special(self, *roles: str | None) -> Tokens:
        """The ids of special tokens by role, such as "bos". A role that the tokenizer lacks is left out."""
        return tuple(id_ for role in roles if (id_ := self.tokenizer.special_id(role)) is not None)

    def conventions(self, vocabulary: int) -> Conventions:
        # A chat trainer may have made the end-of-turn token the tokenizer's EOS, so the config's counts too.
        configured = self.config.get("eos_token_id")
        configured = [configured] if isinstance(configured, int) else configured or []
        eos_ids = {*self.special(*self.family.eos), *configured, *self.padding_ids}
        turn_ids = {id_ for id_ in map(self.tokenizer.backend.token_to_id, self.family.end_of_turn) if id_ is not None}
        return Conventions(
            mask_id=self.tokenizer.mask_id,
            vocabulary=vocabulary,
            ids_without_token=tuple(sorted(set(range(vocabulary)) - self.tokenizer.known_ids)),
            eos_ids=tuple(sorted(id_ for id_ in eos_ids - turn_ids if id_ < vocabulary)),
            end_ids=tuple(sorted(id_ for id_ in eos_ids | turn_ids if id_ < vocabulary)),
            shift=self.family.shift,
            block_causal=self.family.block_causal,
            causal_context=self.family.causal_context,
            empty_prompt=self.special("bos", "eos")[:1] if self.family.causal_context else (),
            pads_last_block=self.family.pads_last_block,
            edit_ids=self.family.edit_ids,
            schedule=self.family.schedule,
            confidence_after_filters=self.family.confidence_after_filters,
        )


def open_checkpoint(options: Options, source: Source | None = None) -> Checkpoint:
    """`source` takes the place of the model and the adaptor that the options name."""
    notes: list[str] = []
    source, adaptor = (source, None) if source else locate_both(options, notes.append)
    source.require("config.json", "a model")
    config = source.read_json("config.json")
    places = {"adaptor": adaptor.source, "model": source} if adaptor else {"model": source}
    warnings: list[str] = []
    family = choose_family(options, config, list(places.values()), notes, warnings)
    try:
        architecture = family.read_architecture(config) if family.read_architecture else None
    except KeyError as missing:
        raise UserError(f"The model's config.json lacks {missing}. Copy the file from the base model.") from None

    tokenizer_origin = next((name for name, place in places.items() if has_tokenizer(place)), "model")
    template_origin, template = _choose_template(options, places, family)
    tokenizer = load_tokenizer(places[tokenizer_origin], family, config, template, options.mask_token)
    if family.follows_tokenizer and tokenizer.adds_bos:
        family = replace(family, opening="bos")
    warnings += [*compare_bases(source, adaptor), *adaptor.untrained_warnings()] if adaptor else []
    if adaptor_drafts := bool(adaptor and _is_draft_adaptor(adaptor, source, family)):
        notes.append("The adaptor is a draft adaptor: it speeds up the mode self_speculation, and changes no reply")
    return Checkpoint(
        source=source,
        adaptor=adaptor,
        adaptor_drafts=adaptor_drafts,
        config=config,
        family=family,
        architecture=architecture,
        tokenizer=tokenizer,
        max_length=_choose_max_length(options.max_length, config, family, architecture, warnings),
        origins={"tokenizer": tokenizer_origin, "chat_template": template_origin},
        warnings=warnings,
        notes=notes,
    )


def _is_draft_adaptor(adaptor: Adaptor, model: Source, family: Family) -> bool:
    """A draft adaptor is recognised by its folder's name, or as a copy of the one that came with the model."""
    if not family.draft_adaptor:
        return False
    if any(family.draft_adaptor in name for name in adaptor.source.names):
        return True
    own = Source(family.draft_adaptor, model.folder / family.draft_adaptor)
    return own.has_weights(ADAPTOR_WEIGHTS) and digest_files(own.weight_files(ADAPTOR_WEIGHTS)) == digest_files(
        adaptor.files
    )


def locate_both(options: Options, note: Callable[[str], None] = lambda _: None) -> tuple[Source, Adaptor | None]:
    """Finds the model and its adaptor. A trainer's output folder stands for its last checkpoint, and `note` is told."""
    adaptor = Adaptor(_or_last_checkpoint(locate(options.adaptor, "adaptor"), note)) if options.adaptor else None
    if options.model:
        source = _or_last_checkpoint(locate(options.model, "model", options.revision), note)
        if not source.has(ADAPTOR_CONFIG):
            return source, adaptor
        if source.has_weights(MODEL_WEIGHTS):
            if not adaptor and source.has_weights(ADAPTOR_WEIGHTS):
                raise UserError(
                    f"{source.name} holds both a whole model and an adaptor. To apply the adaptor, name the folder "
                    f"as {flag('adaptor')} too; if it is already merged in, move the adapter_* files away."
                )
            return source, adaptor
        if adaptor:
            raise UserError(f"{source.name} is an adaptor, not a base model. Name the base as {flag('model')}.")
        adaptor = Adaptor(source)
    elif not adaptor:
        raise UserError(f"No model was named. {flag('model', verb='Pass')} with a folder or a Hub id.")
    return _locate_base(adaptor, None if options.model else options.revision), adaptor


def _or_last_checkpoint(source: Source, note: Callable[[str], None]) -> Source:
    if source.revision or holds_a_model(source.folder) or not (last := last_checkpoint(source.folder)):
        return source
    inside = last.relative_to(source.folder)
    note(f"{source.name} is a trainer's output folder, so this is its last checkpoint, {inside}")
    return Source(str(Path(source.name, inside)), last.resolve())


def _locate_base(adaptor: Adaptor, revision: str | None) -> Source:
    remedy = f"Name the base as {flag('model')}, with {flag('adaptor', adaptor.source.name)}."
    if not adaptor.base:
        raise UserError(f"The adaptor {adaptor.source.name} does not record its base model. {remedy}")
    beside = adaptor.source.folder.parent / adaptor.base  # An absolute path stays as it is.
    if (beside / "config.json").is_file():
        return locate(str(beside), "base model")
    try:
        return locate(adaptor.base, "base model", revision or adaptor.config.get("revision"))
    except UserError as error:
        if hub_trouble(error):
            raise
        raise UserError(f"The adaptor's base, {adaptor.base}, was not found. {remedy}") from error


def compare_bases(source: Source, adaptor: Adaptor) -> list[str]:
    """Refuses an adaptor that was trained on another Hub model. For folders, which get renamed, it only warns."""
    names = (short_name(source.folder).lower(), short_name(source.name).lower())
    is_inside = adaptor.source.folder.parent == source.folder and source.revision  # The model's authors shipped it.
    if is_inside or not adaptor.base or any(name.endswith(short_name(adaptor.base).lower()) for name in names):
        return []
    mismatch = f"The adaptor {adaptor.source.name} was trained on {adaptor.base}, and the model is {source.name}."
    if source.revision and re.fullmatch(r"\w[\w.-]*/[\w.-]+", adaptor.base) and not Path(adaptor.base).exists():
        raise UserError(f"{mismatch} Leave {flag('model')} out to use its own base, or correct its {ADAPTOR_CONFIG}.")
    return [f"{mismatch} Unless these are the same weights, the scores mean little."]


def _choose_template(options: Options, places: dict[str, Source], family: Family) -> tuple[str | None, str | None]:
    if options.chat_template:
        path = Path(options.chat_template).expanduser()
        try:
            return options.chat_template, decode(path.read_bytes(), str(path))
        except OSError as error:
            raise UserError(f"chat_template must name a Jinja file ({explain(error)}).") from error
    saved = ((name, template) for name, place in places.items() if (template := read_chat_template(place)))
    origin, template = next(saved, (family.chat_template and "built-in", family.chat_template))
    lent = options.tuning and options.tuning.chat_template
    return ("adaptor", lent) if lent and lent != template else (origin, template)


def _choose_max_length(
    wanted: int | None, config: dict[str, Any], family: Family, shape: Architecture | None, warnings: list[str]
) -> int:
    offset = 2 if any(name in config.get("model_type", "") for name in _OFFSET_POSITIONS) else 0
    usual = 4096 if family.runs_own_class else 512
    longest = (
        shape.max_length if shape else config.get("text_config", config).get("max_position_embeddings", usual) - offset
    )
    if wanted and wanted > longest:
        excess = f"max_length is {wanted}, and the model was made for {longest} tokens."
        if not (shape or family.runs_own_class):  # Learned positions have a last one, unlike rotary positions.
            raise UserError(f"{excess} Lower it, or leave it out.")
        warnings.append(f"{excess} It may do poorly beyond that.")
    return wanted or longest
