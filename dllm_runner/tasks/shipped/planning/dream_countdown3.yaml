include: dream_countdown.yaml
task: dream_countdown3
metadata:
  version: 1.0
  paper_protocol:
    scoring: dream_countdown
    data: DreamLM/Dream/eval/data/cd3_test.jsonl
    examples: 8
