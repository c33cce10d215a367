# Dream's Countdown (Ye et al. 2025), with four numbers. The description is our own wording of their rule.
task: dream_countdown
output_type: generate_until
test_split: test
description: "Each input lists some numbers and then a target. Reach the target with + - * and /, using each number once.\n\n"
doc_to_text: "Input: {{input}}\nOutput: "
doc_to_target: output
target_delimiter: ""
num_fewshot: 8
fewshot_split: train
fewshot_config:
  sampler: first_n
generation_kwargs:
  until: ["\n"]
  max_gen_toks: 32
  do_sample: false
  top_p: 1
  add_bos_token: false
metadata:
  version: 1.0
  paper_protocol:
    scoring: dream_countdown
    data: DreamLM/Dream/eval/data/cd4_test.jsonl
    examples: 8
