# The demo's quiz. Its questions are model-written: it shows the tool at work, and is no benchmark.
task: quiz_choice
dataset_path: json
dataset_kwargs:
  data_files:
    test: choice.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: "{{choices | map('regex_replace', '$', '.') | list}}"
doc_to_target: label
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata: {version: 1, source: model-written}
