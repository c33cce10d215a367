description: Fast-dLLM's Dream-v0-Base-7B with 256 tokens, and a threshold of 0.9
include: fast-dllm-dream-plain
deviations:
  - The threshold works in blocks here. Without a cache, the authors rank the whole canvas, with a quota a step.
options:
  threshold: 0.9
  block_length: 32
tasks:
  gsm8k: {num_fewshot: 5, primary_metric: "exact_match,flexible-extract", published: 74.2}
  minerva_math: {num_fewshot: 4, primary_metric: exact_match, published: 37.9, task_version: 2}
  humaneval: {primary_metric: "pass@1,sanitized", published: 49.4, measured_with: the authors' own code sanitiser}
  mbpp: {num_fewshot: 3, primary_metric: "pass_at_1,none", published: 53.8}
