include: _d1_yaml
task: d1_sudoku
doc_to_text: "Solve the following Sudoku puzzle: {{Puzzle}}\n"
doc_to_target: Solution
metadata:
  version: 1.0
  paper_protocol:
    scoring: d1_sudoku
    instruction: dllm-reasoning/d1/eval/sudoku.py:SUDOKU_SYSTEM_PROMPT
    data: dllm-reasoning/d1/dataset/4x4_test_sudoku.csv
    sample: 256
