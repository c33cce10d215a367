task: toy_code
dataset_path: json
dataset_kwargs:
  data_files:
    test: code.jsonl
test_split: test
doc_to_text: "Q: {{question}}\nA:"
doc_to_target: test
unsafe_code: true
generation_kwargs:
  until: []
  max_gen_toks: 32
metadata:
  code:
    tests: test
    entry_point: entry_point
