description: Dream-v0-Base-7B on its authors' Countdown and Sudoku
source: >-
  settings https://github.com/DreamLM/Dream/blob/fac0a7f/eval/eval_dream_gen_planning.sh,
  scores from the authors' blog of 2 April 2025
measured_on: {dtype: bfloat16}
deviations:
  - The one-sentence rule before the examples is in our words. The authors' own is inside their script's code.
options:
  model: Dream-org/Dream-v0-Base-7B
  apply_chat_template: false
  remasking: entropy
  temperature: 0
  top_p: 1
  num_fewshot: 8
tasks:  # Their script probably ran 512 steps. Those commit the same numbers of tokens in turn as one step a token does.
  dream_countdown: {max_new_tokens: 32, primary_metric: "exact_match,authors", published: 16.0}
  dream_sudoku: {max_new_tokens: 24, primary_metric: "solved,authors", published: 81.0}
