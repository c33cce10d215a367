description: d1 with 128 tokens
include: d1
options:
  max_new_tokens: 128
  steps: 64
tasks:
  d1_gsm8k: {primary_metric: "exact_match,authors", published: 68.7}
  d1_math500: {primary_metric: "exact_match,authors", published: 26.0}
  d1_countdown: {primary_metric: "exact_match,authors", published: 20.7}
  d1_sudoku: {primary_metric: "cell_accuracy,authors", published: 11.7}
