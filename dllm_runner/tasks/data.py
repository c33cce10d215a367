"""Loads a task's data.

Local files are cached by their content, and data sets with a loading script are read directly.
"""

import json
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pandas as pd
import xxhash
from huggingface_hub import hf_hub_download

from dllm_runner.errors import TaskError
from dllm_runner.models.sources import digest_files
from dllm_runner.patching import patched
from dllm_runner.wording import copy_the_task, flag

Splits = dict[str, list[dict[str, Any]]]


@contextmanager
def loading_data() -> Iterator[None]:
    """Use this around any code that calls `datasets.load_dataset`."""
    try:
        with patched(datasets.load, load_dataset_builder=partial(_builder, datasets.load.load_dataset_builder)):
            yield
    except RuntimeError as error:
        # datasets has no exception class for this, so its message is matched.
        if "Dataset scripts are no longer supported" not in str(error):
            raise
        raise TaskError(
            f"Its data set is a loading script ({str(error).rpartition(' ')[2]}), which datasets 4 and later cannot "
            f"run. Put its rows under {flag('data_dir')} as ORG/NAME, in Parquet or JSON Lines, or "
            f"{copy_the_task()} and name a converted data set in dataset_path."
        ) from error


def _builder(usual: Callable[..., datasets.DatasetBuilder], path: str, *others: Any, **arguments: Any) -> Any:
    """A data set builder that caches local files by their content.

    datasets caches a folder's rows by the folder's name, and a file's rows by its time, so it can return stale rows.
    """
    names_a_format = "/" not in path and (arguments.get("data_files") or arguments.get("data_dir"))
    if not (names_a_format or Path(path).is_dir()):
        return usual(path, *others, **arguments)
    # This uses a separate cache folder, since a builder takes its columns from whatever is cached under its name.
    cache = Path(arguments.get("cache_dir") or datasets.config.HF_DATASETS_CACHE).expanduser() / "dllm-eval"
    builder = usual(path, *others, **arguments | {"cache_dir": str(cache)})
    splits = builder.config.data_files or {}
    files = [Path(str(file).rpartition("::")[2]) for split in splits.values() for file in split]
    if local := [file for file in files if file.is_file()]:  # The others are URLs.
        settings = builder.cache_dir, [(str(name), len(split)) for name, split in splits.items()]
        folder = cache / xxhash.xxh3_128_hexdigest(f"{settings} {digest_files(local)}".encode())
        # Unpacked archives are cached by name too.
        unpack_again = {"download_config": datasets.DownloadConfig(force_extract=True)}
        prepare = builder.download_and_prepare
        builder.download_and_prepare = lambda **given: prepare(str(folder), **given | unpack_again)
    return builder


def _read_cmmlu(file: Path, subject: str) -> Splits:
    splits = {}
    with zipfile.ZipFile(file) as archive:
        for split in ("test", "dev"):
            with archive.open(f"{split}/{subject}.csv") as table:
                splits[split] = pd.read_csv(table, index_col=0, dtype=str, na_filter=False).to_dict("records")
    return splits


def _read_infilling(file: Path, _: str) -> Splits:
    return {"test": [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]}


class _DataFile(NamedTuple):
    """The file that a data set's loading script would read."""

    path: str  # Within the data set's Hub repository. {} stands for the task's `dataset_name`.
    read: Callable[[Path, str], Splits]
    revision: str | None = None


_SCRIPTED = {
    "haonan-li/cmmlu": _DataFile("cmmlu_v1_0_1.zip", _read_cmmlu),
    "loubnabnl/humaneval_infilling": _DataFile(
        "data/{}.jsonl", _read_infilling, revision="ad46002f24b153968a3d0949e6fa9576780530ba"
    ),
}


def without_script(config: dict[str, Any]) -> dict[str, Any]:
    """The config keys that make a task read its data file directly, in place of a loading script.

    The result is empty for a task whose data set is not in `_SCRIPTED`.
    """
    path, name = Path(config["dataset_path"]), str(config.get("dataset_name"))
    # A local copy of the repository is recognised by its folder's name, or else by the script in it.
    repository = next((known for known in _SCRIPTED if path.match(known) or _has_script(path, known)), None)
    if repository is None:
        return {}
    data = _SCRIPTED[repository]
    file = data.path.format(name)
    if path.is_dir() and not (path / file).is_file():  # A converted copy, which datasets can read.
        return {}

    def load(**_: Any) -> datasets.DatasetDict:
        if path.is_dir():
            found = path / file
        else:
            found = Path(hf_hub_download(repository, file, repo_type="dataset", revision=data.revision))
        return datasets.DatasetDict(
            {split: datasets.Dataset.from_list(rows) for split, rows in data.read(found, name).items()}
        )

    return {"custom_dataset": load}


def _has_script(folder: Path, repository: str) -> bool:
    return (folder / f"{Path(repository).name}.py").is_file()


def check_sentence_splitter(config: dict[str, Any]) -> None:
    """Downloads the NLTK data that IFEval needs. If that fails, IFEval itself would go on, and fail only in scoring.

    In `config`, each `!function` is still a path.
    """
    module = Path(str(config.get("process_results")).rpartition(".")[0] + ".py")
    if not (module.is_file() and b"ifeval import instructions_registry" in module.read_bytes()):
        return
    import nltk  # Slow to import, and few tasks need it.

    try:
        nltk.data.find("tokenizers/punkt_tab")
    except (LookupError, zipfile.BadZipFile):
        if not nltk.download("punkt_tab", quiet=True):
            raise TaskError(
                f"It needs NLTK's punkt_tab, which could not be downloaded. Run `{sys.executable} -m nltk.downloader "
                "punkt_tab`, or copy a folder that has it from another machine and name that folder in NLTK_DATA."
            ) from None
