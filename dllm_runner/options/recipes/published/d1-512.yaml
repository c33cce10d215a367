description: d1 with 512 tokens
include: d1
options:
  max_new_tokens: 512
  steps: 256
tasks:
  d1_gsm8k: {primary_metric: "exact_match,authors", published: 78.2}
  d1_math500: {primary_metric: "exact_match,authors", published: 36.2}
  d1_countdown: {primary_metric: "exact_match,authors", published: 16.0}
  d1_sudoku: {primary_metric: "cell_accuracy,authors", published: 5.5}
