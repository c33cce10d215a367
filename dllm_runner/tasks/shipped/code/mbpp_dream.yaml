# MBPP as Dream's authors ask it: no examples, and a reply that starts inside a fence and ends with it.
task: mbpp_dream
dataset_path: google-research-datasets/mbpp
dataset_name: full
test_split: test
unsafe_code: true
output_type: generate_until
doc_to_text: |-
  You are an expert Python programmer, and here is your task: {{text}} Your code should pass these tests:

  {{test_list[:3] | join('\n')}}
doc_to_target: code
gen_prefix: "Here is the completed function:\n```python\n"
target_delimiter: ""
num_fewshot: 0
generation_kwargs:
  until: ["```"]
  max_gen_toks: 1024
  do_sample: false
metadata:
  version: 1.0
  code:
    tests: "{{test_setup_code}}\n{{test_list | join('\n')}}"
