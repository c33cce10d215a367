"""Models and adaptors from a stand-in for the Hub, on loopback."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import HfApi, constants, file_download, hf_hub_url
from huggingface_hub.utils import _http

from dllm_runner.errors import UserError
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.options import Options
from tests import tiny

COMMIT = "a" * 40
REPOSITORIES = {
    "someone/tiny-llada": {path.name: path for path in Path(tiny.model("llada")).iterdir()},
    "someone/loras": {f"step-9/{path.name}": path for path in Path(tiny.adaptor("llada")).iterdir()},
}


class Handler(BaseHTTPRequestHandler):
    """Serves REPOSITORIES. While the server is `limiting` it answers 429, and it cuts short the files in `drops`."""

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").strip("/").split("/")
        repository, action, name = "/".join(parts[:2]), parts[2:3], "/".join(parts[4:])
        if self.server.limiting:
            return self.answer(429)
        if not (files := REPOSITORIES.get(repository)):
            return self.answer(404, error="RepoNotFound")
        if action == ["resolve"]:
            return self.answer(200, files[name].read_bytes(), drop=name.endswith(self.server.drops))
        tree = [{"type": "file", "path": name, "size": path.stat().st_size, "oid": "0"} for name, path in files.items()]
        info = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(200, json.dumps(tree if action == ["tree"] else info).encode())

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body=b"", error="", drop=False):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET" and not drop:
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.limiting, server.drops = False, ()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # Older clients keep a copy.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert HfApi().endpoint == address and hf_hub_url("a/b", "c").startswith(address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for module in (_http, file_download):  # No waiting between retries.
            monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
        yield server
        server.shutdown()
    forget_connections()


def forget_connections():
    """Older clients decide on offline mode when they open their session."""
    getattr(_http, "reset_sessions", lambda: None)()


@pytest.fixture(params=["429", "offline"])
def cut_off(request, hub, monkeypatch):
    """Makes the Hub unavailable, and returns what the message must then say."""

    def cut():
        hub.limiting = request.param == "429"
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", not hub.limiting)
        forget_connections()
        return "HTTP 429" if hub.limiting else "Offline mode is on"

    return cut


def weights(model="someone/tiny-llada"):
    return open_checkpoint(Options(model=model)).files


def test_an_adaptor_in_a_subfolder_is_found_or_pointed_to(hub):
    _, found = tiny.load.__wrapped__("someone/tiny-llada", "someone/loras/step-9")
    _, expected = tiny.load(tiny.model("llada"), tiny.adaptor("llada"))
    assert torch.equal(tiny.logits(found, range(20)), tiny.logits(expected, range(20)))

    with pytest.raises(UserError, match="such as someone/loras/step-9"):
        open_checkpoint(Options(model="someone/tiny-llada", adaptor="someone/loras"))


def test_a_mistyped_name_is_not_blamed_on_the_network(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(UserError, match="folder runs/old/step-9 does not exist"):
        weights("runs/old/step-9")
    with pytest.raises(UserError, match=r"404.*Check the name"):
        weights("someone/nothing")


@pytest.mark.parametrize("cached", ["nothing", "the small files"])
def test_an_unavailable_hub_is_named(cut_off, cached):
    if cached != "nothing":
        open_checkpoint(Options(model="someone/tiny-llada"))
    with pytest.raises(UserError, match=cut_off()):
        weights()


def test_an_unavailable_hub_is_named_for_an_adaptors_base(cut_off, tmp_path):
    config = {"peft_type": "LORA", "base_model_name_or_path": "someone/tiny-llada"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=cut_off()):
        weights(str(tmp_path))


def test_a_cached_model_needs_no_hub(cut_off):
    files = weights()
    cut_off()
    assert weights() == files


@pytest.mark.parametrize("dropped", ["config.json", "00002.safetensors"])
def test_a_dropped_download_is_named_and_then_goes_on(hub, dropped):
    hub.drops = (dropped,)
    with pytest.raises(UserError, match="connection dropped"):
        weights()
    hub.drops = ()
    assert [path.read_bytes() == REPOSITORIES["someone/tiny-llada"][path.name].read_bytes() for path in weights()] == [
        True
    ] * 2
