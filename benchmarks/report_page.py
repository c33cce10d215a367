"""Times report.html for a run: writing it, opening it in Chromium, and searching all its samples.

python benchmarks/report_page.py RUN_FOLDER
"""

import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

from dllm_runner.report.run_page import write_report

FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update "
    "--disable-sync"
)


@contextmanager
def timed(what: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{what}: {time.perf_counter() - start:.2f} s")


def main(run: str) -> None:
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as driver:
        with timed("write"):
            path = write_report(run, Path(scratch, "report.html"))
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS.split())
        page = browser.new_page()
        time.sleep(5)  # Chromium goes on starting up after it has opened a tab.
        with timed("open, until the first samples show"):
            page.goto(path.as_uri())
            page.wait_for_selector(".sample")
        print(f"{path.stat().st_size / 1e6:.1f} MB, showing {page.inner_text('#count')}")
        with timed("first search"):
            page.fill("#search", "words that no sample holds")
            page.wait_for_selector("#count:text('No sample')")
        browser.close()


if __name__ == "__main__":
    main(sys.argv[1])
