description: Fast-dLLM v2 1.5B, at one token a step
source: https://github.com/NVlabs/Fast-dLLM/tree/65b6c8f/v2
measured_on: {dtype: bfloat16}
options:
  model: Efficient-Large-Model/Fast_dLLM_v2_1.5B
  apply_chat_template: true
  max_new_tokens: 2048
  block_length: 32
  sub_block_length: 8
  temperature: 0
  until: []
tasks:
  gsm8k:
    {num_fewshot: 0, primary_metric: "exact_match,flexible-extract", published: 62.0,
     measured_with: &boxed a prompt that ends by asking for steps and a boxed answer}
  minerva_math: {num_fewshot: 0, primary_metric: math_verify, published: 38.1, measured_with: *boxed}
  ifeval: {primary_metric: prompt_level_strict_acc, published: 47.0}
  mmlu: {num_fewshot: 5, first_token_score: true, primary_metric: acc, published: 55.1}
  gpqa_main_n_shot: {first_token_score: true, primary_metric: acc, published: 27.7}
  humaneval_chat:
    {primary_metric: "pass@1,sanitized", published: 43.9,
     measured_with: &code prompts and a grader that the authors' script lacks}
  mbpp_instruct: {num_fewshot: 0, primary_metric: "pass@1,sanitized", published: 50.0, measured_with: *code}
  mbpp_plus_instruct: {num_fewshot: 0, primary_metric: "pass@1,sanitized", published: 41.3, measured_with: *code}
