description: Nemotron-Labs-Diffusion-8B by self-speculation
source: https://github.com/tuandung222/nemotron-diffusion-study/tree/a5c283e (which quotes table 5 of NVIDIA's report)
measured_with: NeMo-Skills' prompts and graders
deviations:
  - The published scores are second-hand, and were not checked against the report.
  - The authors force </think> into a reply that has none after 6,000 tokens, and we do not.
options:
  model: nvidia/Nemotron-Labs-Diffusion-8B
  apply_chat_template: true
  enable_thinking: false
  num_fewshot: 0
  until: []
  max_new_tokens: 8192
  temperature: 0
  mode: self_speculation
  block_length: 32
tasks:
  gsm8k: {primary_metric: "exact_match,tolerant", published: 93.78}
  minerva_math500: {primary_metric: math_verify, published: 87.6}
  humaneval_chat: {primary_metric: "pass@1,sanitized", published: 81.71}
  mbpp_plus_instruct:
    {primary_metric: "pass@1_base,sanitized", published: 84.92,
     deviations: ["The report says MBPP. Its scores fit EvalPlus's 378 problems, so we run those, on the base tests."]}
  mmlu_letter: {primary_metric: exact_match, published: 79.01}
  ifeval: {primary_metric: prompt_level_strict_acc, published: 69.13}
  gpqa_diamond_cot_zeroshot: {primary_metric: "exact_match,flexible-extract", published: 40.4}
