# Dream's 4x4 Sudoku (Ye et al. 2025), with 10 given cells. The description is our own wording of their rule.
task: dream_sudoku
output_type: generate_until
test_split: test
description: "Replace each 0 in the 4x4 grid, so that every row, every column and every 2x2 box holds the digits 1 to 4.\n\n"
doc_to_text: "Input:\n{{input}}\nOutput:\n "  # Their question ends in a space, and their examples do not.
doc_to_target: output
target_delimiter: ""
num_fewshot: 8
fewshot_split: train
fewshot_config:
  sampler: first_n
  doc_to_text: "Input:\n{{input}}\nOutput:\n"
generation_kwargs:
  until: ["\n\n"]
  max_gen_toks: 24
  do_sample: false
  top_p: 1
  add_bos_token: false
metadata:
  version: 1.0
  paper_protocol:
    scoring: dream_sudoku
    data: DreamLM/Dream/eval/data/sudoku_4x4_10.jsonl
    examples: 8
