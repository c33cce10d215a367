description: Dream-v0-Instruct-7B as its authors' script runs it
source: >-
  settings https://github.com/DreamLM/Dream/blob/fac0a7f/eval_instruct/eval.sh,
  scores https://github.com/ZHZisZZ/dllm/blob/ca176752/examples/dream/README.md (the official row)
measured_on: {dtype: bfloat16}
options:
  model: Dream-org/Dream-v0-Instruct-7B
  apply_chat_template: true
  fewshot_as_multiturn: false
  remasking: entropy
  temperature: 0.1
  top_p: 0.9
  cfg_scale: 0
tasks:  # Each task_version is that of lm-eval 0.4.8, which was current then and which the authors forked.
  mmlu_letter:
    {num_fewshot: 4, max_new_tokens: 128, primary_metric: exact_match, published: 67.0,
     measured_with: the filter of mmlu_generative in the authors' fork,
     deviations: [&cut "The authors keep only the last 1,024 tokens of a prompt; we keep it whole."]}
  mmlu_pro:
    {num_fewshot: 4, max_new_tokens: 128, primary_metric: exact_match, published: 43.3, task_version: 1,
     deviations: [*cut, "The authors' fork has version 1 of this task, with other stop strings."]}
  gsm8k_cot: {num_fewshot: 0, max_new_tokens: 256, primary_metric: "exact_match,flexible-extract", published: 81.0}
  minerva_math: {num_fewshot: 0, max_new_tokens: 512, primary_metric: math_verify, published: 39.2, task_version: 2}
  gpqa_main_n_shot: {num_fewshot: 5, mc_num: 32, primary_metric: acc, published: 33.0, task_version: 2}
  humaneval_dream:
    {num_fewshot: 0, max_new_tokens: 768, primary_metric: "pass@1,sanitized", published: 55.5,
     measured_with: the authors' own code sanitiser}
  mbpp_dream: {num_fewshot: 0, max_new_tokens: 1024, primary_metric: "pass@1,none", published: 58.8}
  ifeval: {num_fewshot: 0, max_new_tokens: 1280, primary_metric: prompt_level_strict_acc, published: 62.5}
