#!/usr/bin/env bash
# Tests OpenCompass and Lighteval, each in an environment of its own, since their pins exclude each other.
#
#   run-external.sh [opencompass] [lighteval]
#
# The environments are kept in $VENVS, or else in the repository.
set -euo pipefail
cd "$(dirname "$0")/../.."

# OpenCompass needs NumPy 1, which the newest pyarrow refuses. Lighteval hashes text, which xxhash 4 refuses.
declare -A packages=([opencompass]='opencompass==0.5.4 pyarrow<23' [lighteval]='lighteval==0.13.0 xxhash<4')
[ $# -gt 0 ] || set -- opencompass lighteval
for framework in "$@"; do
    read -ra wanted <<<"${packages[$framework]:?Name opencompass or lighteval}"
    venv="${VENVS:-$PWD}/.venv-$framework"
    if ! cmp -s <(cat pyproject.toml - <<<"${wanted[*]}") "$venv/installed-from"; then
        "${PYTHON:-python3}" -m venv "$venv"
        "$venv/bin/pip" install --quiet "$(grep '^torch==' constraints.txt)"
        "$venv/bin/pip" install --quiet --editable . pytest
        # By itself, because it replaces a package that we pin. See docs/integrations.md.
        "$venv/bin/pip" install --quiet --no-warn-conflicts "${wanted[@]}"
        cat pyproject.toml - <<<"${wanted[*]}" >"$venv/installed-from"
    fi
    HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 "$venv/bin/python" -m pytest -q --disable-warnings \
        "tests/integrations/external_$framework.py"
done
