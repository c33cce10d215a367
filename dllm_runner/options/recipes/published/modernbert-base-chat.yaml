description: ModernBERT-base-chat-v0.1 as dllm's script runs it
source: https://github.com/ZHZisZZ/dllm/tree/ca176752/examples/bert
measured_on: {dtype: bfloat16}
deviations:
  - dllm encodes prompts with BERT's special tokens, which puts [SEP] before the answer; we leave it out.
options:
  model: dllm-hub/ModernBERT-base-chat-v0.1
  apply_chat_template: true
  max_new_tokens: 256
  block_length: 32
  temperature: 0
  cfg_scale: 0
  mc_num: 32
tasks:
  gsm8k_bert: {num_fewshot: 0, primary_metric: "exact_match,flexible-extract", published: 3.6}
  bbh: {num_fewshot: 3, until: ["</s>", "Q"], primary_metric: exact_match, published: 21.1}  # dllm drops the blank-line stop.
  minerva_math:
    {num_fewshot: 4, primary_metric: math_verify, published: 3.1,
     measured_with: a fork of lm-eval that is older than version 3.1 of the task}
  mmlu: {num_fewshot: 5, primary_metric: acc, published: 26.2}
  hellaswag: {num_fewshot: 0, primary_metric: acc_norm, published: 34.5}
  winogrande: {num_fewshot: 5, primary_metric: acc, published: 48.8}
  ceval-valid: {num_fewshot: 5, primary_metric: acc, published: 25.1}
  cmmlu: {num_fewshot: 5, primary_metric: acc, published: 26.1}
  lambada_openai:
    {num_fewshot: 0, primary_metric: acc, published: 49.3,
     deviations: ["dllm's script lacks this task, so its settings are a guess."]}
