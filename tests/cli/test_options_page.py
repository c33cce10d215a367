from pathlib import Path

from dllm_runner.cli.options_page import options_page


def test_the_options_page_is_current():
    assert (Path(__file__).parents[2] / "docs" / "options.md").read_text() == options_page(), "Run `make generated`."
