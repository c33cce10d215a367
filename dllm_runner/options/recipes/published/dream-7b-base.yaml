description: Dream-v0-Base-7B as its authors' scripts run it
source: >-
  settings https://github.com/DreamLM/Dream/tree/fac0a7f/eval,
  scores https://github.com/ZHZisZZ/dllm/blob/ca176752/examples/dream/README.md (the official row)
measured_on: {dtype: bfloat16}
options:
  model: Dream-org/Dream-v0-Base-7B
  apply_chat_template: false
  remasking: entropy
  top_p: 0.95
  cfg_scale: 0
  mc_num: 128
tasks:  # Each task_version is that of lm-eval 0.4.8, which was current then and which the authors forked.
  mmlu: {num_fewshot: 5, primary_metric: acc, published: 69.5}
  arc_easy: {num_fewshot: 0, primary_metric: acc_norm, published: 83.9}
  arc_challenge: {num_fewshot: 0, primary_metric: acc_norm, published: 59.9}
  hellaswag: {num_fewshot: 0, primary_metric: acc_norm, published: 73.3}
  piqa: {num_fewshot: 0, primary_metric: acc_norm, published: 75.8}
  gpqa_main_n_shot: {num_fewshot: 5, primary_metric: acc, published: 36.6, task_version: 2}
  winogrande: {num_fewshot: 5, primary_metric: acc, published: 74.8}
  race: {num_fewshot: 0, primary_metric: acc, published: 44.7, task_version: 2}
  gsm8k_cot:
    {num_fewshot: 8, max_new_tokens: 256, temperature: 0,
     primary_metric: "exact_match,flexible-extract", published: 77.2}
  minerva_math: {num_fewshot: 4, max_new_tokens: 512, temperature: 0, primary_metric: exact_match, published: 39.6, task_version: 2}
  bbh: {num_fewshot: 3, max_new_tokens: 512, temperature: 0, primary_metric: exact_match, published: 57.9, task_version: 3}
  humaneval:
    {num_fewshot: 0, max_new_tokens: 512, temperature: 0.2, primary_metric: "pass@1,sanitized", published: 57.9,
     measured_with: the authors' own code sanitiser}
  mbpp: {num_fewshot: 3, max_new_tokens: 512, temperature: 0.2, primary_metric: "pass_at_1,none", published: 56.2}
