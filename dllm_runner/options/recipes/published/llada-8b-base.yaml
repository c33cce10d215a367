description: LLaDA-8B-Base as in its paper's main table, with no guidance and 1,024 tokens
source: https://github.com/ML-GSAI/LLaDA/blob/b7e6c35/EVAL.md
measured_on: {dtype: bfloat16}
options:
  model: GSAI-ML/LLaDA-8B-Base
  apply_chat_template: false
  max_new_tokens: 1024
  block_length: 1024
  temperature: 0
  cfg_scale: 0
  mc_num: 128
tasks:  # Each task_version is that of lm-eval 0.4.8, which the authors' script installs.
  arc_challenge: {num_fewshot: 0, primary_metric: acc_norm, published: 45.9}
  hellaswag: {num_fewshot: 0, primary_metric: acc_norm, published: 70.5}
  truthfulqa_mc2: {num_fewshot: 0, primary_metric: acc, published: 46.1, task_version: 2}
  winogrande: {num_fewshot: 5, primary_metric: acc, published: 74.8}
  gpqa_main_n_shot: {num_fewshot: 5, primary_metric: acc, published: 25.2, task_version: 2}
  piqa: {num_fewshot: 0, primary_metric: acc_norm, published: 73.6}
  mmlu: {num_fewshot: 5, mc_num: 1, primary_metric: acc, published: 65.9}
  cmmlu: {num_fewshot: 5, mc_num: 1, primary_metric: acc, published: 69.9}
  ceval-valid: {num_fewshot: 5, mc_num: 1, primary_metric: acc, published: 70.5}
  bbh: {num_fewshot: 3, primary_metric: exact_match, published: 49.7, task_version: 3}
  gsm8k: {num_fewshot: 5, primary_metric: "exact_match,strict-match", published: 70.3}
  minerva_math: {num_fewshot: 4, primary_metric: exact_match, published: 31.4, task_version: 2}
  humaneval: {num_fewshot: 0, primary_metric: "pass@1,create_test", published: 35.4}
  mbpp: {num_fewshot: 3, primary_metric: "pass_at_1,none", published: 40.0}
