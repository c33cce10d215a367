description: LLaDA-8B-Instruct with block sampling, which its authors report for mathematics
source: https://github.com/ML-GSAI/LLaDA/blob/b7e6c35/EVAL.md
measured_on: {dtype: bfloat16}
measured_with: the authors' own toolkit
deviations:
  - The published score is from the authors' own toolkit. Its public counterpart, OpenCompass, has other prompts and extractors than lm-eval.
options:
  model: GSAI-ML/LLaDA-8B-Instruct
  apply_chat_template: true
  temperature: 0
  cfg_scale: 0
tasks:
  gsm8k_cot:
    {num_fewshot: 4, max_new_tokens: 256, block_length: 8,
     primary_metric: "exact_match,flexible-extract", published: 78.6}
  minerva_math:
    {num_fewshot: 0, max_new_tokens: 512, block_length: 64, primary_metric: math_verify, published: 42.2}
