"""Text to token ids and back, and the chat template."""

import json
from functools import cached_property
from typing import Any

import jinja2
import tokenizers
import xxhash
from tokenizers import decoders, normalizers, pre_tokenizers

from dllm_runner.diffusion.queries import Tokens
from dllm_runner.errors import UserError, explain
from dllm_runner.families.family import Family
from dllm_runner.families.thinking import is_marker
from dllm_runner.models.sources import Source
from dllm_runner.wording import flag

_SPECIALS = ("bos", "eos", "cls", "sep", "pad", "unk", "mask")
# How Qwen2, and so Dream, splits text before byte-pair encoding.
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Tokenizer:
    """Encodes without adding special tokens. `specials` maps a role such as "bos" to its text."""

    def __init__(
        self, backend: tokenizers.Tokenizer, specials: dict[str, str], mask_id: int | None, chat_template: str | None
    ) -> None:
        # Trainers save their own truncation and padding into tokenizer.json.
        backend.no_truncation()
        backend.no_padding()
        self.backend, self.specials, self.chat_template = backend, specials, chat_template
        if mask_id is None and (mask_id := self.special_id("mask")) is None:
            raise UserError(
                f"The model has no mask token. Name it with {flag('mask_token')}, or as mask_token_id in config.json."
            )
        self.mask_id: int = mask_id
        self._interned: dict[int, int] = {}

    def special_id(self, role: str | None) -> int | None:
        return self.backend.token_to_id(self.specials[role]) if role in self.specials else None

    @property
    def adds_bos(self) -> bool:
        """Whether transformers would put BOS before a text."""
        return self.backend.encode("a").ids[:1] == [self.special_id("bos")]

    @cached_property
    def special_ids(self) -> dict[str, int]:
        """Every token that decoding leaves out, by its text."""
        return {token.content: id_ for id_, token in self.backend.get_added_tokens_decoder().items() if token.special}

    @cached_property
    def known_ids(self) -> frozenset[int]:
        return frozenset(self.backend.get_vocab().values())

    @cached_property
    def digest(self) -> str:
        # Not the whole serialised form, which changes between library versions. Requests' keys cover the encoding,
        # and a sample of the vocabulary stands for the decoding.
        decoded = self.decode(sorted(self.known_ids)[:: len(self.known_ids) // 1000 + 1])
        parts = [self.backend.get_vocab(), self.specials, self.special_ids, decoded]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())

    def encode(self, text: str) -> Tokens:
        """Text that spells out the mask token is encoded as ordinary text, and never as the mask."""
        # Rust strings cannot hold the lone surrogates that JSON data sometimes does.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        ids = self.backend.encode(text, add_special_tokens=False).ids
        if self.mask_id in ids:
            ids = self._maskless.encode(text, add_special_tokens=False).ids
        # A large task holds millions of tokens, so they share their int objects.
        return tuple(map(self._interned.setdefault, ids, ids))

    def decode(self, ids: list[int] | Tokens, *, keep_special: bool = False) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=not keep_special)

    def decode_reply(self, ids: list[int]) -> str:
        """Decodes without special tokens, apart from those that mark thinking."""
        if self._thinking_ids.isdisjoint(ids):
            return self.decode(ids)
        dropped = set(self.special_ids.values()) - self._thinking_ids
        return self.decode([id_ for id_ in ids if id_ not in dropped], keep_special=True)

    @cached_property
    def _thinking_ids(self) -> frozenset[int]:
        return frozenset(id_ for text, id_ in self.special_ids.items() if is_marker(text))

    def pieces(self, ids: list[int]) -> list[str]:
        """Each token's text as it reads after the tokens before it. A character split over several goes to the last."""
        pieces: list[str] = []
        start = 0
        for end in range(1, len(ids) + 1):
            context = max(start - 1, 0)  # One token of context decides a leading space.
            before = self.decode(ids[context:start], keep_special=True)
            text = self.decode(ids[context:end], keep_special=True)
            if text.endswith("\ufffd") and end - start < 4 and end < len(ids):
                pieces.append("")
            else:
                pieces.append(text[len(before) :])
                start = end
        return pieces

    def render_chat(self, messages: list[dict[str, str]], add_generation_prompt: bool = True, **variables: Any) -> str:
        """Without a generation prompt, a last assistant turn is left open for the model to continue."""
        if self.chat_template is None:
            raise UserError(
                f"The model has no chat template. {flag('chat_template', 'FILE', verb='Pass')}, or "
                "turn the template off."
            )
        from transformers.utils.chat_template_utils import render_jinja_template  # Slow to import.

        try:
            (rendered,), _ = render_jinja_template(
                conversations=[messages],
                chat_template=self.chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt and messages[-1]["role"] == "assistant",
                **variables,
                **{f"{role}_token": text for role, text in self.specials.items()},
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"The chat template failed ({explain(error)}). Mend it, or {flag('chat_template', verb='pass')}."
            ) from error
        return str(rendered)

    @cached_property
    def _maskless(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that encodes the mask token's text as ordinary text."""
        state = json.loads(self.backend.to_str())
        for token in state["added_tokens"]:
            token["special"] = token["id"] == self.mask_id
        copy = tokenizers.Tokenizer.from_str(json.dumps(state))
        copy.encode_special_tokens = True
        return copy


def has_tokenizer(source: Source) -> bool:
    return any(map(source.has, ("tokenizer.json", "vocab.json", "vocab.txt", "spiece.model", "spm.model")))


def read_chat_template(source: Source) -> str | None:
    if source.has("chat_template.jinja"):
        return (source.folder / "chat_template.jinja").read_text(encoding="utf-8")
    template = source.read_json("tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


def load_tokenizer(
    source: Source, family: Family, config: dict[str, Any], chat_template: str | None, mask: str | None = None
) -> Tokenizer:
    if not has_tokenizer(source):
        raise source.missing("has no tokenizer. Copy the tokenizer's files there from the base model.")
    try:
        specials = _by_role(source.read_json("special_tokens_map.json") | source.read_json("tokenizer_config.json"))
        if family.read_architecture or family.runs_own_class or (source.has("tokenizer.json") and "mask" in specials):
            backend = _load_directly(source)
        else:
            backend, specials = _load_through_transformers(source, config)
    except UserError:
        raise
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise UserError(f"Cannot read the tokenizer in {source.name} ({explain(error)}). Save it again.") from error
    for role in _SPECIALS:
        token_id = config.get(f"{role}_token_id")
        if role not in specials and isinstance(token_id, int) and (text := backend.id_to_token(token_id)):
            specials[role] = text
    mask_id = config.get("mask_token_id") if family.read_architecture or family.runs_own_class else None
    if mask:
        mask_id = int(mask) if mask.isdecimal() else backend.token_to_id(mask)
        if mask_id is None:
            raise UserError(f"The tokenizer of {source.name} has no token {mask!r}. Check mask_token, or give its id.")
        specials["mask"] = backend.id_to_token(mask_id) or mask
    if "mask" not in specials and family.mask:
        if family.adds_mask and backend.token_to_id(family.mask) is None:
            backend.add_special_tokens([family.mask])
        if backend.token_to_id(family.mask) is not None:
            specials["mask"] = family.mask
    return Tokenizer(backend, specials, mask_id, chat_template)


def _load_through_transformers(source: Source, config: dict[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """Older checkpoints leave their special tokens to the defaults of a transformers class."""
    from transformers import AutoConfig, AutoTokenizer

    model_config = AutoConfig.for_model(config["model_type"])
    tokenizer = AutoTokenizer.from_pretrained(source.folder, config=model_config, trust_remote_code=False)
    return tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()), _by_role(tokenizer.special_tokens_map)


def _load_directly(source: Source) -> tokenizers.Tokenizer:
    """Avoids transformers: Dream's tokenizer class is the checkpoint's code, and versions reject each other's files."""
    if source.has("tokenizer.json"):
        backend = tokenizers.Tokenizer.from_file(str(source.folder / "tokenizer.json"))
    else:
        files = (str(source.folder / name) for name in ("vocab.json", "merges.txt"))
        backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(*files))
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(tokenizers.Regex(_QWEN2_WORDS), behavior="isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        backend.decoder = decoders.ByteLevel()

    added: dict[int, dict[str, Any]] = {
        id_: {"content": text, "special": True} for text, id_ in source.read_json("added_tokens.json").items()
    }
    declared = source.read_json("tokenizer_config.json").get("added_tokens_decoder", {})
    added |= {int(id_): token for id_, token in declared.items()}
    present = backend.get_added_tokens_decoder()
    for id_ in sorted(added.keys() - present.keys()):
        token = tokenizers.AddedToken(**added[id_])
        (backend.add_special_tokens if token.special else backend.add_tokens)([token])
        if backend.token_to_id(token.content) != id_:
            raise UserError(f"The tokenizer files in {source.name} disagree on {token.content!r}. Save them again.")
    return backend


def _by_role(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {role: settings.get(f"{role}_token") for role in _SPECIALS}
    return {role: token["content"] if isinstance(token, dict) else token for role, token in tokens.items() if token}
