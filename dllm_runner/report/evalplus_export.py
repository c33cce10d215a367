"""A run's sanitised programs, in the form that `evalplus.evaluate --samples` reads."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from dllm_runner.atomic import replacing

EVALPLUS_FILES = "evalplus-*.jsonl"


def write_evalplus(folder: Path, samples: list[dict[str, Any]]) -> None:
    lines: dict[str, list[str]] = defaultdict(list)
    for sample in samples:
        task_id, programs = sample.get("details", {}).get("task_id"), sample["extracted"].get("sanitized")
        if task_id is not None and programs:
            lines[sample["task"]] += [json.dumps({"task_id": task_id, "solution": program}) for program in programs]
    for task, task_lines in lines.items():
        with replacing(folder / EVALPLUS_FILES.replace("*", re.sub(r"[^\w.-]", "_", task))) as file:
            file.writelines(line + "\n" for line in task_lines)
