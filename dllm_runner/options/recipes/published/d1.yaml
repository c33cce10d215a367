description: LLaDA-8B-Instruct on d1's four benchmarks, with 256 tokens
source: https://github.com/dllm-reasoning/d1/tree/837888f/eval, and the baseline row of Table 1 in arXiv 2504.12216
measured_on: {dtype: bfloat16}
deviations:
  - The authors pad batches on the left with no attention mask, so their replies depend on the batch. Ours see no padding.
options:
  model: GSAI-ML/LLaDA-8B-Instruct
  apply_chat_template: true
  temperature: 0
  cfg_scale: 0
  remasking: low_confidence
  block_length: 32
  max_new_tokens: 256
  steps: 128
tasks:
  d1_gsm8k: {primary_metric: "exact_match,authors", published: 76.7}
  d1_math500: {primary_metric: "exact_match,authors", published: 32.4}
  d1_countdown: {primary_metric: "exact_match,authors", published: 19.5}
  d1_sudoku: {primary_metric: "cell_accuracy,authors", published: 6.7}
