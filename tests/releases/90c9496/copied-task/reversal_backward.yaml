include: reversal_forward.yaml
task: reversal_backward
doc_to_text: !function dllm_runner.tasks.reversal.ask_previous
doc_to_target: first
