description: SDAR-30B-A3B-Chat with static decoding
source: https://github.com/JetAstra/SDAR/blob/c2041a8/README.md (table 1)
measured_on: {dtype: float16}
measured_with: OpenCompass's prompts and graders
options:
  model: JetLM/SDAR-30B-A3B-Chat
  apply_chat_template: true
  num_fewshot: 0
  max_new_tokens: 4096
  block_length: 4
  temperature: 0
  until: []
tasks:
  mmlu_letter: {primary_metric: exact_match, published: 82.8}
  gsm8k: {primary_metric: "exact_match,tolerant", published: 91.4}
  minerva_math500: {primary_metric: math_verify, published: 77.8}
  humaneval_chat: {primary_metric: "pass@1,sanitized", published: 87.2}
  mbpp_sanitized:
    {primary_metric: "pass@1,sanitized", published: 71.6,
     deviations: ["DARE's own run of this model scored 52.0 on MBPP."]}
  ifeval: {primary_metric: prompt_level_strict_acc, published: 60.6}
