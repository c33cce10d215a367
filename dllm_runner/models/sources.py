"""Finding a model's and an adaptor's files, on disk or on the Hub. Nothing here reads a weight."""

import hashlib
import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.utils import tqdm

from dllm_runner.errors import UserError, explain, hub_trouble

ADAPTOR_CONFIG = "adapter_config.json"
TRAINING_ARGUMENTS = "training_args.bin"
# Where dFactory and VeOmni, and verl, export a step's model, inside the step's folder.
EXPORT_FOLDERS = ("hf_ckpt", "huggingface", "actor/huggingface")
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", TRAINING_ARGUMENTS]
_NAMELESS_FOLDER = re.compile(
    r"(checkpoint|ckpt|(global_)?step|epoch)([-_]?\w+)?|[0-9a-f]{40}|(final|last|latest|best|merged)(_model)?|model"
    r"|v\d+"
)
# In order of preference. Each may instead be an index of shards.
MODEL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
ADAPTOR_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Source:
    """A folder with a model or an adaptor. From the Hub, weights are fetched only once they are asked for."""

    name: str
    folder: Path
    revision: str | None = None  # The commit, if it is from the Hub.

    @property
    def names(self) -> list[str]:
        """Names that may describe the model, in lower case, best first. A symbolic link adds its target's names."""
        own = telling_names(Path(self.name))
        return own if self.revision else list(dict.fromkeys([*own, *telling_names(self.folder)]))

    def has(self, file_name: str) -> bool:
        return (self.folder / file_name).is_file()

    def require(self, file_name: str, what: str) -> None:
        if not self.has(file_name):
            inside = sorted(str(path.parent.relative_to(self.folder)) for path in self.folder.glob(f"*/{file_name}"))
            example = f", such as {self.name.rstrip('/')}/{inside[-1]}" if inside else ""
            raise self.missing(f"is not {what}: it has no {file_name}. Name the folder that has one{example}.")

    def missing(self, complaint: str) -> UserError:
        """The error for an absent file. If the Hub is unreachable, the download may be partial, so that is reported."""
        if self.revision:
            with _asking_the_hub(self.name):
                HfApi().model_info(_split(self.name)[0], revision=self.revision)
        return UserError(f"{self.name} {complaint}")

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Returns an empty dict if there is no such file."""
        path = self.folder / file_name
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (OSError, TypeError, ValueError) as error:
            raise UserError(f"Cannot read {path} ({explain(error)}). Save or download it again.") from error

    def python_files(self) -> list[Path]:
        """The checkpoint's own code. It is downloaded only here, once the user has trusted it."""
        if self.revision:
            _download(self.name, self.revision, ["*.py"])
        return sorted(self.folder.rglob("*.py"))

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
                raise self.missing(f"lacks {missing[0]}, which its index names. Copy or download it again.")
        raise self.missing(f"has no weights: it needs {' or '.join(candidates)}. Name the folder that has them.")


def telling_names(path: Path) -> list[str]:
    """A folder's name in lower case. For a name such as checkpoint-500, also the names of the folders above it."""
    if export := next((name for name in reversed(EXPORT_FOLDERS) if path.match(f"*/{name}")), None):
        path = path.parents[export.count("/")]
    own, above = path.name.lower(), [part.lower() for part in path.parts[-2:-4:-1]]
    # A folder that is called just "sft" names a stage of training, and not a model.
    return [own, *(name for name in above if name != "sft")] if _NAMELESS_FOLDER.fullmatch(own) else [own]


def locate(name: str, what: str, revision: str | None = None) -> Source:
    """`name` is a folder, a Hub id, or a folder on the Hub as ORG/NAME/FOLDER."""
    folder, subfolder = Path(name).expanduser(), _split(name)[1]
    if folder.is_dir():
        if revision:
            raise UserError(f"revision applies to a Hub id, and {name} is a folder. Leave revision out.")
        return Source(name, folder.resolve())
    if folder.exists():
        raise UserError(f"The {what} {name} is a file. Name the folder that holds it.")
    if name.startswith((".", "/", "~")) or (subfolder and Path(folder.parts[0]).is_dir()):
        raise UserError(f"The {what} folder {name} does not exist. Check the path.")
    snapshot = _download(name, revision, _SMALL_FILES)
    return Source(name, snapshot / subfolder, revision=snapshot.name)


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings | {"disable": True})


def _split(name: str) -> tuple[str, str]:
    """A repository's id, and a folder in it."""
    parts = name.rstrip("/").split("/")
    return "/".join(parts[:2]), "/".join(parts[2:])


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Returns the root of the repository's copy."""
    repo_id, subfolder = _split(name)
    bar = _NoBar if patterns == _SMALL_FILES else None
    patterns = [posixpath.join(subfolder, pattern) for pattern in patterns]
    with _asking_the_hub(name):
        return Path(snapshot_download(repo_id, revision=revision, allow_patterns=patterns, tqdm_class=bar))


@contextmanager
def _asking_the_hub(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The errors of the Hub's HTTP clients have no other base in common.
        if trouble := hub_trouble(error):
            raise UserError(f"Cannot download {name}. {trouble}") from error
        raise UserError(
            f"{name} is not a folder here, and the Hub did not supply it ({explain(error).splitlines()[0]}). "
            "Check the name, the revision and the network; a private or gated repository needs HF_TOKEN."
        ) from error


def digest_files(paths: list[Path]) -> str:
    """A digest of the files' contents, so that a copy is the same model and an overwritten file is not."""
    with ThreadPoolExecutor() as pool:
        return xxhash.xxh3_128_hexdigest(b"".join(pool.map(_digest_file, paths, map(_version, paths))))


def _version(path: Path) -> tuple[int, ...]:
    """A value that any write to the file changes, even one that restores its time of modification."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@cache  # A sweep opens the same weights for each of its settings.
def _digest_file(path: Path, _: tuple[int, ...]) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()
