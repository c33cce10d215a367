description: dllm's Qwen2.5-Coder-0.5B-Instruct, trained as BD3LM
source: https://github.com/ZHZisZZ/dllm/tree/ca176752/examples/a2d
measured_with: dllm's fork of lm-eval
options:
  model: dllm-hub/Qwen2.5-Coder-0.5B-Instruct-diffusion-bd3lm-v0.1
  apply_chat_template: true
  enable_thinking: false
  num_fewshot: 0
  max_new_tokens: 256
  block_length: 32
  temperature: 0
tasks:
  humaneval_instruct: {primary_metric: pass@1, published: 39.0}
  mbpp_instruct: {primary_metric: pass_at_1, published: 33.2}
