include: _d1_yaml
task: d1_gsm8k
dataset_path: openai/gsm8k
dataset_name: main
doc_to_text: question
doc_to_target: answer
metadata:
  version: 1.0
  paper_protocol:
    scoring: d1_gsm8k
    instruction: dllm-reasoning/d1/eval/gsm8k.py:GSM_SYSTEM_PROMPT
