import json
import shutil

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def autoregressive(tmp_path_factory):
    """A tiny Qwen3, saved as transformers' own class."""
    folder = shutil.copytree(tiny.model("a2d-qwen3"), tmp_path_factory.mktemp("models") / "tiny-qwen3")
    config = json.loads((folder / "config.json").read_text())
    del config["auto_map"]
    config |= {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
