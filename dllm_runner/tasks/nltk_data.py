"""The sentence splitter that IFEval scores with."""

import sys
import threading
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from dllm_runner.errors import TaskError

SECONDS_TO_CONNECT = 3.0


def check_sentence_splitter(config: dict[str, Any]) -> None:
    """`config` is unresolved. On import, IFEval can wait minutes for this download, and then goes on without it."""
    module = Path(str(config.get("process_results")).rpartition(".")[0] + ".py")
    if not (module.is_file() and b"ifeval import instructions_registry" in module.read_bytes()) or _installed():
        return
    import nltk

    download = threading.Thread(target=nltk.download, args=["punkt_tab"], daemon=True)
    download.start()
    download.join(SECONDS_TO_CONNECT)
    if any(any(Path(folder, "tokenizers").glob("punkt_tab*")) for folder in nltk.data.path):  # It has begun.
        download.join()
    if not _installed():
        raise TaskError(
            f"It needs NLTK's punkt_tab, which could not be downloaded. Run `{sys.executable} -m nltk.downloader "
            "punkt_tab`, or copy a folder that has it from another machine and name that in NLTK_DATA."
        )


def _installed() -> bool:
    import nltk  # Slow to import, and few tasks need it.

    try:
        nltk.data.find("tokenizers/punkt_tab")
    except (LookupError, BadZipFile):
        return False
    return True
