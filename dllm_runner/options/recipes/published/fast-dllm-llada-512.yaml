description: Fast-dLLM's LLaDA-8B-Instruct with 512 tokens, and the prefix cache and a threshold of 0.9
include: fast-dllm-llada-plain
options:
  max_new_tokens: 512
  cache: prefix
  threshold: 0.9
tasks:
  gsm8k: {num_fewshot: 5, primary_metric: "exact_match,flexible-extract", published: 77.2}
  minerva_math: {num_fewshot: 4, primary_metric: math_verify, published: 36.0, task_version: 2}
  humaneval: {primary_metric: "pass@1,sanitized", published: 44.5, measured_with: the authors' own code sanitiser}
  mbpp: {num_fewshot: 3, primary_metric: "pass_at_1,none", published: 13.8}
