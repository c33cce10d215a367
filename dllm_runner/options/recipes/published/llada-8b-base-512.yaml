description: LLaDA-8B-Base with no guidance and 512 tokens
include: llada-8b-base
options:
  max_new_tokens: 512
  block_length: 512
tasks:
  bbh: {num_fewshot: 3, primary_metric: exact_match, published: 50.4, task_version: 3}
  gsm8k: {num_fewshot: 5, primary_metric: "exact_match,strict-match", published: 70.8}
  minerva_math: {num_fewshot: 4, primary_metric: exact_match, published: 30.9, task_version: 2}
  humaneval: {num_fewshot: 0, primary_metric: "pass@1,create_test", published: 32.9}
  mbpp: {num_fewshot: 3, primary_metric: "pass_at_1,none", published: 39.2}
