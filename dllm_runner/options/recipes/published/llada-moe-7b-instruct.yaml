description: LLaDA-MoE-7B-A1B-Instruct as dInfer's script sizes it
source: https://huggingface.co/inclusionAI/LLaDA2.0-mini-preview
measured_with: prompts, shot counts and graders that the authors do not give
deviations: [The paper's own settings are unconfirmed.]
options:
  model: inclusionAI/LLaDA-MoE-7B-A1B-Instruct
  apply_chat_template: true
  num_fewshot: 0
  until: []
  max_new_tokens: 1024
  block_length: 64
  temperature: 0
tasks:
  mmlu_letter: {primary_metric: exact_match, published: 67.18}
  mmlu_pro: {primary_metric: exact_match, published: 44.64}
  gsm8k: {primary_metric: "exact_match,tolerant", published: 82.41}
  minerva_math: {primary_metric: math_verify, published: 58.68}
  humaneval_chat: {primary_metric: "pass@1,sanitized", published: 61.59}
  mbpp_instruct: {primary_metric: "pass@1,sanitized", published: 70.02}
  ifeval: {primary_metric: prompt_level_strict_acc, published: 59.33}
