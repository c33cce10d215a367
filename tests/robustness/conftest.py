import shutil

import pytest

from tests.robustness import runs


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """A finished run of the default command. Read it, and leave it as it is."""
    output = tmp_path_factory.mktemp("unbroken")
    assert runs.run(output) == 0
    return output


@pytest.fixture
def finished(unbroken, tmp_path):
    """A copy of that run, to do anything with."""
    return shutil.copytree(unbroken, tmp_path / "run")


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if the model is loaded."""
    monkeypatch.setattr("dllm_runner.models.loading.Loader.load", lambda *_, **__: pytest.fail("Weights were loaded."))
