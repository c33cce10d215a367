# MATH-500 with no examples, for chat models. The prompt is ours; minerva_math500 is the 4-shot form.
task: math500
dataset_path: HuggingFaceH4/MATH-500
output_type: generate_until
test_split: test
doc_to_text: "{{problem}}\n\nWork step by step, and put the final answer in \\boxed{}."
doc_to_target: answer
num_fewshot: 0
generation_kwargs:
  until: []
  max_gen_toks: 512
  do_sample: false
metadata:
  version: 1.0
  paper_protocol:
    scoring: maths
