description: Fast-dLLM's Dream-v0-Base-7B with 512 tokens, and the prefix cache and a threshold of 0.9
include: fast-dllm-dream-plain
options:
  max_new_tokens: 512
  cache: prefix
  threshold: 0.9
  block_length: 32
tasks:
  gsm8k: {num_fewshot: 5, primary_metric: "exact_match,flexible-extract", published: 74.0}
  minerva_math: {num_fewshot: 4, primary_metric: exact_match, published: 39.3, task_version: 2}
  humaneval: {primary_metric: "pass@1,sanitized", published: 54.3, measured_with: the authors' own code sanitiser}
  mbpp: {num_fewshot: 3, primary_metric: "pass_at_1,none", published: 55.2}
