# dllm-eval run --recipe recipe.yaml --output ANOTHER_FOLDER
description: Repeats the run of 2026-12-31T06:48:55+00:00
source: /RELEASE/curve/checkpoint-1
measured_on:
  dtype: float32
  model_digest: fa40f901cbdb2d0864de5f455b076ec2
  adaptor_digest: f5695471536f64b2d060c4688549b753
options:
  model: /RELEASE/tiny-models/tiny-dream
  adaptor: /RELEASE/training/checkpoint-1
  tasks:
  - /RELEASE/tiny-models/tasks/toy_add_chat.yaml
  limit: 1
  max_new_tokens: 16
tasks:
  toy_add_chat:
    primary_metric: exact_match,number
    published: 0.0
