"""Text that only looks like a list is one answer."""

import pytest
import yaml

from dllm_runner.options import Options
from dllm_runner.tasks.catalog.selection import select
from dllm_runner.tasks.loading import load_task
from tests.scoring.small_sets import exact_match, write_lines

TEXT = '["pear", "fig"]'
ROW = {"q": "?", "text": TEXT, "padded": f" {TEXT}\n", "nested": {"texts": [TEXT]}, "fruit": ["pear", "fig"]}


@pytest.mark.parametrize(
    ("target", "is_one_answer"),
    [
        ("text", True),
        ("{{text}}", True),
        ("{{padded | trim}}", True),
        ("{{nested.texts[0]}}", True),
        ("{% if q %}{{text}}{% endif %}", True),
        ("{{fruit | tojson}}", True),
        ("fruit", False),
        ("{{fruit}}", False),
        ("{{fruit[:2]}}", False),
        ('["{{fruit[0]}}", "{{fruit[1]}}"]', False),
    ],
)
def test_only_a_real_list_accepts_any_item(tmp_path, target, is_one_answer):
    write_lines(tmp_path / "rows.jsonl", [ROW])
    config = {"task": "pick", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    config |= {"test_split": "test", "doc_to_text": "q", "doc_to_target": target}
    (tmp_path / "pick.yaml").write_text(yaml.safe_dump(config | {"metric_list": [{"metric": "exact_match"}]}))
    task = load_task(select([str(tmp_path / "pick.yaml")]).tasks["pick"], Options(), print)
    verdicts = [exact_match(task, ROW, reply) for reply in (TEXT, "fig", "f")]
    assert verdicts == [is_one_answer, not is_one_answer, 0]
