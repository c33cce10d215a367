import json
import statistics

import pytest


@pytest.fixture
def make_run(tmp_path):
    """Writes a run folder from `{task: [a value for each document]}`, where None leaves the document out."""

    def make(name, values, *, metric="acc,none", total=statistics.fmean, sample=None, **results):
        samples = [
            {
                "task": task,
                "doc_id": doc_id,
                "doc": {"question": f"Question {doc_id} of {task}?"},
                "prompt": f"Q: Question {doc_id} of {task}?\nA:",
                "target": "yes",
                "replies": [reply := "yes" if value else "no"],
                "extracted": {"none": reply},
                "metrics": {metric: value},
            }
            | (sample(doc_id) if sample else {})
            for task, column in values.items()
            for doc_id, value in enumerate(column)
            if value is not None
        ]
        scored = {task: [value for value in column if value is not None] for task, column in values.items()}
        totals = {
            task: {metric: total(column), metric.replace(",", "_stderr,"): 0.05} for task, column in scored.items()
        }
        results = {
            "format_version": 1,
            "status": "complete",
            "primary_metrics": dict.fromkeys(values, metric),
            "n-samples": {task: {"original": len(values[task]), "effective": len(scored[task])} for task in values},
            "higher_is_better": {},
            "settings": {task: {"steps": 32} for task in values},
            "failures": {},
            "model": {"name": "model"},
            **results,
            "results": totals | results.get("results", {}),
        }
        folder = tmp_path / name
        folder.mkdir(parents=True)
        (folder / "results.json").write_text(json.dumps(results))
        (folder / "samples.jsonl").write_text("".join(json.dumps(line) + "\n" for line in samples))
        return folder

    return make
