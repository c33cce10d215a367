# HumanEval as a plain request, with no start of a reply, which is how LLaDA's authors ask their chat models.
task: humaneval_chat
dataset_path: openai/openai_humaneval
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
  code:
    header: prompt
    entry_point: entry_point
    tests: "{{test}}\ncheck({{entry_point}})"
