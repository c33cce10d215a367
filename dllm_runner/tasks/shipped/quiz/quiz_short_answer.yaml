# The demo's quiz. Its questions are model-written: it shows the tool at work, and is no benchmark.
task: quiz_short_answer
dataset_path: json
dataset_kwargs:
  data_files:
    test: short_answer.jsonl
test_split: test
output_type: generate_until
doc_to_text: sentence
doc_to_target: answer
generation_kwargs:
  until: [".", ",", "\n"]
  max_gen_toks: 2
filter_list:
  - name: first_word
    filter:
      - {function: regex, regex_pattern: "(\\w+)"}
      - {function: take_first}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true, ignore_case: true}
metadata: {version: 1, source: model-written}
