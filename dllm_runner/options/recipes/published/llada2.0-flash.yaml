description: LLaDA2.0-flash as its report decodes it
source: https://arxiv.org/abs/2512.15745 (tables 1 and 2)
measured_with: prompts, shot counts and graders that the authors do not give
deviations: ["The model card suggests replies of 32,768 tokens, which leave no room for a prompt."]
options:
  model: inclusionAI/LLaDA2.0-flash
  apply_chat_template: true
  num_fewshot: 0
  until: []
  max_new_tokens: 16384
  block_length: 32
  temperature: 0
  threshold: 0.95
tasks:
  mmlu_letter: {primary_metric: exact_match, published: 87.69}
  mmlu_pro: {primary_metric: exact_match, published: 73.36}
  hellaswag_letter: {primary_metric: exact_match, published: 84.97}
  gsm8k: {primary_metric: "exact_match,tolerant", published: 96.06}
  minerva_math: {primary_metric: math_verify, published: 95.44}
  humaneval_chat: {primary_metric: "pass@1,sanitized", published: 94.51}
  mbpp_instruct: {primary_metric: "pass@1,sanitized", published: 88.29}
  mbpp_plus_instruct: {primary_metric: "pass@1,sanitized", published: 79.63}
  ifeval: {primary_metric: prompt_level_strict_acc, published: 81.7}
