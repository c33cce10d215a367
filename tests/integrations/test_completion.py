import shutil
import subprocess

import pytest

from dllm_runner.cli.main import main

COMPLETE = """
source "$1"; shift
COMP_WORDS=(dllm-eval "$@"); COMP_CWORD=$#
$(complete -p dllm-eval | awk '{print $(NF - 1)}')
echo "${COMPREPLY[@]}"
"""


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["har"], "harness"),
        (["run", "--max-n"], "--max-new-tokens"),
        (["run", "--cache", "d"], "dual"),
        (["run", "--recipe", "llada-1"], "llada-1.5"),
        (["run", "--model", "scr"], "script"),
        (["compare", "scr"], "script"),
    ],
)
def test_bash_completes(words, expected, tmp_path, capsys):
    assert main(["completion", "bash"]) == 0
    (tmp_path / "script").write_text(capsys.readouterr().out)
    done = subprocess.run(["bash", "-c", COMPLETE, "bash", "./script", *words], cwd=tmp_path, capture_output=True)
    assert done.stdout.decode().split() == [expected]
