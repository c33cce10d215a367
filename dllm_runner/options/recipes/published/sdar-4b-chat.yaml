description: SDAR-4B-Chat with static decoding
source: https://github.com/JetAstra/SDAR/blob/c2041a8/README.md (table 1)
measured_on: {dtype: float16}
measured_with: OpenCompass's prompts and graders
options:
  model: JetLM/SDAR-4B-Chat
  apply_chat_template: true
  num_fewshot: 0
  max_new_tokens: 4096
  block_length: 4
  temperature: 0
  until: []
tasks:
  mmlu_letter: {primary_metric: exact_match, published: 74.9}
  gsm8k: {primary_metric: "exact_match,tolerant", published: 89.9}
  minerva_math500: {primary_metric: math_verify, published: 72.8}
  humaneval_chat: {primary_metric: "pass@1,sanitized", published: 72.0}
  mbpp_instruct:
    {primary_metric: "pass@1,sanitized", published: 65.4,
     deviations: [The authors use the sanitised subset of MBPP.]}
  ifeval: {primary_metric: prompt_level_strict_acc, published: 56.6}
