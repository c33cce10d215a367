description: LLaDA-8B-Instruct as in its paper's main table, with the whole reply as one block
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
  mmlu_letter:
    {num_fewshot: 5, max_new_tokens: 3, block_length: 3, primary_metric: exact_match, published: 65.5}
  mmlu_pro:
    {num_fewshot: 0, max_new_tokens: 256, block_length: 256, primary_metric: exact_match, published: 37.0}
  hellaswag_letter:
    {num_fewshot: 0, max_new_tokens: 3, block_length: 3, primary_metric: exact_match, published: 74.6}
  arc_challenge_letter:
    {num_fewshot: 0, max_new_tokens: 512, block_length: 512, primary_metric: exact_match, published: 88.5}
  gsm8k_cot:
    {num_fewshot: 4, max_new_tokens: 512, block_length: 512, confidence_eos_eot_inf: true,
     primary_metric: "exact_match,flexible-extract", published: 69.4}
  minerva_math:
    {num_fewshot: 0, max_new_tokens: 512, block_length: 512, confidence_eos_eot_inf: true,
     primary_metric: math_verify, published: 31.9}
  gpqa_diamond_generative_n_shot:
    {num_fewshot: 5, fewshot_as_multiturn: false, max_new_tokens: 64, block_length: 64, confidence_eos_eot_inf: true,
     primary_metric: "exact_match,flexible-extract", published: 33.3}
  humaneval_chat:
    {num_fewshot: 0, max_new_tokens: 512, block_length: 512, logits_eos_inf: true,
     primary_metric: "pass@1,sanitized", published: 49.4}
  mbpp_instruct:
    {num_fewshot: 3, max_new_tokens: 256, block_length: 256, confidence_eos_eot_inf: true,
     primary_metric: "pass@1,sanitized", published: 41.0}
  ifeval:
    {num_fewshot: 0, max_new_tokens: 512, block_length: 512, confidence_eos_eot_inf: true,
     primary_metric: prompt_level_strict_acc}
