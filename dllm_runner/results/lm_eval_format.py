"""Translates what lm-eval writes under `--output_path` into our results and samples."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

RESULTS = "*_????-??-??T*.json"  # results_DATE.json, or NAME_DATE.json when the output path was NAME.json.
# lm-eval's model classes whose likelihoods are exact. Any other class may hold a diffusion model.
_AUTOREGRESSIVE = ("hf", "hf-auto", "huggingface", "vllm", "sglang", "local-completions", "openai-completions")


def sample_files(results_file: Path, results: dict[str, Any]) -> dict[str, Path]:
    date = results_file.stem.rpartition("_")[2]
    return {task: results_file.with_name(f"samples_{task}_{date}.jsonl") for task in results["configs"]}


def convert_results(logged: dict[str, Any]) -> dict[str, Any]:
    config = logged.get("config", {})
    return {
        "format_version": None,
        "results": logged["results"],
        "group_subtasks": {name: tasks for name, tasks in logged.get("group_subtasks", {}).items() if tasks},
        **{part: logged.get(part, {}) for part in ("n-samples", "higher_is_better", "versions")},
        "settings": {task: _settings(task_config, logged) for task, task_config in logged["configs"].items()},
        "model": {
            "name": logged.get("model_name") or config.get("model"),
            "family": f"lm-eval's {config.get('model')}",
            "dtype": str(config.get("model_dtype", "")).removeprefix("torch.") or None,
        },
        "environment": {"lm_eval": logged.get("lm_eval_version"), "transformers": logged.get("transformers_version")},
    }


def aggregations(logged: dict[str, Any]) -> dict[str, dict[str, str]]:
    """The aggregations' names, by task and metric. A task's own function is logged as source code, and left out."""
    return {
        task: {
            entry["metric"]: entry["aggregation"]
            for entry in config.get("metric_list") or ()
            if entry.get("aggregation") and "(" not in entry["aggregation"]
        }
        for task, config in logged["configs"].items()
    }


def _settings(task_config: dict[str, Any], logged: dict[str, Any]) -> dict[str, Any]:
    """The settings that mean the same for any kind of model, under our names."""
    settings = {
        "output_type": task_config.get("output_type"),
        "repeats": task_config.get("repeats", 1),
        "num_fewshot": task_config.get("num_fewshot", 0),
        "apply_chat_template": bool(logged.get("chat_template")),
        "system_instruction": logged.get("system_instruction"),
    }
    if settings["apply_chat_template"]:
        settings["fewshot_as_multiturn"] = bool(logged.get("fewshot_as_multiturn"))
    if logged.get("config", {}).get("model") in _AUTOREGRESSIVE and settings["output_type"] != "generate_until":
        settings["exact_likelihood"] = True
    generation = task_config.get("generation_kwargs") or {}
    for theirs, ours in {"max_gen_toks": "max_new_tokens", "until": "until", "temperature": "temperature"}.items():
        if theirs in generation:
            settings[ours] = generation[theirs]
    return settings


def convert_samples(task: str, lines: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """lm-eval logs a document once for each filter; we keep one sample with every filter's metrics."""
    samples: dict[int, dict[str, Any]] = {}
    for line in lines:
        sample = samples.setdefault(line["doc_id"], _sample(task, line))
        name = line.get("filter", "none")
        sample["metrics"] |= {f"{metric},{name}": line[metric] for metric in line.get("metrics", ())}
        replies = sample["replies"]
        likeliest = replies.index(max(replies)) if "choices" in sample else None
        sample["extracted"][name] = line["filtered_resps"][0] if likeliest is None else likeliest
    return iter(samples.values())


def _sample(task: str, line: dict[str, Any]) -> dict[str, Any]:
    requests = list(line["arguments"].values())
    sample = {
        "task": task,
        "doc_id": line["doc_id"],
        "doc": line["doc"],
        "prompt": requests[0]["arg_0"],
        "target": line["target"],
        "replies": [reply for replies in line["resps"] for reply in replies],
        "extracted": {},
        "metrics": {},
    }
    if isinstance(requests[0].get("arg_1"), str):  # A likelihood, which is logged as text: ["-1.5", "False"].
        sample["choices"] = [request["arg_1"] for request in requests]
        sample["replies"] = [float(reply[0]) for reply in sample["replies"]]
        contexts = [request["arg_0"] for request in requests]
        if len(set(contexts)) > 1:
            sample["contexts"] = contexts
    return sample
