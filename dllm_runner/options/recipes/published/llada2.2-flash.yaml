description: LLaDA2.2-flash with the defaults of its own code
source: https://github.com/inclusionAI/LLaDA2.X (table 2 of the LLaDA2.2 report)
measured_with: prompts, shot counts and graders that the authors do not give
deviations:
  - The authors' decoding settings are unknown. These are the defaults of their code, and the length is our choice.
options:
  model: inclusionAI/LLaDA2.2-flash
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
  gpqa_diamond_cot_zeroshot: {primary_metric: "exact_match,flexible-extract", published: 48.67}
