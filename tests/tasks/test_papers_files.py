"""Finding and downloading the authors' files, with a server on loopback in their host's place."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import datasets
import pytest

from dllm_runner.errors import TaskError, UserError
from dllm_runner.options import Options
from dllm_runner.tasks.papers import files

NAME = "dllm-reasoning/d1/eval/gsm8k.py"
CONTENT = b'raise SystemExit\r\nOTHER = 1\nPROMPT = ("a \\\\boxed" + "{}" + """\n\xc3\xa9""")\n'


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The file as the server has it."""
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "host")) as server:
        address, port = server.server_address
        assert address == "127.0.0.1"
        monkeypatch.setattr(files, "HOST", f"http://{address}:{port}")
        monkeypatch.setenv("no_proxy", address)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setitem(files.SHA256, NAME, hashlib.sha256(CONTENT).hexdigest())
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield save(tmp_path / "host/dllm-reasoning/d1" / files.COMMITS["dllm-reasoning/d1"] / "eval/gsm8k.py", CONTENT)
        server.shutdown()


def test_a_file_is_downloaded_once_and_read_without_running_it(served):
    assert files.read_constant(NAME, "PROMPT", Options()) == "a \\boxed{}\né"
    served.unlink()
    assert files.read_file(NAME, Options()).encode() == CONTENT


def test_a_damaged_cache_is_downloaded_again(served, tmp_path):
    save(tmp_path / "cache/dllm-eval/papers" / files.SHA256[NAME], CONTENT[:5])
    assert files.read_file(NAME, Options()).encode() == CONTENT


def test_a_failed_download_names_the_cause_and_the_remedy_and_is_not_kept(served, tmp_path, monkeypatch):
    served.write_bytes(b"<html>Sign in</html>")
    with pytest.raises(TaskError, match=r"SHA-256 differs.*--data-dir"):
        files.read_file(NAME, Options())
    served.unlink()
    with pytest.raises(TaskError, match=rf"HTTP 404.*DIR/{NAME}"):
        files.read_file(NAME, Options())
    served.write_bytes(CONTENT)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.raises(TaskError, match="Offline mode"):
        files.read_file(NAME, Options())
    assert not (tmp_path / "cache").exists()


def test_data_dir_comes_first_and_must_hold_the_authors_file(served, tmp_path):
    options = Options(data_dir=tmp_path / "data")
    local = save(tmp_path / "data" / NAME, CONTENT.replace(b"\n", b"\r\n"))
    with pytest.raises(UserError, match=r"not the authors' file.*line endings"):
        files.read_file(NAME, options)
    served.unlink()
    local.write_bytes(CONTENT)
    assert files.read_file(NAME, options).encode() == CONTENT
