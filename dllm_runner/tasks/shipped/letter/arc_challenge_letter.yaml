# Unlike arc_challenge_chat, this lets the model reason before it names a letter.
include: _letter_yaml
task: arc_challenge_letter
dataset_path: allenai/ai2_arc
dataset_name: ARC-Challenge
training_split: train
test_split: test
doc_to_text: |-
  Question: {{question}}
  {% for choice in choices.text %}{{'ABCDE'[loop.index0]}}. {{choice}}
  {% endfor %}Answer:
doc_to_target: "{{'ABCDE'[choices.label.index(answerKey)]}}"
metadata:
  version: 1.1
