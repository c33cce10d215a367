import os
import socket
from pathlib import Path

import pytest

# Tests run in parallel, on models too small to gain from threads. Set before torch is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest_plugins = ["tests.made_runs", "tests.scoring.fixtures"]

SHARED = Path(__file__).parents[2] / "shared"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request):
    """Runs the test twice: on a stand-in H100, where the value is the stand-in machine, and on a real GPU (None)."""
    if request.param == "real":
        yield None
    else:
        from tests.stand_in_card import cards

        with cards() as machine:
            yield machine


@pytest.fixture
def port():
    """A free port on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="session")
def shared():
    """The folder of benchmark data and Hub files beside the repository. Only its absence skips a test."""
    folder = Path(os.environ.get("DLLM_SHARED", SHARED))
    if not folder.exists() and "DLLM_SHARED" not in os.environ:
        pytest.skip("needs ../shared")
    if missing := [name for name in ("datasets", "hub-files", "real-replies") if not (folder / name).is_dir()]:
        pytest.fail(f"{folder} lacks {', '.join(missing)}")
    return folder


@pytest.fixture(scope="session")
def bubblewrap():
    from dllm_runner.scoring.code.isolation import why_bubblewrap_is_missing

    if reason := why_bubblewrap_is_missing():
        pytest.skip(f"needs bubblewrap: {reason}")
