import json
import shutil
import threading
from functools import partial

import pytest

from dllm_runner.engine.backends.openai_client import Endpoint
from tests import tiny
from tests.engine.backends.stand_in_server import KEY, StandInServer


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("MODEL_API_KEY", KEY)
    monkeypatch.setattr("dllm_runner.engine.backends.server.Endpoint", partial(Endpoint, first_pause=0.001))
    with StandInServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def autoregressive(tmp_path_factory):
    """A tiny Qwen3, saved as transformers' own class."""
    folder = shutil.copytree(tiny.model("a2d-qwen3"), tmp_path_factory.mktemp("models") / "tiny-qwen3")
    config = json.loads((folder / "config.json").read_text())
    del config["auto_map"]
    config |= {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
