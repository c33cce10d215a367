description: Fast-dLLM's LLaDA-8B-Instruct with 256 tokens, and the prefix cache
include: fast-dllm-llada-plain
options:
  cache: prefix
tasks:
  gsm8k: {num_fewshot: 5, primary_metric: "exact_match,flexible-extract", published: 79.5}
  minerva_math: {num_fewshot: 4, primary_metric: math_verify, published: 33.3, task_version: 2}
  humaneval: {primary_metric: "pass@1,sanitized", published: 42.7, measured_with: the authors' own code sanitiser}
  mbpp: {num_fewshot: 3, primary_metric: "pass_at_1,none", published: 29.6}
