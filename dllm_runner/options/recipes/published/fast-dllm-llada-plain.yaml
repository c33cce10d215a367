description: Fast-dLLM's LLaDA-8B-Instruct with 256 tokens, and no cache or threshold
source: https://github.com/NVlabs/Fast-dLLM/tree/24cc59e/llada, and Table 1 in arXiv 2505.22618
measured_on: {dtype: bfloat16}
deviations:
  - The authors name no metrics, and have no script for MATH or MBPP. Those follow the script for GSM8K.
options:
  model: GSAI-ML/LLaDA-8B-Instruct
  apply_chat_template: true
  fewshot_as_multiturn: false
  block_length: 32
  temperature: 0
  max_new_tokens: 256
tasks:
  gsm8k: {num_fewshot: 5, primary_metric: "exact_match,flexible-extract", published: 79.3}
  minerva_math: {num_fewshot: 4, primary_metric: math_verify, published: 33.5, task_version: 2}
  humaneval: {primary_metric: "pass@1,sanitized", published: 41.5, measured_with: the authors' own code sanitiser}
  mbpp: {num_fewshot: 3, primary_metric: "pass_at_1,none", published: 29.4}
