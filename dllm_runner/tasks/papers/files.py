"""Fetches the authors' own files, pinned by commit and digest. They are read as data, and never imported or run."""

import ast
import csv
import hashlib
import json
import os
from pathlib import Path

import datasets
import requests

from dllm_runner.atomic import replacing
from dllm_runner.errors import TaskError, UserError, did_you_mean
from dllm_runner.options import Options
from dllm_runner.wording import flag

HOST = "https://raw.githubusercontent.com"
COMMITS = {
    "dllm-reasoning/d1": "837888f22c21a5da91a0af2b0d7b19e81d9b47ec",
    "DreamLM/Dream": "fac0a7f2664b4adf0925fe682b7866923fa2d62b",
}
# Keyed by ORG/NAME/PATH, which is also the file's path under `data_dir`.
SHA256 = {
    "dllm-reasoning/d1/eval/gsm8k.py": "32340c4aef00d05ba95836d5fca2431718a0575850cd3743ccf2831dc5a69873",
    "dllm-reasoning/d1/eval/math500.py": "99228831a1567e936e26339ecaa121edea3dcc36657d5a688bf61bfeadf48d46",
    "dllm-reasoning/d1/eval/countdown.py": "a65754cf320e0c65265c31965060536a1cb1cd98e0c0a459848804179bc90e9a",
    "dllm-reasoning/d1/eval/sudoku.py": "8fa4e497e20076b103c88cb17a9b2cfa09c6358495b2fde19fc5c675b3ea3590",
    "dllm-reasoning/d1/dataset/countdown_cd3_test.jsonl": (
        "9916f614621e26fb2b035ed4ea641e35e4fff0d533bb9b9c7bcaaa61017d88c6"
    ),
    "dllm-reasoning/d1/dataset/4x4_test_sudoku.csv": "ef86c7c28ebef88484d85fda59b3909a7b621241aa1abf36343437dbc4a3ffb6",
    "DreamLM/Dream/eval/data/cd3_test.jsonl": "14f727ff203f34f7ddcc05108c95f06414ff1baaa6f8e268c6c72699ec08e389",
    "DreamLM/Dream/eval/data/cd4_test.jsonl": "c55f37ac962491a1bd9372885827297d22378dcdbb962392dad0747828b2fd39",
    "DreamLM/Dream/eval/data/cd5_test.jsonl": "a032617b369385373040e68e4c003bb143894ade669a0da2f0ad1f78e85e2eef",
    "DreamLM/Dream/eval/data/sudoku_4x4_10.jsonl": "3f5ceb59a1b2ebca3fa1ca4e4b6c2cfee2818c274e1c66a030148799413151cc",
}
_SECONDS_TO_WAIT = 30


def read_rows(name: str, options: Options) -> list[dict[str, str]]:
    """The rows of a CSV or JSON Lines file. A CSV's cells stay text, since a Sudoku may start with 0."""
    lines = read_file(name, options).splitlines()
    return list(csv.DictReader(lines) if name.endswith(".csv") else map(json.loads, lines))


def read_constant(name: str, variable: str, options: Options) -> str:
    """The text that a Python file assigns to a variable."""
    for node in ast.parse(read_file(name, options)).body:
        match node:
            case ast.Assign(targets=[ast.Name(id=assigned)]) if assigned == variable:
                return _joined(node.value)
    raise UserError(f"{name} does not define {variable}. Correct the task's instruction.")


def read_file(name: str, options: Options) -> str:
    """The text of a pinned file: from `data_dir`, else from the cache, else downloaded from its repository."""
    if name not in SHA256:
        raise UserError(
            f"{name} is not a pinned file.{did_you_mean(name, SHA256)} For your own data, use dataset_path instead."
        )
    organisation, repository, path = name.split("/", 2)
    url = f"{HOST}/{organisation}/{repository}/{COMMITS[f'{organisation}/{repository}']}/{path}"
    if options.data_dir and (local := Path(options.data_dir).expanduser() / name).is_file():
        if not _is_pinned(content := local.read_bytes(), name):
            raise UserError(
                f"{local} is not the authors' file: its SHA-256 differs, as after an edit or a change of line endings. "
                f"Replace it with {url}"
            )
        return content.decode()

    cached = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dllm-eval" / "papers" / SHA256[name]
    if not (cached.is_file() and _is_pinned(cached.read_bytes(), name)):
        text = _download(url, name)
        cached.parent.mkdir(parents=True, exist_ok=True)
        with replacing(cached) as file:
            file.write(text)
    return cached.read_bytes().decode()


def _download(url: str, name: str) -> str:
    remedy = f"Save {url} as DIR/{name}, and {flag('data_dir', 'DIR', verb='pass')}."
    if datasets.config.HF_HUB_OFFLINE:
        raise TaskError(f"Offline mode is on, and one of its files is not in the cache. {remedy}")
    try:
        response = requests.get(url, timeout=_SECONDS_TO_WAIT)
        response.raise_for_status()
    except requests.RequestException as error:
        cause = type(error).__name__ if error.response is None else f"HTTP {error.response.status_code}"
        raise TaskError(f"One of its files could not be downloaded ({cause}). {remedy}") from error
    if not _is_pinned(response.content, name):
        raise TaskError(f"A download is not the authors' file: its SHA-256 differs. {remedy}")
    return response.content.decode()


def _is_pinned(content: bytes, name: str) -> bool:
    return hashlib.sha256(content).hexdigest() == SHA256[name]


def _joined(node: ast.expr) -> str:
    """The value of a string literal, or of several that are joined by `+`."""
    return _joined(node.left) + _joined(node.right) if isinstance(node, ast.BinOp) else ast.literal_eval(node)
