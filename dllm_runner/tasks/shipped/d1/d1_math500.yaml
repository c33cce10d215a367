include: _d1_yaml
task: d1_math500
dataset_path: HuggingFaceH4/MATH-500
doc_to_text: problem
doc_to_target: answer
metadata:
  version: 1.0
  paper_protocol:
    scoring: d1_math500
    instruction: dllm-reasoning/d1/eval/math500.py:MATH500_SYSTEM_PROMPT
