description: Our nightly check
source: the run of release 3
include: common.yaml
measured_on: {dtype: bfloat16}
deviations: [Release 3 had another system prompt.]
options:
  adaptor: ../tiny-models/tiny-bert-lora
  tasks: [toy_place, ./support.csv]
  max_samples: 2
tasks:
  support:
    apply_chat_template: true
    max_new_tokens: 16
    primary_metric: exact_match
    published: 71.5
