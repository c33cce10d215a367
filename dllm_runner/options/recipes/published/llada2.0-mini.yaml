description: LLaDA2.0-mini as its report decodes it
source: https://arxiv.org/abs/2512.15745 (tables 1 and 2)
measured_with: prompts, shot counts and graders that the authors do not give
deviations: ["The model card suggests replies of 32,768 tokens, which leave no room for a prompt."]
options:
  model: inclusionAI/LLaDA2.0-mini
  apply_chat_template: true
  num_fewshot: 0
  until: []
  max_new_tokens: 16384
  block_length: 32
  temperature: 0
  threshold: 0.95
tasks:
  mmlu_letter: {primary_metric: exact_match, published: 80.53}
  mmlu_pro: {primary_metric: exact_match, published: 63.22}
  hellaswag_letter: {primary_metric: exact_match, published: 79.01}
  gsm8k: {primary_metric: "exact_match,tolerant", published: 94.24}
  minerva_math: {primary_metric: math_verify, published: 93.22}
  humaneval_chat: {primary_metric: "pass@1,sanitized", published: 86.59}
  mbpp_instruct: {primary_metric: "pass@1,sanitized", published: 81.5}
  mbpp_plus_instruct: {primary_metric: "pass@1,sanitized", published: 74.07}
  ifeval: {primary_metric: prompt_level_strict_acc, published: 80.78}
