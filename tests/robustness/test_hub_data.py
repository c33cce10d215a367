"""A data set that the Hub does not supply gets the true cause. The Hub is a stand-in on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import datasets
import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

from dllm_runner import UserError, evaluate
from tests import tiny


class _Handler(BaseHTTPRequestHandler):
    """Answers with the server's `status`. With 200, it announces a file and sends only its start."""

    def do_HEAD(self):
        self.send_response(self.server.status)
        length = 1000 if self.server.status == 200 else 0
        headers = {"Content-Length": length, "ETag": '"abc"', "X-Repo-Commit": "a" * 40}
        for name, value in (headers | ({"X-Error-Code": "RepoNotFound"} if self.server.status == 404 else {})).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *_):
        pass


class _NoWaiting:
    """In place of the `time` module, between the client's retries."""

    def __getattr__(self, name):
        return (lambda _: None) if name == "sleep" else getattr(time, name)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for module, name in ((datasets.config, "HF_ENDPOINT"), (constants, "ENDPOINT")):
            monkeypatch.setattr(module, name, f"http://127.0.0.1:{server.server_port}")
        template = f"{constants.ENDPOINT}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        for module in (constants, file_download):  # Before version 1, the client keeps a copy in the second.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert file_download.hf_hub_url("a/b", "c", endpoint=constants.ENDPOINT).startswith("http://127.0.0.1:")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for module in (_http, file_download):
            monkeypatch.setattr(module, "time", _NoWaiting())
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (429, "HTTP 429.*Wait a few minutes"),
        (503, "The Hub is failing"),
        (200, "The connection dropped"),
        (None, "Offline mode is on"),
        (404, "doesn't exist on the Hub"),
    ],
)
def test_the_message_names_the_cause(hub, tmp_path, monkeypatch, status, message):
    hub.status = status
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", status is None)
    task = {"task": "sums", "dataset_path": "someone/sums", "test_split": "test", "doc_to_text": "{{q}}"}
    (tmp_path / "sums.yaml").write_text(json.dumps(task | {"doc_to_target": "{{a}}", "output_type": "loglikelihood"}))
    with pytest.raises(UserError, match=message) as caught:
        evaluate(tiny.model("llada"), tmp_path / "sums.yaml", show_progress=False)
    assert "Check the" not in str(caught.value)
