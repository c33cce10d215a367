"""Runs a job in a child process, and watches for Stop and for the child's sudden death.

The classic app sends no signal, and calls any job COMPLETE whose process has ended, also for lack of memory.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time

from lab import dirs, storage

from dllm_runner.errors import UserError
from dllm_runner.plugin.bundle import PACKAGE
from dllm_runner.plugin.fields import field_titles
from dllm_runner.plugin.jobs import open_job
from dllm_runner.report.plain_text import show
from dllm_runner.wording import FORM_FIELDS

POLL_SECONDS = 0.5


def main() -> int:
    """Returns the exit status."""
    try:
        job = open_job()
    except UserError as error:
        show(error, to_stderr=True)
        return 2
    sys.stdout.flush()
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "dllm_runner.plugin.job_run", *sys.argv[1:]],
        env=_child_environment(),
        stderr=subprocess.STDOUT,  # The classic app drops stderr.
    )
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    while child.poll() is None and not job.stop_requested():
        time.sleep(POLL_SECONDS)
    child.terminate()
    status = child.wait()
    if job.has_ended():
        return max(status, 0)
    if job.stop_requested() or status == -signal.SIGTERM:
        job.mark_stopped()
        return 0
    job.fail(f"{_cause_of_death(status)} Finished answers are kept: queue the same task again to go on.")
    return 1


def _child_environment() -> dict[str, str]:
    search_path = filter(None, (str(PACKAGE.parent), os.environ.get("PYTHONPATH")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path), FORM_FIELDS: json.dumps(field_titles())}
    # The classic app names the team's workspace in a context variable, which no child or thread inherits.
    if not storage.is_remote_path(workspace := asyncio.run(dirs.get_workspace_dir())):
        environment["TFL_WORKSPACE_DIR"] = workspace
    return environment


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "The evaluator was killed, most likely for lack of memory. Lower batch_size, or use a smaller dtype."
    if status < 0:
        return f"The evaluator crashed: {signal.strsignal(-status)}."
    return f"The evaluator ended with status {status}. If the output above names a missing package, install it anew."
