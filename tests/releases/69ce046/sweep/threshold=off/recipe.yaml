# dllm-eval run --recipe recipe.yaml --output ANOTHER_FOLDER
description: Repeats the run of 2026-12-26T10:16:18+00:00
source: /RELEASE/sweep/threshold=off
measured_on:
  dtype: float32
  model_digest: fa40f901cbdb2d0864de5f455b076ec2
options:
  model: /RELEASE/tiny-models/tiny-dream
  tasks:
  - /RELEASE/tiny-models/tasks/toy_add.yaml
  limit: 2
  max_new_tokens: 16
  block_length: 8
  cache: dual
tasks:
  toy_add:
    primary_metric: exact_match,number
    published: 100.0
