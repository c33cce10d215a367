description: dllm's Qwen3-0.6B, trained as MDLM
source: https://github.com/ZHZisZZ/dllm/tree/ca176752/examples/a2d
measured_with: dllm's fork of lm-eval
options:
  model: dllm-hub/Qwen3-0.6B-diffusion-mdlm-v0.1
  apply_chat_template: true
  enable_thinking: false
  num_fewshot: 0
  max_new_tokens: 256
  block_length: 256
  temperature: 0
tasks:
  gsm8k_cot:
    {num_fewshot: 5, primary_metric: "exact_match,flexible-extract", published: 29.3,
     deviations: ["The script has 5 shots, and the README none."]}
  minerva_math: {primary_metric: math_verify, published: 8.7}
  bbh: {num_fewshot: 3, primary_metric: exact_match, published: 26.7}
  mmlu_letter: {max_new_tokens: 3, steps: 3, primary_metric: exact_match, published: 40.0}
  mmlu_pro: {primary_metric: exact_match, published: 17.3}
  hellaswag_letter: {max_new_tokens: 3, steps: 3, primary_metric: exact_match, published: 42.1}
  humaneval_instruct: {primary_metric: pass@1, published: 30.5}
  mbpp_instruct: {primary_metric: pass_at_1, published: 29.2}
