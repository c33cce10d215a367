description: Fast-dLLM's Dream-v0-Base-7B with 256 tokens, and no cache or threshold
source: https://github.com/NVlabs/Fast-dLLM/tree/24cc59e/dream, and Table 2 in arXiv 2505.22618
measured_on: {dtype: bfloat16}
deviations:
  - The authors name no metrics, and have no script for MATH or MBPP. Those follow the script for GSM8K.
options:
  model: Dream-org/Dream-v0-Base-7B
  apply_chat_template: false
  top_p: 1
  temperature: 0
  max_new_tokens: 256
tasks:
  gsm8k: {num_fewshot: 5, primary_metric: "exact_match,flexible-extract", published: 75.0}
  minerva_math: {num_fewshot: 4, primary_metric: exact_match, published: 38.4, task_version: 2}
  humaneval: {primary_metric: "pass@1,sanitized", published: 49.4, measured_with: the authors' own code sanitiser}
  mbpp: {num_fewshot: 3, primary_metric: "pass_at_1,none", published: 56.6}
