"""How large a table may be. Each reader checks as it goes, since a few kilobytes can unpack to any size."""

from pathlib import Path

from dllm_runner.errors import UserError
from dllm_runner.user_files import MIB

MOST_BYTES = 256 * MIB
MOST_ROWS = 2**20  # As many as a spreadsheet has.
MOST_CELLS = 2**24


def check_size(path: Path, *, size: int = 0, rows: int = 0, cells: int = 0) -> None:
    """`size` is in bytes, unpacked."""
    if size > MOST_BYTES:
        limit = f"{MOST_BYTES // MIB} MiB, packed or unpacked"
    elif rows > MOST_ROWS:
        limit = f"{MOST_ROWS:,} rows"
    elif cells > MOST_CELLS:
        limit = f"{MOST_CELLS:,} cells, empty ones included"
    else:
        return
    raise UserError(
        f"{path} is over the limit of {limit}. Split it, or delete the rows and columns that are not needed."
    )
