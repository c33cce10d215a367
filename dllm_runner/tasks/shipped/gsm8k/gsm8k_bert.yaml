# GSM8K as the bare question, which is how dllm asks its ModernBERT chat models. The last number is the answer.
task: gsm8k_bert
dataset_path: openai/gsm8k
dataset_name: main
output_type: generate_until
training_split: train
test_split: test
doc_to_text: question
doc_to_target: answer
generation_kwargs:
  until: ["Question:"]
  do_sample: false
filter_list:
  - name: flexible-extract
    filter:
      - function: regex
        regex_pattern: '-?\d[\d,]*(?:\.\d+)?'
        group_select: -1
      - function: take_first
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
    regexes_to_ignore: ["(?s).*#### ", ","]
metadata:
  version: 1.0
