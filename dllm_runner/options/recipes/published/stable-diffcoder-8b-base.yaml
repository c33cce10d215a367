description: Stable-DiffCoder-8B-Base as its README decodes it
source: https://arxiv.org/abs/2601.15892 (tables 1 and 4)
measured_with: EvalPlus's prompts and grader
deviations:
  - The report's decoding settings are unknown. These are those of the example in the authors' README.
  - The authors give even the base model chat-style prompts. Here it continues plain text.
options:
  model: ByteDance-Seed/Stable-DiffCoder-8B-Base
  apply_chat_template: false
  max_new_tokens: 512
  block_length: 4
  temperature: 0
tasks:
  humaneval: {primary_metric: "pass@1,sanitized", published: 79.3}
  humaneval_plus: {primary_metric: "pass@1,sanitized", published: 73.8}
  mbpp_sanitized:
    {primary_metric: "pass@1,sanitized", published: 83.6,
     deviations: ["The authors' MBPP is EvalPlus's 378 problems, which the _base metrics of mbpp_plus score."]}
  mbpp_plus: {primary_metric: "pass@1,sanitized", published: 67.7}
