"""Runs a job in a child process, and watches for Stop and for the child's sudden death.

0.30 sends no signal on Stop. It also marks a job COMPLETE whenever its process ends, even if that ran out of memory.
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
        stderr=subprocess.STDOUT,  # 0.30 drops stderr.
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
    job.fail(f"{_cause_of_death(status)} Finished answers are kept. To go on, {job.how_to_resume}.")
    return 1


def _child_environment() -> dict[str, str]:
    search_path = filter(None, (str(PACKAGE.parent), os.environ.get("PYTHONPATH")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path), FORM_FIELDS: json.dumps(field_titles())}
    # 0.30 names the team's workspace in a context variable, which no child or thread inherits.
    if not storage.is_remote_path(workspace := asyncio.run(dirs.get_workspace_dir())):
        environment["TFL_WORKSPACE_DIR"] = workspace
    return environment


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "The evaluator was killed, most likely for lack of memory. Lower batch_size in More options."
    if status < 0:
        return f"The evaluator crashed: {signal.strsignal(-status)}."
    return f"The evaluator ended with status {status}. If the log names a missing package, reinstall the plugin."
