import pytest

from dllm_runner import evaluate
from tests import tiny


@pytest.fixture(scope="session")
def run_samples(tmp_path_factory):
    """The samples that `dllm-eval run` gives, which every integration has to repeat."""

    def run(family, task, **options):
        folder = tmp_path_factory.mktemp("run")
        evaluate(tiny.model(family), tiny.task(task), folder, **{"device": "cpu", "show_progress": False} | options)
        return tiny.read_lines(folder / "samples.jsonl")

    return run
