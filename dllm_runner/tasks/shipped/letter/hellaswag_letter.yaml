include: _letter_yaml
task: hellaswag_letter
dataset_path: Rowan/hellaswag
training_split: train
validation_split: validation
doc_to_text: |-
  {{ctx}}
  Question: Which of these endings is the most plausible?
  {% for ending in endings %}{{'ABCD'[loop.index0]}}. {{ending}}
  {% endfor %}Reply with A, B, C or D.
  Answer:
doc_to_target: "{{'ABCD'[label | int]}}"
metadata:
  version: 1.1
