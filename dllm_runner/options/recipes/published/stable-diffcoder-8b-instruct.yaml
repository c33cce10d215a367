description: Stable-DiffCoder-8B-Instruct as its README decodes it
source: https://arxiv.org/abs/2601.15892 (tables 1 and 4)
measured_with: EvalPlus's prompts and grader
deviations:
  - The report's decoding settings are unknown. These are those of the example in the authors' README.
options:
  model: ByteDance-Seed/Stable-DiffCoder-8B-Instruct
  apply_chat_template: true
  num_fewshot: 0
  until: []
  max_new_tokens: 512
  block_length: 4
  temperature: 0
tasks:
  humaneval_chat: {primary_metric: "pass@1,sanitized", published: 86.6}
  humaneval_plus_chat: {primary_metric: "pass@1,sanitized", published: 82.3}
  mbpp_sanitized:
    {primary_metric: "pass@1,sanitized", published: 85.7,
     deviations: ["The authors' MBPP is EvalPlus's 378 problems, which the _base metrics of mbpp_plus_instruct score."]}
  mbpp_plus_instruct: {primary_metric: "pass@1,sanitized", published: 72.8}
