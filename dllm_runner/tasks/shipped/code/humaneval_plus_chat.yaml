# HumanEval+ as a plain request to a chat model. lm-eval has it only as code to continue.
task: humaneval_plus_chat
dataset_path: evalplus/humanevalplus
test_split: test
unsafe_code: true
output_type: generate_until
doc_to_text: "Complete the following python code:\n{{prompt}}"
doc_to_target: canonical_solution
num_fewshot: 0
generation_kwargs:
  until: []
  max_gen_toks: 512
  do_sample: false
metadata:
  version: 1.0
  graded_as: humaneval_plus
