"""What a score cost, in the measures that papers on decoding give."""

from dllm_runner.analysis.runs import Results
from dllm_runner.analysis.scores import subtasks_of


def cost_of(results: Results, name: str) -> dict[str, float | None] | None:
    """None where no model ran. A shared pass counts for each request that needed it, so sharing gains nothing.

    A request is one reply, or for a likelihood task one document.
    """
    tasks = subtasks_of(results, name)
    costs = [results.get("cost", {}).get(task) for task in tasks]
    if not all(costs) or not any(cost["forward_passes"] or cost["shared_passes"] or cost["seconds"] for cost in costs):
        return None
    passes = sum(cost["forward_passes"] + cost["shared_passes"] for cost in costs)  # 0 where a backend does not say.
    replies = (results.get("counts", {}).get(task, {}).get("replies") for task in tasks)
    requests = sum(count or results["n-samples"][task]["effective"] for task, count in zip(tasks, replies, strict=True))
    generated = passes and all("tokens_per_forward" in cost for cost in costs)
    seconds = sum(cost["seconds"] for cost in costs)
    return {
        "passes_per_request": passes / requests or None,
        "tokens_per_forward": sum(cost["reply_tokens"] for cost in costs) / passes if generated else None,
        "seconds_per_request": seconds / requests,
        "seconds": seconds,
    }
