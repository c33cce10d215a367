description: DiffusionGemma 26B-A4B with its own sampler
source: https://huggingface.co/google/diffusiongemma-26B-A4B-it
measured_with: prompts, shot counts and graders that the authors do not give
deviations: ["The card gives neither a length nor whether thinking was on, so those are our choices."]
options:
  model: google/diffusiongemma-26B-A4B-it
  apply_chat_template: true
  num_fewshot: 0
  until: []
  max_new_tokens: 8192
tasks:
  mmlu_pro: {primary_metric: exact_match, published: 77.6}
  gpqa_diamond_cot_zeroshot: {primary_metric: "exact_match,flexible-extract", published: 73.2}
