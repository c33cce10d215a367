description: LLaDA-1.5 as its authors report it
source: https://github.com/ML-GSAI/LLaDA/blob/b7e6c35/EVAL.md
measured_on: {dtype: bfloat16}
measured_with: the authors' own toolkit
deviations:
  - The published score is from the authors' own toolkit. Its public counterpart, OpenCompass, has other prompts and extractors than lm-eval.
options:
  model: GSAI-ML/LLaDA-1.5
  apply_chat_template: true
  temperature: 0
  cfg_scale: 0
tasks:
  gsm8k_cot:
    {num_fewshot: 4, max_new_tokens: 256, block_length: 16, confidence_eos_eot_inf: true,
     primary_metric: "exact_match,flexible-extract", published: 83.8}
  minerva_math:
    {num_fewshot: 0, max_new_tokens: 1024, block_length: 128, confidence_eos_eot_inf: true,
     primary_metric: math_verify, published: 42.6}
  gpqa_diamond_generative_n_shot:
    {num_fewshot: 5, fewshot_as_multiturn: false, max_new_tokens: 256, block_length: 16,
     primary_metric: "exact_match,flexible-extract", published: 36.9}
  humaneval_chat:
    {num_fewshot: 0, max_new_tokens: 512, block_length: 32, confidence_eos_eot_inf: true,
     primary_metric: "pass@1,sanitized", published: 52.4}
  mbpp_instruct:
    {num_fewshot: 3, max_new_tokens: 512, block_length: 32, confidence_eos_eot_inf: true,
     primary_metric: "pass@1,sanitized", published: 42.8}
  ifeval:
    {num_fewshot: 0, max_new_tokens: 256, block_length: 16, confidence_eos_eot_inf: true,
     primary_metric: prompt_level_strict_acc, published: 66.2}
