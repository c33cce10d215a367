# dllm-eval run --recipe recipe.yaml --output ANOTHER_FOLDER
description: Repeats the run of 2026-12-26T10:15:17+00:00
source: /RELEASE/finished
measured_on:
  dtype: float32
  model_digest: 680ddbcd20c5fcace9a48ee73108f300
  adaptor_digest: 4424da2d09a3bce05a02f49b5189c27a
options:
  model: /RELEASE/tiny-models/tiny-llada
  adaptor: /RELEASE/tiny-models/tiny-llada-lora
  tasks:
  - /RELEASE/tiny-models/tasks/toy_add.yaml
  - /RELEASE/tiny-models/tasks/toy_place.yaml
  limit: 3
  seed: 7
  max_new_tokens: 16
  steps: 8
  temperature: 0.5
  mc_num: 3
tasks:
  toy_add:
    primary_metric: exact_match,number
    published: 100.0
  toy_place:
    primary_metric: acc,none
    published: 100.0
