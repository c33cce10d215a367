"""Finding a model's and an adaptor's files, on disk or on the Hub. Nothing here reads a weight."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm

from dllm_runner.errors import UserError, explain

ADAPTOR_CONFIG = "adapter_config.json"
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
# In order of preference. Each may instead be an index of shards.
MODEL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
ADAPTOR_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Source:
    """A folder with a model or an adaptor. From the Hub, weights are fetched only once they are asked for."""

    name: str
    folder: Path
    revision: str | None = None  # The commit, when it is from the Hub.

    def has(self, file_name: str) -> bool:
        return (self.folder / file_name).is_file()

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Empty where there is no such file."""
        path = self.folder / file_name
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (OSError, TypeError, ValueError) as error:
            raise UserError(f"Cannot read {path} ({explain(error)}). Save or download it again.") from error

    def has_weights(self, candidates: Iterable[str]) -> bool:
        return any(self.has(name) or self.has(f"{name}.index.json") for name in candidates)

    def weight_files(self, candidates: tuple[str, ...]) -> list[Path]:
        for name in candidates:
            if self.has(name):
                return [self.folder / name]
            index = self.read_json(f"{name}.index.json")
            shards = sorted(set(index["weight_map"].values())) if index else [name]
            if self.revision and not all(map(self.has, shards)):
                _download(self.name, self.revision, shards)
            if not (missing := [shard for shard in shards if not self.has(shard)]):
                return [self.folder / shard for shard in shards]
            if index:
                raise UserError(f"{self.name} lacks {missing[0]}, which its index names. Copy or download it again.")
        raise UserError(
            f"{self.name} has no weights: it needs {' or '.join(candidates)}. Name the folder that has them."
        )


def locate(name: str, what: str, revision: str | None = None) -> Source:
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision:
            raise UserError(f"revision applies to a Hub id, and {name} is a folder. Leave revision out.")
        return Source(name, folder.resolve())
    if folder.exists():
        raise UserError(f"The {what} {name} is a file. Name the folder that holds it.")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"The {what} folder {name} does not exist. Check the path.")
    snapshot = _download(name, revision, _SMALL_FILES)
    return Source(name, snapshot, revision=snapshot.name)


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings | {"disable": True})


def _download(repo_id: str, revision: str | None, patterns: list[str]) -> Path:
    bar = _NoBar if patterns == _SMALL_FILES else None
    try:
        return Path(snapshot_download(repo_id, revision=revision, allow_patterns=patterns, tqdm_class=bar))
    except (OSError, hub_errors.HfHubHTTPError, hub_errors.HFValidationError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(
            f"{repo_id} is not a folder here, and the Hub did not supply it ({cause}). Check the name, the revision "
            "and the network; a private or gated repository needs HF_TOKEN."
        ) from error


def digest_files(paths: list[Path]) -> str:
    """A digest of the files' contents, so that a copy is the same model and an overwritten file is not."""

    def digest_one(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).digest()

    with ThreadPoolExecutor() as pool:
        return xxhash.xxh3_128_hexdigest(b"".join(pool.map(digest_one, paths)))
