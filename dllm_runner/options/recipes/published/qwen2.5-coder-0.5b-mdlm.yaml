description: dllm's Qwen2.5-Coder-0.5B-Instruct, trained as MDLM
source: https://github.com/ZHZisZZ/dllm/tree/ca176752/examples/a2d
measured_with: dllm's fork of lm-eval
options:
  model: dllm-hub/Qwen2.5-Coder-0.5B-Instruct-diffusion-mdlm-v0.1
  apply_chat_template: true
  enable_thinking: false
  num_fewshot: 0
  max_new_tokens: 256
  block_length: 256
  temperature: 0
tasks:
  humaneval_instruct: {primary_metric: pass@1, published: 28.1}
  mbpp_instruct: {primary_metric: pass_at_1, published: 23.0}
