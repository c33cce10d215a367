task: humaneval_fim
dataset_path: loubnabnl/humaneval_infilling
dataset_name: HumanEval-SingleLineInfilling
test_split: test
unsafe_code: true
output_type: generate_until
doc_to_text: prompt
doc_to_target: canonical_solution
num_fewshot: 0
generation_kwargs:
  until: []
  # Every gap gets this many masks, whatever the length of the missing line.
  max_gen_toks: 32
  do_sample: false
metadata:
  version: 1.0
  code:
    header: prompt
    suffix: suffix
    single_line: true
    tests: "{{test}}\ncheck({{entry_point}})"
