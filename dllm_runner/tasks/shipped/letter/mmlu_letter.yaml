# The prompts of mmlu_generative, whose own filter marks "B. Paris" wrong when the answer is B.
include: _letter_yaml
group: mmlu_letter
task:
  - mmlu_stem_generative
  - mmlu_other_generative
  - mmlu_social_sciences_generative
  - mmlu_humanities_generative
aggregate_metric_list:
  - metric: exact_match
    aggregation: mean
    weight_by_size: true
    filter_list: letter
metadata:
  version: 1.1
