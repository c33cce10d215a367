# dllm-eval run --recipe recipe.yaml --output ANOTHER_FOLDER
description: Repeats the run of 2026-12-31T06:48:44+00:00
source: /RELEASE/sweep/threshold=0.9
measured_on:
  dtype: float32
  model_digest: fa40f901cbdb2d0864de5f455b076ec2
options:
  model: /RELEASE/tiny-models/tiny-dream
  tasks:
  - /RELEASE/tiny-models/tasks/toy_add_chat.yaml
  limit: 2
  apply_chat_template: true
  max_new_tokens: 16
  block_length: 8
  threshold: 0.9
tasks:
  toy_add_chat:
    primary_metric: exact_match,number
    published: 100.0
