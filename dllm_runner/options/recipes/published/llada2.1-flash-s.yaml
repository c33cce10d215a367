description: LLaDA2.1-flash in its speed mode
source: https://arxiv.org/abs/2602.08676 (tables 1 and 2)
measured_with: prompts, shot counts and graders that the authors do not give
options:
  model: inclusionAI/LLaDA2.1-flash
  apply_chat_template: true
  num_fewshot: 0
  until: []
  max_new_tokens: 16384
  block_length: 32
  temperature: 0
  threshold: 0.5
  editing_threshold: 0
  max_post_steps: 16
tasks:
  mmlu_pro: {primary_metric: exact_match, published: 75.31}
  hellaswag_letter: {primary_metric: exact_match, published: 85.6}
  mbpp_plus_instruct: {primary_metric: "pass@1,sanitized", published: 76.72}
  ifeval: {primary_metric: prompt_level_strict_acc, published: 83.36}
