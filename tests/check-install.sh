#!/usr/bin/env bash
# Installs the committed or built package in a new environment outside the checkout, and uses it as a newcomer would.
# Usage: tests/check-install.sh wheel|git
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv environment
export PATH="$scratch/environment/bin:$PATH"
pip install -q "$(grep '^torch==' "$repository/constraints.txt")"
if [ "$1" = wheel ]; then
    pip wheel -q --no-deps --wheel-dir wheels "$repository"
    pip install -q --no-compile wheels/*.whl
else
    pip install -q --no-compile "git+file://$repository"
fi

dllm-eval demo --output demo --no-show-progress
dllm-eval run --model "$repository/tests/tiny-models/tiny-llada" --recipe llada-8b-base \
    --tasks "$repository/tests/tiny-models/tasks/toy_add.yaml" --limit 2 --output toy --no-show-progress
rm toy/report.html
dllm-eval report toy
dllm-eval install-plugin --task task

python - <<'PYTHON'
import json
from pathlib import Path

demo = json.loads(Path("demo/results.json").read_text())
assert demo["results"]["quiz_choice"]["acc,none"] > 0.5, demo["results"]
for name in ("demo/report.html", "toy/report.html", "task/task.yaml", "task/main.py", "task/setup.sh"):
    assert Path(name).stat().st_size, name
print("The installed package works.")
PYTHON
