include: _d1_yaml
task: d1_countdown
doc_to_text: "Numbers: [{{input.replace(',', ', ')}}]\nTarget: {{output}}"
doc_to_target: output
metadata:
  version: 1.0
  paper_protocol:
    scoring: d1_countdown
    instruction: dllm-reasoning/d1/eval/countdown.py:CTD_SYSTEM_PROMPT
    data: dllm-reasoning/d1/dataset/countdown_cd3_test.jsonl
