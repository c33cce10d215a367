# dllm-eval run --recipe recipe.yaml --output ANOTHER_FOLDER
description: Repeats the run of 2026-12-31T06:48:32+00:00
source: /RELEASE/finished
measured_on:
  dtype: float32
  model_digest: 2997170413d7d1aa281f892be61aa136
options:
  model: /RELEASE/tiny-models/tiny-sdar
  tasks:
  - /RELEASE/tiny-models/tasks/toy_add.yaml
  - /RELEASE/tiny-models/tasks/toy_place.yaml
  limit: 3
  seed: 7
  max_new_tokens: 16
  mc_num: 3
tasks:
  toy_add:
    primary_metric: exact_match,number
    published: 100.0
  toy_place:
    primary_metric: acc,none
    published: 100.0
