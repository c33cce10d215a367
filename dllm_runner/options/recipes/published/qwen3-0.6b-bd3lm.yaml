description: dllm's Qwen3-0.6B, trained as BD3LM
source: https://github.com/ZHZisZZ/dllm/tree/ca176752/examples/a2d
measured_with: dllm's fork of lm-eval
options:
  model: dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1
  apply_chat_template: true
  enable_thinking: false
  num_fewshot: 0
  max_new_tokens: 256
  block_length: 32
  temperature: 0
tasks:
  gsm8k_cot: {primary_metric: "exact_match,flexible-extract", published: 46.3}
  minerva_math: {primary_metric: math_verify, published: 12.9}
  bbh: {num_fewshot: 3, primary_metric: exact_match, published: 26.6}
  mmlu_letter: {max_new_tokens: 3, steps: 3, primary_metric: exact_match, published: 39.1}
  mmlu_pro: {primary_metric: exact_match, published: 13.8}
  hellaswag_letter: {max_new_tokens: 3, steps: 3, primary_metric: exact_match, published: 39.3}
  humaneval_instruct: {primary_metric: pass@1, published: 46.3}
  mbpp_instruct: {primary_metric: pass_at_1, published: 38.2}
