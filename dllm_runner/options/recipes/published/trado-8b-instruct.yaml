description: TraDo-8B-Instruct with static decoding
source: https://github.com/Gen-Verse/dLLM-RL/blob/10b4fd1/README.md
measured_with: dLLM-RL's own prompt, which asks for steps and a boxed answer, and its grader
deviations: [The authors average three replies to each problem.]
options:
  model: Gen-Verse/TraDo-8B-Instruct
  apply_chat_template: true
  num_fewshot: 0
  max_new_tokens: 2000
  block_length: 4
  temperature: 1
  until: []
tasks:
  gsm8k: {primary_metric: "exact_match,tolerant", published: 92.3}
  minerva_math500: {primary_metric: math_verify, published: 78.5}
