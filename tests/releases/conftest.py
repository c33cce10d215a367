import shutil
from pathlib import Path

import pytest

from tests import tiny

RELEASES = [path.parent for path in sorted(Path(__file__).parent.glob("*/commands.json"))]


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path, monkeypatch):
    """The working folder, with what a user of one release stored in it, beside the tiny models."""
    home = shutil.copytree(request.param, tmp_path / "home")
    for file in filter(Path.is_file, home.rglob("*")):
        file.write_bytes(file.read_bytes().replace(b"/RELEASE", bytes(home)))
    (home / "tiny-models").symlink_to(tiny.TINY)
    monkeypatch.chdir(home)
    return home
