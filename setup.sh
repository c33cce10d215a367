#!/usr/bin/env bash
# Adds the evaluator's dependencies to the Python environment that Transformer Lab made for it.
# Packages that already fit are left alone, and an installed torch is never replaced.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

fail() {
    echo "Diffusion LLM Evaluator: setup failed. $1" >&2
    exit 1
}

python=$(command -v python || command -v python3) || fail "No Python is on PATH. Install Python 3.11 or newer."
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "It needs Python 3.11 or newer, and $python is $("$python" --version)."

requirements=$(mktemp)
trap 'rm -f "$requirements"' EXIT
"$python" - >"$requirements" <<'PYTHON' || fail "Cannot read pyproject.toml. Run 'dllm-eval install-plugin' again."
import sys
import tomllib
from importlib.metadata import distributions

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
print(*project["dependencies"], sep="\n")
if sys.platform == "linux":
    print(*project["optional-dependencies"]["4bit"], sep="\n")
# The app chose this build of torch for the machine's GPU, and this release of the SDK for its job files.
for name in ("torch", "transformerlab"):
    installed = next(iter(distributions(name=name)), None)
    print(f"{name}=={installed.version}" if installed else name)
PYTHON

# The app's own environments have uv and no pip; a remote machine may have only pip.
if command -v uv >/dev/null; then
    install=(uv pip install --python "$python")
else
    install=("$python" -m pip install)
fi
"${install[@]}" -r "$requirements" ||
    fail "The installer's message is above. Check the network and the disk. If it names torch, upgrade torch first."

echo "Diffusion LLM Evaluator: ready."
