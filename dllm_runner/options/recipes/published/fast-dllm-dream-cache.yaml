description: Fast-dLLM's Dream-v0-Base-7B with 256 tokens, and the prefix cache
include: fast-dllm-dream-plain
options:
  cache: prefix
  block_length: 32
tasks:
  gsm8k: {num_fewshot: 5, primary_metric: "exact_match,flexible-extract", published: 74.3}
  minerva_math: {num_fewshot: 4, primary_metric: exact_match, published: 36.8, task_version: 2}
  humaneval: {primary_metric: "pass@1,sanitized", published: 53.7, measured_with: the authors' own code sanitiser}
  mbpp: {num_fewshot: 3, primary_metric: "pass_at_1,none", published: 53.2}
