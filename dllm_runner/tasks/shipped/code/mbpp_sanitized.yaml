# The 257 test problems of MBPP that its authors checked and reworded, asked as lm-eval's `mbpp` asks the full set.
task: mbpp_sanitized
dataset_path: google-research-datasets/mbpp
dataset_name: sanitized
test_split: test
fewshot_split: prompt
fewshot_config:
  sampler: first_n
num_fewshot: 3
unsafe_code: true
output_type: generate_until
doc_to_text: |
  You are an expert Python programmer, and here is your task: {{prompt}} Your code should pass these tests:

  {{test_list[:3] | join('\n')}}
  [BEGIN]
doc_to_target: "{{code}}\n[DONE]"
target_delimiter: ""
generation_kwargs:
  until: ["[DONE]"]
  max_gen_toks: 512
  do_sample: false
metadata:
  version: 1.0
  code:
    tests: "{{test_imports | join('\n')}}\n{{test_list | join('\n')}}"
