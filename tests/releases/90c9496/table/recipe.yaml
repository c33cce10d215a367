# dllm-eval run --recipe recipe.yaml --output ANOTHER_FOLDER
description: Repeats the run of 2026-12-31T06:48:53+00:00
source: /RELEASE/table
measured_on:
  dtype: float32
  model_digest: fa40f901cbdb2d0864de5f455b076ec2
options:
  model: /RELEASE/tiny-models/tiny-dream
  tasks:
  - /RELEASE/chats.jsonl
  apply_chat_template: true
tasks:
  chats:
    primary_metric: exact_match,none
    published: 0.0
    task_version: 1.0
