"""Files that are replaced whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from dllm_runner.errors import UserError
from dllm_runner.wording import run_again

TEMPORARY_SUFFIX = ".dllm-tmp"


@contextmanager
def replacing(path: Path, encoding: str = "utf-8") -> Iterator[TextIO]:
    """A text file that takes the place of `path` once the block ends without an error."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}{TEMPORARY_SUFFIX}")
    try:
        with temporary.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        remedy = f"Make room or grant access, and {run_again()}."
        raise UserError(f"Cannot write {path}: {error.strerror}. {remedy}") from error
    finally:
        temporary.unlink(missing_ok=True)
