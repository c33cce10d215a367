import os
import sys
import tempfile

import pytest

from tests.plugin.apps import Classic, Current, sdk_folder

# For the tests that run our modules in this process. A job's own process gets the SDK of its app.
sys.path.append(str(sdk_folder(Current.sdk)))
os.environ["TFL_HOME_DIR"] = tempfile.gettempdir()  # Without one, importing the SDK creates ~/.transformerlab.


@pytest.fixture(params=[Classic, Current])
def app(request, tmp_path):
    app = request.param(tmp_path / "app")
    yield app
    app.close()


@pytest.fixture
def current(tmp_path):
    return Current(tmp_path / "app")


@pytest.fixture
def workspace(current, monkeypatch):
    from dllm_runner.plugin.workspace import Workspace

    monkeypatch.setenv("TFL_WORKSPACE_DIR", str(current.workspace))
    return Workspace()
